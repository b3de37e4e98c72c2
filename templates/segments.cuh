// A persistent block's way through its segments of the schedule.
#pragma once

#include "block.cuh"
#include "variants.cuh"

namespace qj::gpu {

/// What a block has of one tile of the schedule.
struct Job {
  int first_row_tile;
  int first_token;  // as staged
  int tokens;       // from there to the last, which may lie beyond the tile
  int expert;
};

/// Plan: kTokens, kBlockTiles (of rows), kMayPair, kGated and kExperts. A pair of blocks has one place in the schedule
/// between them. With experts, nothing here may be asked before the previous kernel has been awaited.
template <class Plan>
class Walk {
 public:
  QJ_DEVICE explicit Walk(const MatmulArguments& arguments) : arguments_(arguments) {}

  [[nodiscard]] QJ_DEVICE int pairing() const { return Plan::kMayPair && arguments_.paired ? 1 : 0; }
  [[nodiscard]] QJ_DEVICE int rank() const { return block_index() & pairing(); }
  [[nodiscard]] QJ_DEVICE int place() const { return block_index() >> pairing(); }

  [[nodiscard]] QJ_DEVICE Segment first() const {
    if constexpr (Plan::kExperts) return if_routed(place());
    return arguments_.schedule.first(place(), block_count() >> pairing());
  }
  [[nodiscard]] QJ_DEVICE Segment after(Segment done) const {
    if constexpr (Plan::kExperts) return if_routed(done.tile + (block_count() >> pairing()));
    u32 own = place();
    pin(own);  // or the ends of its share are worked out before the main loop, and held in registers
    return arguments_.schedule.after(done, static_cast<int>(own), block_count() >> pairing());
  }

  /// Of a segment that is not empty.
  [[nodiscard]] QJ_DEVICE Job job(Segment segment) const {
    const auto [panel, token_tile] = arguments_.schedule.place(segment.tile);
    const int row_tile = ((panel << pairing()) + rank()) * Plan::kBlockTiles;
    if constexpr (Plan::kExperts) {
      const ExpertTile tile = arguments_.routes.tiles[token_tile];
      return {row_tile, tile.first, tile.tokens, tile.expert};
    } else {
      return {row_tile, token_tile * Plan::kTokens, arguments_.x.tokens - token_tile * Plan::kTokens, 0};
    }
  }

 private:
  /// Experts' tiles are never split. The schedule has as many as any routing could need, and in its flat order those
  /// that this one leaves empty come last.
  [[nodiscard]] QJ_DEVICE Segment if_routed(int tile) const {
    const Segment whole{tile, 0, arguments_.schedule.k_tiles()};
    return tile < arguments_.schedule.whole_tiles() && job(whole).tokens > 0 ? whole : Segment{};
  }

  const MatmulArguments& arguments_;
};

}  // namespace qj::gpu
