// Seeded weights in any format, for benchmarks and checks that have no model at hand.
#pragma once

#include <cstdint>

#include "codegen/format.hpp"

namespace qj {

/// Blocks that decode to bell-shaped weights of mean 0 and a trained layer's spread. `count` is a whole number of them.
/// Scales that are kept apart follow all the codes.
void sample_weights(const Format& format, std::uint64_t seed, std::int64_t count, void* blocks);

}  // namespace qj
