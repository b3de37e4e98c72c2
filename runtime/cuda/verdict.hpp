// What `quantjit check` found of the tcgen05 family on a kind of card, as entries of the cache.
#pragma once

#include <quantjit/quantjit.h>

#include <string_view>

#include "runtime/cuda/gpu.hpp"

namespace qj::cuda {

/// The newest in any of the cache's folders.
qj_verdict read_verdict(const Gpu& gpu, std::string_view family);
/// Throws std::system_error if the cache cannot take it.
void record_verdict(const Gpu& gpu, std::string_view family, bool passed);
/// Tells the user, once, why a family that would serve goes unused.
void warn_of_withheld_family(const Gpu& gpu, std::string_view family, qj_verdict verdict);
/// Tells the user, once, that a family runs without a pass because a plan names it.
void warn_of_named_family(const Gpu& gpu, std::string_view family, qj_verdict verdict);

}  // namespace qj::cuda
