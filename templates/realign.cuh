// Brings MXFP8 activations into the form that the tcgen05 family reads: rows that start on 16 bytes, and tiled scales.
#pragma once

#include "primitives.cuh"
#include "tcgen05_arguments.cuh"

namespace qj::gpu {

/// Plan: kThreads. A block takes a token at a time.
template <class Plan>
QJ_DEVICE void realign(const RealignArguments& arguments) {
  constexpr int kPieceBytes = 16;
  using Piece = Vector<u8, kPieceBytes>;
  using Scales = Vector<u8, ScaleOrder::kColumns>;  // which lie together in either order
  const Activations& x = arguments.x;
  allow_next_kernel();
  await_previous_kernel();

  for (int token = block_index(); token < x.tokens; token += block_count()) {
    if (arguments.scales.bytes != nullptr)
      for (int column = thread_index() * ScaleOrder::kColumns; column < x.scales.order.columns;
           column += Plan::kThreads * ScaleOrder::kColumns)
        reinterpret_cast<Scales&>(arguments.scales.at(token, column)) =
            reinterpret_cast<const Scales&>(x.scales.at(token, column));
    if (arguments.codes == nullptr) continue;
    for (int k = thread_index() * kPieceBytes; k < arguments.k; k += Plan::kThreads * kPieceBytes) {
      const u8* const from = static_cast<const u8*>(x.values) + token * x.stride + k;
      Piece piece;
      QJ_UNROLL
      for (int i = 0; i < kPieceBytes; ++i) piece.at[i] = from[i];
      reinterpret_cast<Piece&>(arguments.codes[i64{token} * arguments.k + k]) = piece;
    }
  }
}

}  // namespace qj::gpu
