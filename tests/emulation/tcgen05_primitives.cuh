// templates/tcgen05_primitives.cuh for the CPU.
#pragma once

#include "machine/tcgen05_instructions.hpp"
#include "primitives.cuh"

#define QJ_NEEDS_TCGEN05(instruction)                                                                         \
  if constexpr (__builtin_strcmp(QJ_TARGET, "sm_100a") != 0 && __builtin_strcmp(QJ_TARGET, "sm_103a") != 0 && \
                __builtin_strcmp(QJ_TARGET, "sm_110a") != 0)                                                  \
  emulation::lacks(instruction, QJ_TARGET)

namespace qj::gpu {

template <int kColumns>
void allocate_tensor_memory(u32& address) {
  QJ_NEEDS_TCGEN05("tcgen05.alloc");
  emulation::allocate_tensor_memory(address, kColumns);
}
template <int kColumns>
void free_tensor_memory(u32 address) {
  emulation::free_tensor_memory(address, kColumns);
}

inline void fence_before_sync() { QJ_NEEDS_TCGEN05("tcgen05.fence"); }
inline void fence_after_sync() { QJ_NEEDS_TCGEN05("tcgen05.fence"); }

inline void copy_box_for_pair(void* to, const TensorMap& map, int column, int row, Barrier& barrier,
                              bool /*read_once*/) {
  QJ_NEEDS_TCGEN05("cp.async.bulk.tensor.cta_group");
  emulation::copy_box_for_pair(to, map, column, row, barrier);
}

// These fail unless tensor memory was allocated.
using emulation::barrier_arrive_after_mmas;
using emulation::load_columns;
using emulation::start_scale_copy;
using emulation::start_scaled_mma;

}  // namespace qj::gpu
