// What an emulated kernel calls for tensor memory. They mean what templates/tcgen05_primitives.cuh says.
#pragma once

#include "types.cuh"

#pragma GCC visibility push(default)

namespace qj::emulation {

void allocate_tensor_memory(gpu::u32& address, int columns);
void free_tensor_memory(gpu::u32 address, int columns);
void copy_box_for_pair(void* to, const gpu::TensorMap& map, int column, int row, gpu::Barrier& barrier);
void start_scale_copy(gpu::u32 to, gpu::u64 from);
void start_scaled_mma(gpu::u32 sums, gpu::u64 a, gpu::u64 b, gpu::u32 instruction, gpu::u32 a_scales, gpu::u32 b_scales,
                      bool add);
void barrier_arrive_after_mmas(gpu::Barrier& barrier, gpu::u16 ranks);
void load_columns(gpu::Float2 (&pairs)[16], gpu::u32 address);

}  // namespace qj::emulation

#pragma GCC visibility pop
