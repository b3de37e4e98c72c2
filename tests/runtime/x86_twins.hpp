// Runs the x86 levels above AVX2 on a CPU that lacks them. LLVM splits their wide vectors, and each instruction that
// they name becomes a call of its twin in plain C++.
#pragma once

#include <memory>

#include "runtime/backend.hpp"
#include "runtime/host/compiler.hpp"

namespace qj::host {

/// It has the level's kernels, compiled for `host` and run on one thread. All else is `native`'s.
std::shared_ptr<Device> open_twin_device(const Isa& isa, Target host, std::shared_ptr<Device> native);

}  // namespace qj::host
