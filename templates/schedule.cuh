// How a persistent kernel's blocks share out a matmul. A tile is a panel of rows by a tile of tokens, over all of k.
//
// Full waves of tiles are dealt round the blocks whole. The tiles left over are laid end to end as units of one k tile
// and cut into equal shares (stream-K), so that no block idles through a partial wave.
#pragma once

#include "types.cuh"

namespace qj::gpu {

/// The k tiles [k, k_end) of one tile. Empty once a block's work is done.
struct Segment {
  int tile;
  int k;
  int k_end;

  [[nodiscard]] QJ_EVERYWHERE bool empty() const { return k == k_end; }
};

struct TilePlace {
  int panel;
  int token_tile;
};

struct Schedule {
  // A narrow tile halves the MMA work, but not the decoding.
  static constexpr int kWideCost = 5;
  static constexpr int kNarrowCost = 3;
  // Blocks that run together then cover a near-square patch of the output, and share both operands in L2.
  static constexpr int kTokenTilesPerGroup = 16;

  int panels;
  int token_tiles;
  int wide_token_tiles;  // all of them, or all but a narrow last one
  int k_tiles;
  int whole_tiles;
  int share;  // the cost of the units that each block takes; at least kWideCost

  [[nodiscard]] QJ_EVERYWHERE int tiles() const { return panels * token_tiles; }
  [[nodiscard]] QJ_EVERYWHERE int wide_tiles() const { return panels * wide_token_tiles; }
  [[nodiscard]] QJ_EVERYWHERE int units() const { return (tiles() - whole_tiles) * k_tiles; }
  [[nodiscard]] QJ_EVERYWHERE int wide_units() const { return greater(wide_tiles() - whole_tiles, 0) * k_tiles; }

  [[nodiscard]] QJ_EVERYWHERE int cost_before(int unit) const {
    const int wide = lesser(unit, wide_units());
    return wide * kWideCost + (unit - wide) * kNarrowCost;
  }

  [[nodiscard]] QJ_EVERYWHERE int first_unit(int block) const {
    const int cost = block * share;
    const int wide = lesser(divide_up(cost, kWideCost), wide_units());
    return lesser(wide + divide_up(greater(cost - wide * kWideCost, 0), kNarrowCost), units());
  }

  /// The block that takes k tile `k` of a tile that is not dealt whole.
  [[nodiscard]] QJ_EVERYWHERE int owner(int tile, int k) const {
    return cost_before((tile - whole_tiles) * k_tiles + k) / share;
  }

  [[nodiscard]] QJ_EVERYWHERE Segment first(int block, int blocks) const {
    return after({block - blocks, 0, 0}, block, blocks);
  }

  [[nodiscard]] QJ_EVERYWHERE Segment after(Segment done, int block, int blocks) const {
    if (done.tile + blocks < whole_tiles) return {done.tile + blocks, 0, k_tiles};
    const int unit = done.tile < whole_tiles ? first_unit(block) : (done.tile - whole_tiles) * k_tiles + done.k_end;
    const int k = unit % k_tiles;
    return {whole_tiles + unit / k_tiles, k, lesser(k_tiles, k + first_unit(block + 1) - unit)};
  }

  /// Narrow tiles come last, so that they fill the final wave.
  [[nodiscard]] QJ_EVERYWHERE TilePlace place(int tile) const {
    if (tile >= wide_tiles()) return {tile - wide_tiles(), wide_token_tiles};
    const int first_token_tile = tile / (panels * kTokenTilesPerGroup) * kTokenTilesPerGroup;
    const int group_size = lesser(wide_token_tiles - first_token_tile, int{kTokenTilesPerGroup});
    const int in_group = tile - first_token_tile * panels;
    return {in_group / group_size, first_token_tile + in_group % group_size};
  }
};

}  // namespace qj::gpu
