// How a warp of the tcgen05 family writes a chunk of 32 tokens by 32 columns. Tensor memory gives each thread one
// token's, which is a whole block of MXFP8.
#pragma once

#include "block.cuh"
#include "gating.cuh"
#include "scaled_store.cuh"
#include "tcgen05_arguments.cuh"

namespace qj::gpu {

inline constexpr int kChunkColumns = kScaledCodes;
inline constexpr int kChunkPairs = kChunkColumns / 2;
using SumChunk = Float2[kChunkPairs];

/// `column` is the chunk's first, of `columns`.
QJ_DEVICE void apply_affine(SumChunk& chunk, const float* bias, const float* multiplier, int column, int columns) {
  QJ_UNROLL
  for (int i = 0; i < kChunkPairs; ++i) chunk[i] = Affine(bias, multiplier, column + 2 * i, columns)(chunk[i]);
}

/// Turns the chunk in shared memory, so that neighbouring lanes write neighbouring columns.
template <class Out>
struct ChunkStore {
  Float2 turned[kWarpSize][kChunkPairs + 1];  // with an odd pitch, each half of a warp has every bank to itself

  QJ_DEVICE void write(SumChunk& chunk, const Tcgen05Arguments& arguments, int first_token, int column) {
    const int lane = lane_index();
    QJ_UNROLL
    for (int i = 0; i < kChunkPairs; ++i) turned[lane][i] = chunk[i];
    sync_warp();
    const int token = lane / kChunkPairs;
    const int pair = lane % kChunkPairs;
    const auto every_other = [](int i) { return 2 * i; };
    QJ_UNROLL
    for (int i = 0; i < kChunkPairs; ++i) chunk[i] = turned[token + every_other(i)][pair];
    sync_warp();
    PairStore<Out>(arguments.y, column + 2 * pair, arguments.rows)
        .write(chunk, first_token + token, every_other, every_other, arguments.tokens - first_token - token);
  }
};

/// A thread's codes fill a sector of memory, so they need no turning.
template <>
struct ChunkStore<Fp8> {
  QJ_DEVICE static void write(const SumChunk& chunk, const Tcgen05Arguments& arguments, int first_token, int column) {
    Vector<float, kChunkColumns> values;
    QJ_UNROLL
    for (int i = 0; i < kChunkColumns; ++i) values.at[i] = i % 2 == 0 ? chunk[i / 2].x : chunk[i / 2].y;
    const int token = first_token + lane_index();
    store_scaled(arguments.y, token, column, values, token < arguments.tokens);
  }
};

}  // namespace qj::gpu
