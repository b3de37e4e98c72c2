// The code of a matmul on the CPU, for reading.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/host/isa.hpp"
#include "runtime/backend.hpp"

namespace qj::host {

/// One module of LLVM IR, with every function that a launch of this many tokens calls.
std::string matmul_listing(const Request& request, const Isa& isa, std::int64_t tokens);

}  // namespace qj::host
