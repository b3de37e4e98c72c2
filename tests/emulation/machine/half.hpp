// The values of f16 and bf16 numbers, and the rounding to f16.
#pragma once

#include <bit>
#include <cmath>

#include "types.cuh"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace qj::emulation {

inline constexpr gpu::u32 kNan = 0x7fff;  // what the hardware gives, as f16 and as bf16

// Of the low 16 bits.
inline float half_value(gpu::u32 bits) { return std::bit_cast<_Float16>(static_cast<gpu::u16>(bits)); }
inline float bfloat_value(gpu::u32 bits) { return std::bit_cast<float>(bits << 16); }

inline gpu::u32 round_to_half(float value) {
  return std::isnan(value) ? kNan : std::bit_cast<gpu::u16>(static_cast<_Float16>(value));
}

using Floats [[gnu::vector_size(16)]] = float;

/// Of four f16, the first in the low bits.
inline Floats half_values(gpu::u64 bits) {
#ifdef __F16C__
  return _mm_cvtph_ps(_mm_cvtsi64_si128(static_cast<long long>(bits)));
#else
  return Floats{half_value(bits), half_value(bits >> 16), half_value(bits >> 32), half_value(bits >> 48)};
#endif
}

inline gpu::u64 round_to_halves(Floats values) {
#ifdef __F16C__
  const Floats nans = _mm_castsi128_ps(_mm_set1_epi32(0x7fffffff));  // these round to kNan
  return _mm_cvtsi128_si64(_mm_cvtps_ph(_mm_blendv_ps(values, nans, _mm_cmpunord_ps(values, values)), 0));
#else
  gpu::u64 bits = 0;
  for (int i = 0; i < 4; ++i) bits |= gpu::u64{round_to_half(values[i])} << 16 * i;
  return bits;
#endif
}

}  // namespace qj::emulation
