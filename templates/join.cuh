// Packs and unpacks where kernels read packed weights as they do unpacked ones. Each matrix is then joined: its codes,
// and after them its scales in tiled order.
#pragma once

#include "scales_apart.cuh"

namespace qj::gpu {

/// Plan: kPack and kThreads. A thread moves half a block's codes, and the first of each two the scale as well.
template <class Plan>
QJ_DEVICE void join(const ConvertArguments& arguments) {
  using Piece = Vector<u32, 4>;
  const WeightMatrix& from = arguments.from;
  const ScaleOrder tiled{from.scales.order.columns, true};
  const i64 code_bytes = i64{from.rows} * from.row_bytes;
  const i64 joined_bytes = code_bytes + tiled.bytes(from.rows);
  constexpr i64 kBlockBytes = Plan::kThreads * sizeof(Piece);

  for (i64 at = block_index() * kBlockBytes + thread_index() * sizeof(Piece); at < arguments.matrices * code_bytes;
       at += block_count() * kBlockBytes) {
    const i64 matrix = at / code_bytes;
    const i64 within = at - matrix * code_bytes;
    const i64 joined = matrix * joined_bytes + within;
    *reinterpret_cast<Piece*>(arguments.to + (Plan::kPack ? joined : at)) =
        *reinterpret_cast<const Piece*>(from.bytes + (Plan::kPack ? at : joined));
    if (within % kScaledCodes != 0) continue;

    const int row = static_cast<int>(within / from.row_bytes);
    const int column = static_cast<int>(within - i64{row} * from.row_bytes) / kScaledCodes;
    const i64 inside = matrix * joined_bytes + code_bytes + tiled.of_row(row) + tiled.of_column(column);
    const i64 apart = place_of_scale(from.scales, static_cast<int>(matrix), row, column);
    if constexpr (Plan::kPack)
      arguments.to[inside] = from.scales.bytes[apart];
    else
      arguments.to_scales[apart] = from.bytes[inside];
  }
}

}  // namespace qj::gpu
