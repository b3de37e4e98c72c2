// Stages activations for a matmul that reads f16: each token is scaled by its own power of two, and permuted to the
// order in which the decoder yields weights.
#pragma once

#include "block.cuh"
#include "scaling.cuh"

namespace qj::gpu {

/// Where the pair of activations at `k` goes: the inverse of k_of_pair, in the MMA's order.
template <int kRun>
QJ_DEVICE int staged_position(int k) {
  return k / (4 * kRun) * (4 * kRun) + k_of_pair(k % kRun / 2, k / kRun % 4, 2);
}

/// Plan: In, kK, kRun, kThreads, kHeld (vectors in a thread's registers) and kSharedBytes. One block takes one token.
template <class Plan>
QJ_DEVICE void stage(const StageArguments& arguments) {
  using In = typename Plan::In;
  constexpr int kWarps = Plan::kThreads / kWarpSize;
  constexpr int kStride = Plan::kThreads * 4;
  constexpr int kRounds = divide_up(Plan::kK, Plan::kHeld * kStride);  // with more than one, a token is read twice
  auto& warp_peaks = shared_as<float[kWarps], Plan::kSharedBytes>();
  const Activations& x = arguments.x;

  allow_next_kernel();
  await_previous_kernel();

  for (int token = block_index(); token < x.tokens; token += block_count()) {
    Vector<In, 4> held[Plan::kHeld];
    const auto first_k = [](int round) { return round * Plan::kHeld * kStride + thread_index() * 4; };
    const auto load = [&](int round) {
      load_vectors(
          held, static_cast<const In*>(x.values) + token * x.stride, first_k(round), [](int i) { return i * kStride; },
          Plan::kK, rows_aligned<In, 4>(x.values, x.stride));
    };

    float peak = 0;
    QJ_NO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      load(round);
      peak = max_magnitude(peak, peak_of(held));
    }
    peak = max_over_warp(peak);
    if (lane_index() == 0) warp_peaks[thread_index() / kWarpSize] = peak;
    sync_block();
    QJ_UNROLL
    for (const float other : warp_peaks) peak = max_magnitude(peak, other);
    const TokenScale scale(peak);
    if (thread_index() == 0) arguments.token_factors[token] = scale.factor;

    Half* const staged = arguments.staged + i64{token} * arguments.staged_stride;
    QJ_NO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if constexpr (kRounds > 1) load(round);
      QJ_UNROLL
      for (int i = 0; i < Plan::kHeld; ++i) {
        const int k = first_k(round) + i * kStride;
        if (k >= Plan::kK) break;
        const Vector<Half2, 2> halves = to_halves(held[i], scale.gain());
        if constexpr (Plan::kRun == 2) {
          *reinterpret_cast<Vector<Half2, 2>*>(staged + k) = halves;
        } else {
          *reinterpret_cast<Half2*>(staged + staged_position<Plan::kRun>(k)) = halves.at[0];
          *reinterpret_cast<Half2*>(staged + staged_position<Plan::kRun>(k + 2)) = halves.at[1];
        }
      }
    }
    sync_block();  // before the next token's peaks
  }
}

}  // namespace qj::gpu
