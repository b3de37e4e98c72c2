#include "tools/mxfp8.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace qj::tools {
namespace {

constexpr int kScaleBias = 127;
constexpr int kLargestScale = 254;
constexpr int kSign = 0x80;
constexpr int kLargestCode = 0x7e;
constexpr double kLargest = 448;
constexpr int kLeastExponent = -6;  // of normal codes

/// Of a code without its sign.
double size_of(int code) {
  const int binade = std::max(code >> 3, 1) - 1;
  return std::ldexp(code - 8 * binade, binade + kLeastExponent - 3);
}

}  // namespace

std::size_t scale_offset(qj_scale_layout layout, std::int64_t width, std::int64_t row, std::int64_t column) {
  const std::int64_t columns = width / kCodesPerScale;
  if (layout == QJ_SCALES_LINEAR) return row * columns + column;
  return (row / 128 * ((columns + 3) / 4) + column / 4) * 512 + row % 32 * 16 + row / 32 % 4 * 4 + column % 4;
}

std::vector<std::byte> quantize_finite(std::span<const float> values) {
  std::vector<std::byte> held(values.size() + values.size() / kCodesPerScale);
  for (std::size_t first = 0; first < values.size(); first += kCodesPerScale) {
    double peak = 0;
    for (const float value : values.subspan(first, kCodesPerScale)) peak = std::max<double>(peak, std::abs(value));
    const auto scale = static_cast<int>(std::max(std::ceil(std::log2(peak / kLargest)) + kScaleBias, 0.0));
    held[values.size() + first / kCodesPerScale] = static_cast<std::byte>(scale);
    for (std::size_t i = first; i < first + kCodesPerScale; ++i) {
      const double size = std::ldexp(double{std::abs(values[i])}, kScaleBias - scale);
      const int exponent = std::max(std::ilogb(size), kLeastExponent);
      const auto code = static_cast<int>(std::lrint(std::ldexp(size, 3 - exponent))) + 8 * (exponent - kLeastExponent);
      held[i] = static_cast<std::byte>(std::signbit(values[i]) ? code | kSign : code);
    }
  }
  return held;
}

double nearest_unquantized(std::span<const std::byte> held, std::size_t index, double wanted) {
  const auto without_sign = [](std::byte code) { return std::to_integer<int>(code) & ~kSign; };
  const std::size_t block = index / kCodesPerScale;
  const int scale = std::to_integer<int>(held[code_count(held) + block]);
  const int code = without_sign(held[index]);
  const int peak =
      without_sign(std::ranges::max(held.subspan(block * kCodesPerScale, kCodesPerScale), {}, without_sign));
  // Under a peak of less than half the largest code, the scale before would have served.
  if (code > kLargestCode || scale > kLargestScale || (scale > 0 && size_of(peak) < kLargest / 2)) return NAN;
  const double unit = std::ldexp(code == std::to_integer<int>(held[index]) ? 1.0 : -1.0, scale - kScaleBias);
  return unit * std::clamp(wanted / unit, std::midpoint(size_of(std::max(code - 1, 0)), size_of(code)),
                           std::midpoint(size_of(code), size_of(std::min(code + 1, kLargestCode))));
}

}  // namespace qj::tools
