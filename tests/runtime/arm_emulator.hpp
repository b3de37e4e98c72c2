// Runs Arm kernels under qemu, for this process's own runtime. Emulating LLVM too would take many times as long.
//
// Each kernel is compiled by llc, and called through tests/arm/kernel_server.c. All that it touches lies in memory that
// both processes map at one address: the runtime's stack, and whatever comes from std::pmr's default resource.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/host/kernel.hpp"

namespace qj::host {

/// Calls `use` with the kernel of each request, in order.
void with_emulated_kernels(const Isa& isa, std::span<const Request> requests,
                           const std::function<void(const Request&, const Kernel&)>& use);

}  // namespace qj::host
