// MXFP8 on the host. It is held as the reference decoder takes it: all the codes, and then their scales in rows.
#pragma once

#include <quantjit/quantjit.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace qj::tools {

inline constexpr std::int64_t kCodesPerScale = 32;
inline constexpr std::array<std::string_view, 2> kScaleLayoutNames{"linear", "128x4"};

/// Of held MXFP8.
inline std::size_t code_count(std::span<const std::byte> held) {
  return held.size() / (kCodesPerScale + 1) * kCodesPerScale;
}

/// In a matrix of `width` codes to a row. `column` counts scales.
std::size_t scale_offset(qj_scale_layout layout, std::int64_t width, std::int64_t row, std::int64_t column);

/// What qj_quantize must give, for finite values.
std::vector<std::byte> quantize_finite(std::span<const float> values);

/// A code stands for many values. Of those that quantize to this one, gives the nearest to `wanted`; or NaN if the
/// code or its scale cannot come from quantizing finite values.
double nearest_unquantized(std::span<const std::byte> held, std::size_t index, double wanted);

}  // namespace qj::tools
