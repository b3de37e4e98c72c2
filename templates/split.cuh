// Adds up a tile whose k was split between blocks. Nobody waits: each warp leaves its sums in the workspace, and the
// last to arrive adds them all in the order of k, so the result does not depend on who that is.
#pragma once

#include "arguments.cuh"
#include "primitives.cuh"

namespace qj::gpu {

/// One warp's side of the meeting. Each lane brings kCount sums, and each block has kWarps such warps.
template <int kWarps, int kCount>
class SplitTile {
 public:
  QJ_DEVICE SplitTile(const MatmulArguments& arguments, int tile, int warp, int lane)
      : partial_(arguments.partial),
        first_(arguments.schedule.owner(tile, 0)),
        last_(arguments.schedule.owner(tile, arguments.schedule.k_tiles - 1)),
        warp_(warp),
        lane_(lane) {}

  /// True for the warp that must write the output, whose `sums` are then those of the whole tile.
  QJ_DEVICE bool reduce(float* sums) const {
    u32* const counter = partial_.counters + first_ * kWarps + warp_;
    // The block with the start of a tile comes to it last of all its work, and often finds the others already done.
    if (kWorthAsking && block_index() == first_ && all_others(lane_ == 0 ? load_acquire(counter) : 0)) {
      add(sums, first_ + 1);
      return true;
    }
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i)
      slot(block_index())[i * kWarpSize] = {{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}};
    sync_warp();
    if (!all_others(lane_ == 0 ? fetch_add(counter, 1) : 0)) return false;
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) sums[i] = -0.0F;
    add(sums, first_);
    return true;
  }

 private:
  static constexpr int kVectors = kCount / 4;
  static constexpr bool kWorthAsking = kCount >= 64;            // a trip to L2, to save storing and reloading the sums
  static constexpr int kBatch = greater(24 / kCount, 1);  // blocks whose sums are loaded at once

  [[nodiscard]] QJ_DEVICE bool all_others(u32 arrived) const {
    const bool all = shuffle(arrived, 0) == static_cast<u32>(last_ - first_);
    sync_warp();  // passes on what lane 0 has acquired
    return all;
  }

  /// A block holds at most the end of one split tile and the start of another.
  [[nodiscard]] QJ_DEVICE Vector<float, 4>* slot(int block) const {
    return partial_.slots + ((block * 2 + (block == first_ ? 1 : 0)) * kWarps + warp_) * kVectors * kWarpSize + lane_;
  }

  QJ_DEVICE void add(float* sums, int from) const {
    QJ_NO_UNROLL
    for (int block = from; block <= last_; block += kBatch) {
      QJ_UNROLL
      for (int i = 0; i < kBatch * kVectors; ++i) {
        const int other = block + i / kVectors;
        const Vector<float, 4> part = load_once(slot(lesser(other, last_)) + i % kVectors * kWarpSize);
        QJ_UNROLL
        for (int j = 0; j < 4; ++j) sums[i % kVectors * 4 + j] += i < kVectors || other <= last_ ? part.at[j] : -0.0F;
      }
    }
  }

  const PartialSums& partial_;
  int first_;
  int last_;
  int warp_;
  int lane_;
};

}  // namespace qj::gpu
