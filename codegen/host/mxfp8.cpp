#include "codegen/host/mxfp8.hpp"

#include <cstring>

#include "codegen/floats.hpp"
#include "codegen/host/primitives.hpp"

namespace qj::host {
namespace {

using enum Scalar;
using gpu::kScaledCodes;

constexpr int kInfinity = 0x7F800000;
/// Codes are widened soonest with this exponent.
constexpr int kWidened = -8;

/// For each scale, two powers of two that take a widened code to its value. One would overflow before all values do.
std::vector<std::int8_t> factor_table() {
  std::array<std::array<float, 2>, 256> factors{};
  for (int scale = 0; scale < 256; ++scale) {
    const int exponent = scale - 127 - kWidened;
    factors[scale] = {power_of_two(exponent / 2), power_of_two(scale == 255 ? 128 : exponent - exponent / 2)};
  }
  std::vector<std::int8_t> bytes(sizeof factors);
  std::memcpy(bytes.data(), factors.data(), sizeof factors);
  return bytes;
}

/// As gpu::block_scale_for.
Value scale_for(Value peak) {
  const Value finite = ((peak + 0x1FFFFF) >> 23).max(8) - 8;
  return (peak < kInfinity).select(finite, 254);
}

/// The bits of each finite magnitude times 2^exponent, or of the least normal number if that is more. It is integer
/// arithmetic on the exponent, which goes below zero for a subnormal.
Value scaled_bits(Value magnitudes, Value exponent) {
  constexpr int kLeastNormal = 1 << 23;
  const Value subnormal = magnitudes.max(1).to(f32).as(i32) - (149 << 23);  // 2^-149 rounds as zero does
  const Value normalized = (magnitudes < kLeastNormal).select(subnormal, magnitudes);
  return (normalized + (exponent << 23).splat(magnitudes.lanes())).max(kLeastNormal);
}

/// Of the bits of a magnitude up to 448, to nearest even.
Value round_to_code(Value bits) {
  const Value normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  // Floats just above 2^14 are 2^-9 apart, as subnormal codes are, so the addition does the rounding.
  return (bits < 121 << 23).select((bits.as(f32) + 0x1p14).as(i32) & 0xF, normal);
}

}  // namespace

Value ScaleArray::row(Value index) const {
  const Value own = first_row_ + index;
  return bytes_ + ((own & 31) * per_row_ + (own >> 5 & 3) * per_32_rows_ + (own >> 7) * per_128_rows_);
}

Value load_block(const Isa& isa, Value codes, Value scale) {
  const Value factors = codes.function().table(factor_table()) + scale.load({i8}).widen(i64) * 8;
  const Value widened = bits_to_f32(isa, FloatType::e4m3, codes.load({i8, kScaledCodes}), kWidened);
  return widened * factors.load({f32}).splat(kScaledCodes) * (factors + 4).load({f32}).splat(kScaledCodes);
}

void store_block(Value values, Value codes, Value scale) {
  // As integers, magnitudes keep their order, with NaN above infinity.
  const Value magnitudes = values.as(i32) & 0x7FFFFFFF;
  const Value is_number = magnitudes < kInfinity + 1;
  const Value byte = scale_for(is_number.select(magnitudes, 0).reduce([](Value a, Value b) { return a.max(b); }));
  const Value finite = round_to_code(scaled_bits(magnitudes, byte * -1 + 127));
  const Value saturated = (magnitudes < kInfinity).select(finite, 0x7E);
  codes.store(is_number.select(saturated | (values.as(i32) >> 24 & 0x80), 0x7F).to(i8));
  scale.store(byte.to(i8));
}

}  // namespace qj::host
