// A warp's private queue of weight tiles in shared memory. The warp that empties a stage refills it, so no other warp
// need be waited for. A kernel fills its rings before it waits for the previous kernel, which keeps memory busy across
// the gap between the two.
#pragma once

#include "scales_apart.cuh"

namespace qj::gpu {

/// A position in a ring of stages, with the parity of the lap that barriers are waited on with.
template <int kDepth>
struct RingCursor {
  int stage = 0;
  u32 lap = 0;

  QJ_DEVICE void advance() {
    const bool wraps = stage == kDepth - 1;
    stage = wraps ? 0 : stage + 1;
    if (wraps) lap ^= 1;
  }
};

/// When a ring that fills ahead of time asks for its stages. Asking for all at once would queue microseconds of
/// traffic in front of the few loads that the kernels still running are waiting for. So a block's warps take turns, at
/// about the rate that memory delivers, until `hurry` ends its first phase.
struct Pace {
  Barrier* hurry = nullptr;
  u32 delay = 0;
  u32 interval = 0;

  QJ_DEVICE static Pace in_turns(Barrier& hurry, u32 stage_clocks, u32 warp, u32 warps) {
    return {&hurry, (warp + warps / 2) * stage_clocks, warps * stage_clocks};
  }
};

/// A tile, or the one that goes with it: its match in up, or else the next below it if there is one.
template <bool kGated>
QJ_DEVICE TileIndex tile_below(const WeightMatrix& matrix, TileIndex index, int below) {
  if (below > 0 && kGated) index.offset += matrix.up_offset, index.up = true;
  if (below > 0 && !kGated) index.row_tile = lesser(index.row_tile + 1, matrix.row_tiles - 1);
  return index;
}

/// A stage is one tile or two.
template <class Tile, int kDepth, int kHeight = 1, bool kGated = false>
class WeightRing {
 public:
  struct alignas(16) Storage {
    u8 stages[kDepth][kHeight][Tile::kBytes];
    Barrier full[kDepth];
  };

  QJ_DEVICE WeightRing(Storage& storage, const WeightMatrix& matrix, int lane)
      : storage_(storage), matrix_(matrix), lane_(lane) {
    if (elect_one()) {
      for (Barrier& full : storage.full) barrier_init(full, kHeight * Tile::kArrivals);
      publish_barriers();
    }
    sync_warp();
  }

  // These two fill the empty ring. `source` has done(), and next(), which gives each stage's TileIndex in turn.
  template <class Source>
  QJ_DEVICE void fetch_first(Source& source) {
    if (!source.done()) fetch(cursor_.stage, source.next());
  }
  template <class Source>
  QJ_DEVICE void fetch_rest(Source& source, Pace pace = {}) {
    RingCursor<kDepth> ahead = cursor_;
    u32 due = clock_now() + pace.delay;
    QJ_NO_UNROLL
    for (int i = 1; i < kDepth && !source.done(); ++i, due += pace.interval) {
      if (pace.hurry != nullptr) barrier_wait_until(*pace.hurry, due);
      ahead.advance();
      fetch(ahead.stage, source.next());
    }
  }

  template <class Source>
  QJ_DEVICE void wait(Source& /*source*/) const {
    barrier_wait(storage_.full[cursor_.stage], cursor_.lap);
  }

  /// The tile just waited for.
  [[nodiscard]] QJ_DEVICE Tile tile(int k_tile, int below = 0) const {
    return Tile(storage_.stages[cursor_.stage][below], matrix_, k_tile, lane_);
  }

  /// Hands the stage to the source's next tile. All that was read from it must have gone into an MMA or a store by now:
  /// that proves the reads done, where a proxy fence would also wait for every other load in flight.
  template <class Source>
  QJ_DEVICE void refill(Source& source) {
    sync_warp();
    if (!source.done()) fetch(cursor_.stage, source.next());
    cursor_.advance();
  }

 private:
  QJ_DEVICE void fetch(int stage, TileIndex index) {
    QJ_UNROLL
    for (int i = 0; i < kHeight; ++i)
      Tile::fetch(storage_.stages[stage][i], matrix_, tile_below<kGated>(matrix_, index, i), lane_,
                  storage_.full[stage]);
  }

  Storage& storage_;
  const WeightMatrix& matrix_;
  int lane_;
  RingCursor<kDepth> cursor_;
};

/// A ring of one stage needs no asynchronous copies: the next tiles are on their way to registers while it is in use.
template <class Tile, int kHeight, bool kGated>
class WeightRing<Tile, 1, kHeight, kGated> {
 public:
  struct alignas(16) Storage {
    u8 stage[kHeight][Tile::kBytes];
  };

  QJ_DEVICE WeightRing(Storage& storage, const WeightMatrix& matrix, int lane)
      : storage_(storage), matrix_(matrix), lane_(lane) {}

  template <class Source>
  QJ_DEVICE void fetch_first(Source& source) {
    if (source.done()) return;
    const TileIndex index = source.next();
    QJ_UNROLL
    for (int i = 0; i < kHeight; ++i) held_[i].load(matrix_, tile_below<kGated>(matrix_, index, i), lane_);
  }
  template <class Source>
  QJ_DEVICE void fetch_rest(Source& /*source*/) {}

  template <class Source>
  QJ_DEVICE void wait(Source& source) {
    QJ_UNROLL
    for (int i = 0; i < kHeight; ++i) held_[i].store(storage_.stage[i], matrix_, lane_);
    fetch_first(source);
    sync_warp();
  }

  [[nodiscard]] QJ_DEVICE Tile tile(int k_tile, int below = 0) const {
    return Tile(storage_.stage[below], matrix_, k_tile, lane_);
  }

  template <class Source>
  QJ_DEVICE void refill(Source& /*source*/) {
    sync_warp();
  }

 private:
  Storage& storage_;
  const WeightMatrix& matrix_;
  int lane_;
  typename Tile::Held held_[kHeight];
};

}  // namespace qj::gpu
