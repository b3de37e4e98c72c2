// From requests to loaded, launchable kernels.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/cuda/gpu.hpp"

namespace qj::cuda {

std::vector<std::unique_ptr<Kernel>> prepare(const Gpu& gpu, std::span<const Request> requests);
/// With no functions loaded: it tells its sizes, as if cuBLAS were at hand, and cannot be launched.
std::unique_ptr<const Kernel> outline(const Gpu& gpu, const Request& request);
}  // namespace qj::cuda
