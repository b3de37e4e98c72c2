// The instructions that involve one thread alone.
#include <algorithm>
#include <bit>
#include <cmath>

#include "machine/half.hpp"
#include "machine/instructions.hpp"

namespace qj::gpu {
namespace {

using emulation::kHalfValues;

constexpr u32 kNan = 0x7fff;  // what the hardware gives, as f16 and as bf16

u32 round_to_half(double value) {
  const u32 sign = std::signbit(value) ? 0x8000 : 0;
  const double magnitude = std::abs(value);
  if (std::isnan(value)) return kNan;
  if (magnitude >= 65520) return sign | 0x7c00;
  // Adding a number whose last bit is worth the result's last bit does the rounding, and leaves the significand.
  const int exponent = std::max(static_cast<int>(std::bit_cast<u64>(magnitude) >> 52) - 1023, -14);
  const u64 offset = static_cast<u64>(exponent + 1023 + 52 - 10) << 52;
  const auto significand = static_cast<u32>(std::bit_cast<u64>(magnitude + std::bit_cast<double>(offset)) - offset);
  return sign | (((exponent + 14) << 10) + significand);
}

u32 round_to_bfloat(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  return std::isnan(value) ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

float max_magnitude(float a, float b) {
  return std::isnan(a) || std::abs(b) > std::abs(a) ? std::abs(b) : std::abs(a);  // fmax minds signalling NaNs
}

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 nibble = selector >> 4 * i;
    const u32 byte = bytes >> 8 * (nibble & 7) & 0xff;
    result |= ((nibble & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

/// A double holds the sum exactly, unless the product is too small to move the addend: so there is one rounding.
Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  const auto half = [](u16 x, u16 y, u16 z) {
    return round_to_half(double{kHalfValues[x]} * kHalfValues[y] + kHalfValues[z]);
  };
  return half(a, b, c) | half(a >> 16, b >> 16, c >> 16) << 16;
}

Half2 multiply(Half2 a, Half2 b) {
  constexpr Half2 kNegativeZeros = 0x80008000;  // adding them changes nothing, not even the sign of a zero
  return multiply_add(a, b, kNegativeZeros);
}

Float2 from_half2(Half2 pair) { return {kHalfValues[pair & 0xffff], kHalfValues[pair >> 16]}; }
Half2 to_half2(Float2 pair) { return round_to_half(pair.x) | round_to_half(pair.y) << 16; }
u32 to_bfloat2(Float2 pair) { return round_to_bfloat(pair.x) | round_to_bfloat(pair.y) << 16; }

}  // namespace qj::gpu
