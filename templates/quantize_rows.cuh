// Quantizes activations to MXFP8.
#pragma once

#include "block.cuh"
#include "elements.cuh"

namespace qj::gpu {

/// Plan: In, kK and kThreads. A job is a stretch of one row, and four neighbouring lanes hold a block.
template <class Plan>
QJ_DEVICE void quantize_rows(const QuantizeArguments& arguments) {
  using In = typename Plan::In;
  constexpr int kWidth = 8;
  constexpr int kVectors = kQuantizedPerThread / kWidth;
  constexpr int kRowJobs = divide_up(Plan::kK, kQuantizedPerThread * Plan::kThreads);
  const Activations& x = arguments.x;
  const bool aligned = rows_aligned<u8, kWidth>(arguments.codes, arguments.stride);
  const auto offset = [](int i) { return i * kWidth * Plan::kThreads; };
  allow_next_kernel();
  await_previous_kernel();

  for (i64 job = block_index(); job < i64{x.tokens} * kRowJobs; job += block_count()) {
    const int token = static_cast<int>(job / kRowJobs);
    const int first = static_cast<int>(job % kRowJobs) * offset(kVectors) + thread_index() * kWidth;
    Vector<In, kWidth> values[kVectors][1];
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i)
      load_vectors(values[i], static_cast<const In*>(x.values) + token * x.stride, first + offset(i), offset, Plan::kK,
                   rows_aligned<In, 16 / sizeof(In)>(x.values, x.stride));
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const BlockScale scale(max_over_lanes<kScaledCodes / kWidth>(peak_of(values[i])));
      const auto pair = [&](int at) {
        return scale.codes({widen(values[i][0].at[at]), widen(values[i][0].at[at + 1])});
      };
      const Vector<u32, 2> words{{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}};
      const int k = first + offset(i);
      if (k >= Plan::kK) continue;
      u8* const to = arguments.codes + token * arguments.stride + k;
      if (aligned) {
        *reinterpret_cast<Vector<u32, 2>*>(to) = words;
      } else {
        QJ_UNROLL
        for (int byte = 0; byte < kWidth; ++byte) to[byte] = static_cast<u8>(words.at[byte / 4] >> byte % 4 * 8);
      }
      if (k % kScaledCodes == 0) arguments.scales.at(token, k / kScaledCodes) = scale.byte();
    }
  }
}

}  // namespace qj::gpu
