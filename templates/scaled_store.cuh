// Writes results as MXFP8.
#pragma once

#include "elements.cuh"

namespace qj::gpu {

template <class Out>
inline constexpr bool kIsScaled = false;
template <>
inline constexpr bool kIsScaled<Fp8> = true;

/// Writes kCount neighbours from `column` of a line on, with the scale if they begin its block. Where `wanted`.
template <int kCount>
QJ_DEVICE void store_scaled(const Output& y, int line, int column, const Vector<float, kCount>& values,
                            BlockScale scale, bool wanted) {
  u8* const to = static_cast<u8*>(y.values) + line * y.stride + column;
  u32 words[divide_up(kCount, 4)] = {};
  QJ_UNROLL
  for (int i = 0; i < kCount; i += 2) words[i / 4] |= scale.codes({values.at[i], values.at[i + 1]}) << i % 4 * 8;
  if (rows_aligned<u8, lesser(kCount, 8)>(y.values, y.stride)) {
    if constexpr (kCount == 2) store_if(wanted, to, static_cast<u16>(words[0]));
    if constexpr (kCount == 4) store_if(wanted, to, words[0]);
    QJ_UNROLL
    for (int i = 0; i < kCount / 8; ++i)
      store_if(wanted, to + 8 * i, Float2{float_of(words[2 * i]), float_of(words[2 * i + 1])});
  } else {
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) store_if(wanted, to + i, static_cast<u8>(words[i / 4] >> i % 4 * 8));
  }
  store_if(wanted && column % kScaledCodes == 0, &y.scales.at(line, column / kScaledCodes), scale.byte());
}

/// The same where neighbouring lanes hold a block between them. The whole warp calls this.
template <int kCount>
QJ_DEVICE void store_scaled(const Output& y, int line, int column, const Vector<float, kCount>& values, bool wanted) {
  store_scaled(y, line, column, values, BlockScale(max_over_lanes<kScaledCodes / kCount>(peak_of(values))), wanted);
}

}  // namespace qj::gpu
