// A thread's place in its block, and the block's shared memory.
#pragma once

#include "primitives.cuh"

namespace qj::gpu {

/// In a form that the compiler knows to be the same in every lane.
QJ_DEVICE int warp_index() { return static_cast<int>(shuffle(static_cast<u32>(thread_index()) / kWarpSize, 0)); }
QJ_DEVICE int lane_index() { return thread_index() & (kWarpSize - 1); }

/// The block's shared memory as a Layout, which must fit the kBytes that the launch gives it.
template <class Layout, int kBytes>
QJ_DEVICE Layout& shared_as() {
  static_assert(sizeof(Layout) <= kBytes);
  return *reinterpret_cast<Layout*>(shared_memory());
}

}  // namespace qj::gpu
