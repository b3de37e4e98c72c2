// Activations on their way through registers, as they were loaded. MXFP8 is widened only when it is used, so nothing
// waits for its load until then.
#pragma once

#include "elements.cuh"

namespace qj::gpu {

/// kWidth neighbours in a row.
template <class In, int kWidth>
struct Loaded {
  Vector<In, kWidth> vector;

  [[nodiscard]] QJ_DEVICE const Vector<In, kWidth>& values() const { return vector; }
};

template <int kWidth>
struct Loaded<Fp8, kWidth> {
  static_assert(kWidth == 2 || kWidth == 4);
  u32 codes;
  u32 scale;

  /// Exact, unless they overflow.
  [[nodiscard]] QJ_DEVICE Vector<float, kWidth> values() const {
    Vector<float, kWidth> result;
    QJ_UNROLL
    for (int i = 0; i < kWidth; i += 2) {
      const Float2 pair = from_fp8_pair(codes >> 8 * i) * float_of(block_factor_bits(scale));
      result.at[i] = pair.x;
      result.at[i + 1] = pair.y;
    }
    return result;
  }
};

/// Fills each to[i] from column first + offset(i) of a token on. If kBounded, columns from kK on are zero.
template <int kK, bool kBounded, class In, int kWidth, int kVectors, class Offset>
QJ_DEVICE void load_input(Loaded<In, kWidth> (&to)[kVectors], const Activations& x, int token, int first,
                          Offset offset) {
  const In* const row = static_cast<const In*>(x.values) + token * x.stride + first;
  const auto within = [&](int column) { return !kBounded || first + column < kK; };
  if (rows_aligned<In, lesser<int>(kWidth, 16 / sizeof(In))>(x.values, x.stride) && kK % kWidth == 0) {
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      to[i] = {};
      if (within(offset(i))) to[i].vector = *reinterpret_cast<const Vector<In, kWidth>*>(row + offset(i));
    }
  } else {
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      QJ_UNROLL
      for (int j = 0; j < kWidth; ++j) to[i].vector.at[j] = within(offset(i) + j) ? row[offset(i) + j] : In{};
    }
  }
}

/// Offsets are multiples of 128.
template <int kK, bool kBounded, int kWidth, int kVectors, class Offset>
QJ_DEVICE void load_input(Loaded<Fp8, kWidth> (&to)[kVectors], const Activations& x, int token, int first,
                          Offset offset) {
  const u8* const row = static_cast<const u8*>(x.values) + token * x.stride + first;
  const u8* const scales = &x.scales.at(token, first / kScaledCodes);
  const bool aligned = rows_aligned<u8, kWidth>(x.values, x.stride);
  QJ_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    to[i] = {};
    if (kBounded && first + offset(i) >= kK) continue;
    const u8* const codes = row + offset(i);
    to[i].scale = scales[x.scales.order.of_column(offset(i) / kScaledCodes)];
    if (aligned) {
      to[i].codes = kWidth == 4 ? *reinterpret_cast<const u32*>(codes) : *reinterpret_cast<const u16*>(codes);
    } else {
      QJ_UNROLL
      for (int j = 0; j < kWidth; ++j) to[i].codes |= u32{codes[j]} << 8 * j;
    }
  }
}

template <class In, int kWidth, int kVectors>
QJ_DEVICE float peak_of(const Loaded<In, kWidth> (&vectors)[kVectors]) {
  float peak = 0;
  QJ_UNROLL
  for (const auto& vector : vectors) peak = max_magnitude(peak, peak_of(vector.values()));
  return peak;
}

}  // namespace qj::gpu
