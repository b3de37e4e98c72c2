// The instructions that involve one thread alone.
#include <array>
#include <bit>
#include <cmath>

#include "machine/half.hpp"
#include "machine/instructions.hpp"

namespace qj::emulation {

int dp4a(gpu::u32 a, gpu::u32 b, int sum) {
  const auto x = std::bit_cast<std::array<signed char, 4>>(a);
  const auto y = std::bit_cast<std::array<signed char, 4>>(b);
  return static_cast<int>(static_cast<gpu::u32>(sum) + (x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3]));
}

}  // namespace qj::emulation

namespace qj::gpu {

using namespace emulation;

float max_magnitude(float a, float b) {
  return std::isnan(a) || std::abs(b) > std::abs(a) ? std::abs(b) : std::abs(a);  // fmax minds signalling NaNs
}

u32 permute_bytes(u32 low, u32 high, u32 selector) {
  const auto bytes = std::bit_cast<std::array<signed char, 8>>(std::array{low, high});
  const auto pick = [&](int i) -> u32 {
    const u32 nibble = selector >> 4 * i;
    return static_cast<u8>(bytes[nibble & 7] >> (nibble >> 3 & 1) * 7) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

/// A double holds the sum exactly, unless the product is too small to move the addend: so there is one rounding.
/// CPUs round only floats to f16 quickly. If the bits that a float drops stick to its last, that is still one rounding.
Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  using Doubles [[gnu::vector_size(32)]] = double;
  using Bits [[gnu::vector_size(32)]] = u64;
  constexpr u64 kDropped = (u64{1} << 29) - 1;
  const auto bits = std::bit_cast<Bits>(__builtin_convertvector(half_values(a) * half_values(b), Doubles) +
                                        __builtin_convertvector(half_values(c), Doubles));
  const auto sums = std::bit_cast<Doubles>((bits | ((bits & kDropped) + kDropped)) & ~kDropped);
  return round_to_halves(__builtin_convertvector(sums, Floats));
}

/// A float holds the product exactly.
Half2 multiply(Half2 a, Half2 b) { return round_to_halves(half_values(a) * half_values(b)); }

Float2 from_half2(Half2 pair) { return {half_values(pair)[0], half_values(pair)[1]}; }
Half2 to_half2(Float2 pair) { return round_to_halves(Floats{pair.x, pair.y}); }

u32 to_bfloat2(Float2 pair) {
  const auto round = [](float value) {
    const u32 bits = std::bit_cast<u32>(value);
    return std::isnan(value) ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(pair.x) | round(pair.y) << 16;
}

}  // namespace qj::gpu
