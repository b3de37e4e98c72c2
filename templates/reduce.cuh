// Adds up the tiles whose k a matmul split between blocks, in the order of k, and writes them out.
//
// As a kernel of its own, this needs no atomics and no block ever waits for another. It also lets the matmul's blocks
// leave early, so that the next matmul's are fetching weights while it runs.
#pragma once

#include "block.cuh"
#include "scaled_store.cuh"
#include "scaling.cuh"
#include "variants.cuh"

namespace qj::gpu {

/// Plan: Out, kGated and kThreads. A block takes a few sums of each thread from one tile at a time.
template <class Plan>
QJ_DEVICE void reduce(const ReduceArguments& arguments) {
  constexpr bool kScaled = kIsScaled<typename Plan::Out>;
  constexpr int kEach = reduced_per_thread(Plan::kGated, kScaled);
  const Schedule& schedule = arguments.schedule;
  const PartialSums& partial = arguments.partial;
  const int lane = lane_index();
  allow_next_kernel();

  for (int job = block_index(); job < schedule.split_tiles() * arguments.jobs_per_tile.value(); job += block_count()) {
    const int tile = schedule.whole_tiles() + arguments.jobs_per_tile.quotient(job);
    const int first_block = schedule.owner(tile, 0);
    const int last_block = schedule.owner(tile, schedule.k_tiles() - 1);
    const TilePlace place = schedule.place(tile);
    int index[kEach];
    int row[kEach];
    int token[kEach];
    bool wanted[kEach];
    QJ_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int first = arguments.jobs_per_tile.remainder(job) * kEach * Plan::kThreads;
      index[i] = first + (Plan::kGated || kScaled ? kEach * (thread_index() - lane) + i * kWarpSize + lane
                                                  : i * Plan::kThreads + thread_index());
      const int fragment = index[i] / kWarpSize;
      row[i] = ((place.panel * partial.row_tiles.value() + partial.row_tiles.remainder(fragment)) >> Plan::kGated) *
                   kTileRows +
               lane / 4 * 2;
      token[i] = place.token_tile * partial.tile_tokens + partial.row_tiles.quotient(fragment) * 8 + lane % 4 * 2;
      // The matmul has already written a tile that one block had all of.
      wanted[i] = first_block < last_block && index[i] < partial.slot_size() && token[i] < arguments.tokens;
    }

    await_previous_kernel();
    Float2 factors[kEach];
    Float2 sums[kEach][2] = {};
    QJ_UNROLL
    for (int i = 0; i < kEach; ++i)
      factors[i] = {token_factor(arguments.token_factors, token[i], arguments.tokens),
                    token_factor(arguments.token_factors, token[i] + 1, arguments.tokens)};
    QJ_NO_UNROLL
    for (int batch = first_block; batch <= last_block; batch += kReducedAtOnce) {
      Vector<float, 4> parts[kReducedAtOnce][kEach] = {};
      QJ_UNROLL
      for (int n = 0; n < kReducedAtOnce * kEach; ++n) {
        const int block = batch + n / kEach;
        const int i = n % kEach;
        if (wanted[i] && block <= last_block)
          parts[n / kEach][i] = load_once(partial.slot(block, block == first_block) + index[i]);
      }
      QJ_UNROLL
      for (int n = 0; n < kReducedAtOnce * kEach; ++n) {
        const auto& [part] = parts[n / kEach][n % kEach];
        auto& [first, second] = sums[n % kEach];
        first = first + Float2{part[0], part[2]};
        second = second + Float2{part[1], part[3]};
      }
    }

    QJ_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const Affine terms =
          affine_of<Plan>(arguments.y, arguments.gating, Plan::kGated && i % 2 == 1, 0, row[i], arguments.rows);
      sums[i][0] = terms(sums[i][0] * factors[i].x);
      sums[i][1] = terms(sums[i][1] * factors[i].y);
    }
    if constexpr (Plan::kGated) {
      QJ_UNROLL
      for (int n = 0; n < kEach; ++n)
        sums[n / 2][n % 2] = activate(arguments.gating.formula, sums[n / 2 * 2][n % 2], sums[n / 2 * 2 + 1][n % 2]);
    }
    if constexpr (kScaled) {
      QJ_UNROLL
      for (int j = 0; j < 2; ++j) {
        const Vector<float, 2> pairs[] = {{{sums[0][j].x, sums[0][j].y}}, {{sums[1][j].x, sums[1][j].y}}};
        const BlockScale scale(max_over_lanes<kWarpSize, 4>(max_magnitude(peak_of(pairs[0]), peak_of(pairs[1]))));
        QJ_UNROLL
        for (int i = 0; i < 2; ++i)
          store_scaled(arguments.y, token[0] + j, row[i << Plan::kGated], pairs[i], scale,
                       wanted[0] && token[0] + j < arguments.tokens && row[0] < arguments.rows);
      }
    } else {
      QJ_UNROLL
      for (int i = 0; i < kEach >> Plan::kGated; ++i) {
        const auto line = [](int second) { return second; };
        PairStore<typename Plan::Out>(arguments.y, row[i], arguments.rows)
            .write(sums[i], token[i], line, line, wanted[i] ? arguments.tokens - token[i] : 0);
      }
    }
  }
}

}  // namespace qj::gpu
