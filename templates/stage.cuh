// Stages activations for a matmul of many tokens: each token is scaled by its own power of two, converted, and put in
// the order in which the decoder yields weights.
#pragma once

#include "block.cuh"
#include "inputs.cuh"
#include "operands.cuh"

namespace qj::gpu {

QJ_DEVICE void clear_result(const Scatter& scatter, int slot, int threads) {
  const Output& y = scatter.results;
  if (y.accumulate) return;
  QJ_NO_UNROLL
  for (int i = thread_index(); i < scatter.row_bytes; i += threads) {
    static_cast<u8*>(y.values)[slot * y.stride + i] = 0;
    if (y.scales.bytes != nullptr && i % kScaledCodes == 0) y.scales.at(slot, i / kScaledCodes) = 0;
  }
}

/// Plan: In, Operands, kK, kPaddedK (up to which zeros are staged), kExperts, kThreads, kHeld (vectors in a thread's
/// registers) and kSharedBytes. One block takes one token.
template <class Plan>
QJ_DEVICE void stage(const StageArguments& arguments) {
  using In = typename Plan::In;
  using Operands = typename Plan::Operands;
  constexpr int kWarps = Plan::kThreads / kWarpSize;
  constexpr int kStride = Plan::kThreads * 4;
  constexpr int kRounds = divide_up(Plan::kPaddedK, Plan::kHeld * kStride);  // with more, a token is read twice
  auto& warp_peaks = shared_as<float[kWarps], Plan::kSharedBytes>();
  const Activations& x = arguments.x;

  allow_next_kernel();
  await_previous_kernel();

  for (int token = block_index(); token < x.tokens; token += block_count()) {
    Loaded<In, 4> held[Plan::kHeld];
    const auto first_k = [](int round) { return round * Plan::kHeld * kStride + thread_index() * 4; };
    const auto load = [&](int round) {
      load_input<Plan::kK, true>(held, x, token, first_k(round), [](int i) { return i * kStride; });
    };

    // With experts, a lane to a slot, for as many slots as a warp has lanes.
    const Scatter& scatter = arguments.scatter;
    const int copies = Plan::kExperts ? scatter.slots_per_input : 1;
    const auto load_position = [&](int copy) { return scatter.positions[token * copies + lesser(copy, copies - 1)]; };
    const u32 first_positions = Plan::kExperts ? load_position(lane_index()) : 0;
    const auto position_of = [&](int copy) {
      if constexpr (!Plan::kExperts) return token;
      return copy < kWarpSize ? static_cast<int>(shuffle(first_positions, copy)) : load_position(copy);
    };

    float peak = 0;
    if constexpr (Operands::kScaled) {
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
    }

    QJ_NO_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if constexpr (kRounds > 1 || !Operands::kScaled) load(round);
      QJ_NO_UNROLL
      for (int copy = 0; copy < copies; ++copy) {
        const int position = position_of(copy);
        if (Plan::kExperts && position < 0) {
          if (round == 0) clear_result(scatter, token * copies + copy, Plan::kThreads);
          continue;
        }
        if ((Operands::kScaled || Plan::kExperts) && round == 0 && thread_index() == 0) {
          const float factor = Operands::kScaled ? TokenScale(peak).factor : power_of_two(TokenScale::kExponent);
          reinterpret_cast<u32*>(arguments.token_factors)[position] =
              Plan::kExperts ? SlotTag::of(factor, token * copies + copy).bits : bits_of(factor);
        }
        u32 first = first_k(round);
        pin(first);  // or every place is worked out before the loop over tokens, and spilled
        QJ_UNROLL
        for (int i = 0; i < Plan::kHeld; ++i) {
          const int k = static_cast<int>(first) + i * kStride;
          Operands::store(arguments, position, k, held[i].values(), TokenScale(peak).gain(), k < Plan::kPaddedK);
        }
      }
    }
    sync_block();  // before the next token's peaks
  }
}

}  // namespace qj::gpu
