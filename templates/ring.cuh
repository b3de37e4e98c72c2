// A warp's private queue of weight tiles in shared memory. The warp that empties a stage refills it, so no other warp
// need be waited for. A kernel fills its rings before it waits for the previous kernel, which keeps memory busy across
// the gap between the two.
#pragma once

#include "tiles.cuh"

namespace qj::gpu {

/// A position in a ring of stages, with the parity of the lap that barriers are waited on with.
template <int kDepth>
struct RingCursor {
  int stage = 0;
  u32 lap = 0;

  QJ_DEVICE void advance() {
    if (++stage < kDepth) return;
    stage = 0;
    lap ^= 1;
  }
};

/// Each stage holds kCount tiles. kStreaming says that no other block will want the same bytes.
template <class Tile, int kDepth, int kCount, bool kStreaming>
class WeightRing {
 public:
  struct alignas(16) Storage {
    u8 stages[kDepth][kCount * Tile::kBytes];
    Barrier full[kDepth];
  };

  QJ_DEVICE WeightRing(Storage& storage, const WeightMatrix& matrix, int lane)
      : storage_(storage), matrix_(matrix), lane_(lane) {
    if (elect_one()) {
      for (Barrier& full : storage.full) barrier_init(full, Tile::kArrivals);
      publish_barriers();
    }
    sync_warp();
  }

  /// Fills the empty ring. `source` has done(), and next(), which gives each stage's TileIndex in turn.
  template <class Source>
  QJ_DEVICE void start(Source& source) {
    RingCursor<kDepth> ahead = cursor_;
    QJ_NO_UNROLL
    for (int i = 0; i < kDepth && !source.done(); ++i, ahead.advance()) fetch(ahead.stage, source.next());
  }

  QJ_DEVICE void wait() const { barrier_wait(storage_.full[cursor_.stage], cursor_.lap); }

  /// One of the tiles of the stage just waited for.
  [[nodiscard]] QJ_DEVICE Tile tile(int index, int k_tile) const {
    return Tile(storage_.stages[cursor_.stage] + index * Tile::kBytes, matrix_, k_tile, lane_);
  }

  /// Hands the stage, which every lane has finished reading, to the source's next tiles.
  template <class Source>
  QJ_DEVICE void refill(Source& source) {
    sync_warp();
    if (!source.done()) fetch(cursor_.stage, source.next());
    cursor_.advance();
  }

 private:
  QJ_DEVICE void fetch(int stage, TileIndex index) {
    Tile::template fetch<kCount, kStreaming>(storage_.stages[stage], matrix_, index, lane_, storage_.full[stage]);
  }

  Storage& storage_;
  const WeightMatrix& matrix_;
  int lane_;
  RingCursor<kDepth> cursor_;
};

/// The warp's index, in a form that the compiler knows to be the same in every lane.
QJ_DEVICE int warp_index() { return static_cast<int>(shuffle(static_cast<u32>(thread_index()) / kWarpSize, 0)); }
QJ_DEVICE int lane_index() { return thread_index() & (kWarpSize - 1); }

/// The block's shared memory as a Layout, which must fit the kBytes that the launch gives it.
template <class Layout, int kBytes>
QJ_DEVICE Layout& shared_as() {
  static_assert(sizeof(Layout) <= kBytes);
  return *reinterpret_cast<Layout*>(shared_memory());
}

}  // namespace qj::gpu
