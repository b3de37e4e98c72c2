// MXFP8 in float64, from its definition. It owes nothing to the code under test.
#pragma once

#include <quantjit/quantjit.h>

#include <array>
#include <cstdint>
#include <span>

namespace qj::test {

inline constexpr std::int64_t kBlock = 32;
inline constexpr int kLargestCode = 0x7E;
inline constexpr std::array kScaleLayouts{QJ_SCALES_LINEAR, QJ_SCALES_128X4};

double value_of_code(int code);

struct ScaledBlock {
  std::uint8_t scale = 0;
  std::array<std::uint8_t, kBlock> codes{};

  [[nodiscard]] double value(std::int64_t i) const;
  /// Of the values that the quantizer would have given this code and, with the rest of the block, this scale: the one
  /// nearest to `wanted`. NaN if there is none.
  [[nodiscard]] double nearest(std::int64_t i, double wanted) const;
  /// The same values under a scale that is up to `steps` larger, as far as no bit is lost.
  [[nodiscard]] ScaledBlock loosened(std::int64_t steps) const;

  bool operator==(const ScaledBlock&) const = default;
};

ScaledBlock quantized(std::span<const float, kBlock> values);

/// With `columns` scales to a row.
std::int64_t scale_offset(qj_scale_layout layout, std::int64_t columns, std::int64_t row, std::int64_t column);
std::int64_t scale_bytes(qj_scale_layout layout, std::int64_t columns, std::int64_t rows);

}  // namespace qj::test
