#include "operations/harness/mxfp8.hpp"

#include <algorithm>
#include <cmath>

namespace qj::test {
namespace {

constexpr int kSign = 0x80;
constexpr int kNan = 0x7F;
constexpr int kLargestScale = 254;

/// Of the codes without a sign, which rise.
const std::array<double, kLargestCode + 1>& sizes() {
  static const auto kSizes = [] {
    std::array<double, kLargestCode + 1> all{};
    for (int code = 0; code <= kLargestCode; ++code)
      all[code] = code < 8 ? std::ldexp(code / 8.0, -6) : std::ldexp(1 + code % 8 / 8.0, code / 8 - 7);
    return all;
  }();
  return kSizes;
}

int nearest_code(double value) {
  if (std::isnan(value)) return kNan;
  const double size = std::min(std::abs(value), 448.0);
  auto code = static_cast<int>(std::ranges::lower_bound(sizes(), size) - sizes().begin());
  if (code > 0) {
    const double down = size - sizes()[code - 1];
    const double up = sizes()[code] - size;
    if (down < up || (down == up && code % 2 == 1)) --code;
  }
  return std::signbit(value) ? code | kSign : code;
}

}  // namespace

double value_of_code(int code) {
  if ((code & kNan) == kNan) return NAN;
  return (code & kSign) != 0 ? -sizes()[code & kNan] : sizes()[code];
}

double ScaledBlock::value(std::int64_t i) const {
  return scale > kLargestScale ? NAN : std::ldexp(value_of_code(codes[i]), scale - 127);
}

double ScaledBlock::nearest(std::int64_t i, double wanted) const {
  if (std::isnan(value(i))) return NAN;
  const int code = codes[i] & kNan;
  double low = code == 0 ? 0 : (sizes()[code - 1] + sizes()[code]) / 2;
  // Anything above 448 would have had the next scale.
  const double high = code == kLargestCode ? 448 : (sizes()[code] + sizes()[code + 1]) / 2;
  if (scale > 0) {
    // And something was above 224, or the scale before would have served.
    const auto may_be_peak = [](int other) { return std::abs(value_of_code(other)) >= 224; };
    const auto peaks = std::ranges::count_if(codes, may_be_peak);
    if (peaks == 0) return NAN;
    if (peaks == 1 && may_be_peak(code)) low = std::max(low, 224.0);
  }
  const double unit = std::ldexp((codes[i] & kSign) != 0 ? -1.0 : 1.0, scale - 127);
  return unit * std::clamp(wanted / unit, low, high);
}

ScaledBlock ScaledBlock::loosened(std::int64_t steps) const {
  ScaledBlock block = *this;
  for (; steps > 0 && block.scale < kLargestScale; --steps) {
    ScaledBlock next{static_cast<std::uint8_t>(block.scale + 1)};
    for (std::int64_t i = 0; i < kBlock; ++i) {
      const double half = value_of_code(block.codes[i]) / 2;
      next.codes[i] = nearest_code(half);
      if (value_of_code(next.codes[i]) != half) return block;
    }
    block = next;
  }
  return block;
}

ScaledBlock quantized(std::span<const float, kBlock> values) {
  double amax = 0;
  for (const float value : values) amax = std::max<double>(amax, std::abs(value));  // which passes over a NaN
  const auto scale = static_cast<int>(std::clamp<double>(std::ceil(std::log2(amax / 448)) + 127, 0, kLargestScale));
  ScaledBlock block{static_cast<std::uint8_t>(scale)};
  for (std::int64_t i = 0; i < kBlock; ++i) block.codes[i] = nearest_code(std::ldexp(double{values[i]}, 127 - scale));
  return block;
}

std::int64_t scale_offset(qj_scale_layout layout, std::int64_t columns, std::int64_t row, std::int64_t column) {
  if (layout == QJ_SCALES_LINEAR) return row * columns + column;
  return (row / 128 * ((columns + 3) / 4) + column / 4) * 512 + row % 32 * 16 + row / 32 % 4 * 4 + column % 4;
}

std::int64_t scale_bytes(qj_scale_layout layout, std::int64_t columns, std::int64_t rows) {
  return layout == QJ_SCALES_LINEAR ? rows * columns : (rows + 127) / 128 * ((columns + 3) / 4) * 512;
}

}  // namespace qj::test
