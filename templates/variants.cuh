// How gated matmuls and mixtures of experts look to a main loop, which is otherwise that of a plain matmul.
//
// A gated matmul multiplies one matrix of twice the rows, in which tiles of gate and of up take turns. A mixture of
// experts multiplies tiles of tokens that each have a matrix of their own. Plan::kGated and Plan::kExperts say which.
#pragma once

#include "gating.cuh"
#include "tiles.cuh"

namespace qj::gpu {

/// Where a tile of that interleaved matrix is. Tiles past its end repeat the last.
template <class Plan>
QJ_DEVICE TileIndex locate(const WeightMatrix& matrix, int expert, int row_tile, int k_tile) {
  i64 offset = Plan::kExperts ? expert * matrix.expert_bytes : 0;
  const bool up = Plan::kGated && row_tile % 2 == 1;
  if (up) offset += matrix.up_offset;
  return {lesser(row_tile >> Plan::kGated, matrix.row_tiles - 1), k_tile, offset, Plan::kExperts ? expert : 0, up};
}

/// The multiplier and bias of two neighbouring rows of gate or of up, or of a plain matmul. A negative expert has none.
template <class Plan>
QJ_DEVICE Affine affine_of(const Output& y, const Gating& gating, bool up, int expert, int row, int rows) {
  const float* const bias = up ? gating.up_bias : y.bias;
  const float* const multiplier = up ? gating.up_multiplier : y.multiplier;
  if constexpr (!Plan::kExperts) return {bias, multiplier, row, rows};
  return {bias != nullptr && expert >= 0 ? bias + i64{expert} * gating.bias_stride : nullptr,
          multiplier != nullptr && expert >= 0 ? multiplier + expert : nullptr, row, rows};
}

}  // namespace qj::gpu
