// The instructions for tensor memory and for the tensor cores that use it, which the emulation replaces as it does
// primitives.cuh. All are in the form for a pair of blocks: a cluster of two, whose block of rank 0 leads.
//
// A block's tensor memory is 128 lanes by 512 columns of 32 bits. An address is lane << 16 | column.
#pragma once

#include "primitives.cuh"

namespace qj::gpu {

// ---- Allocation. A whole warp of each block calls these, and may wait for the other's.

/// Writes the first column's address to `address`, in shared memory. The block can allocate no more.
template <int kColumns>
QJ_DEVICE void allocate_tensor_memory(u32& address) {
  asm volatile(
      "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%0], %1;"
      "tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;" ::"r"(shared_address(&address)),
      "r"(kColumns)
      : "memory");
}
/// Once neither block uses it any more.
template <int kColumns>
QJ_DEVICE void free_tensor_memory(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::2.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(kColumns) : "memory");
}

// ---- A barrier orders two threads' uses of tensor memory only between these.

QJ_DEVICE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
QJ_DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

/// Like copy_box, but counts into the leader's barrier at the same place.
QJ_DEVICE void copy_box_for_pair(void* to, const TensorMap& map, int column, int row, Barrier& barrier,
                                 bool read_once) {
  asm volatile(
      "{.reg .b32 at; mapa.shared::cluster.u32 at, %4, 0;"
      "cp.async.bulk.tensor.2d.cta_group::2.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [at], %5;}" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "l"(l2_policy(read_once))
      : "memory");
}

// ---- One thread of the leader starts these, and each block does them on its own memories.

/// Copies 32 rows of 16 bytes to four columns, once for each quarter of the lanes.
QJ_DEVICE void start_scale_copy(u32 to, u64 from) {
  asm volatile("tcgen05.cp.cta_group::2.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from) : "memory");
}

/// sums = a * b, or += with `add`, over 32 k. Each block has half of the rows of `a`, and their scales and sums. It has
/// half of the rows of `b` too, but the scales of them all.
QJ_DEVICE void start_scaled_mma(u32 sums, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool add) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %6, 0;"
      "tcgen05.mma.cta_group::2.kind::mxf8f6f4.block_scale [%0], %1, %2, %3, [%4], [%5], p;}" ::"r"(sums),
      "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(u32{add})
      : "memory");
}

/// Arrives at this barrier in each block whose rank's bit is set, once all that this thread has started is done.
QJ_DEVICE void barrier_arrive_after_mmas(Barrier& barrier, u16 ranks) {
  asm volatile(
      "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
          shared_address(&barrier)),
      "h"(ranks)
      : "memory");
}

/// A whole warp reads 32 columns, each thread from a lane. Warp w reaches only the lanes from 32 * (w % 4) on.
QJ_DEVICE void load_columns(Float2 (&pairs)[16], u32 address) {
#define QJ_FOUR(i) "=f"(pairs[i].x), "=f"(pairs[i].y), "=f"(pairs[i + 1].x), "=f"(pairs[i + 1].y)
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
      "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, [%32];"
      "tcgen05.wait::ld.sync.aligned;"
      : QJ_FOUR(0), QJ_FOUR(2), QJ_FOUR(4), QJ_FOUR(6), QJ_FOUR(8), QJ_FOUR(10), QJ_FOUR(12), QJ_FOUR(14)
      : "r"(address)
      : "memory");
}

}  // namespace qj::gpu
