// The scalar decoder that defines what a format's bytes mean. Every kernel is checked against it.
#pragma once

#include <cstdint>

#include "codegen/format.hpp"

namespace qj {

/// Each weight's exact value, rounded once to f32. `count` is a whole number of blocks. Scales that are kept
/// apart follow all the codes.
void reference_decode(const Format& format, const void* blocks, std::int64_t count, float* values);

}  // namespace qj
