// One k tile of a few tokens' activations, on its way through a warp's registers.
#pragma once

#include "inputs.cuh"

namespace qj::gpu {

/// The row of x that each of a few tokens is in.
template <int kTokens>
using TokenRows = Vector<int, kTokens>;

/// Lanes read vectors side by side, not where a multiplication wants them: scattered reads would make four times the
/// requests of L2, and those are what several tokens wait for. If the tile has too few vectors, lanes repeat them.
template <class In, int kTokens, int kTileK, int kK, int kVectorWidth>
class TokenTile {
 public:
  static constexpr int kWidth = kVectorWidth;
  static constexpr int kVectors = divide_up(kTileK, kWarpSize* kWidth);

  QJ_DEVICE TokenTile(const Activations& x, const TokenRows<kTokens>& rows, int lane)
      : x_(x), rows_(rows), lane_k_(lane * kWidth & (kTileK - 1)) {}

  /// Within the tile, of this lane's i-th vector.
  [[nodiscard]] QJ_DEVICE int first_k(int i) const { return lane_k_ + offset(i); }

  /// Any k past the end are zero.
  QJ_DEVICE void load(int k_tile) {
    QJ_UNROLL
    for (int token = 0; token < kTokens; ++token)
      load_input<kK, kK % kTileK != 0>(vectors[token], x_, rows_.at[token], k_tile * kTileK + lane_k_,
                                       [](int i) { return offset(i); });
  }

  Loaded<In, kWidth> vectors[kTokens][kVectors];

 private:
  QJ_DEVICE static int offset(int i) { return i * kWarpSize * kWidth; }

  const Activations& x_;
  TokenRows<kTokens> rows_;
  int lane_k_;
};

}  // namespace qj::gpu
