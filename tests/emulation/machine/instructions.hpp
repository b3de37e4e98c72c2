// What an emulated kernel calls in the prebuilt machine. It includes no standard header, so kernels compile quickly.
#pragma once

#include "types.cuh"

#pragma GCC visibility push(default)

/// Every architecture has these, and they mean what templates/primitives.cuh says.
namespace qj::gpu {

u32 shared_address(const void* pointer);
void sync_warp();
void sync_block();
u32 shuffle(u32 value, int lane);
u32 shuffle_xor(u32 value, int mask);
u32 warp_max(u32 value);
bool any_lane(bool vote);

float max_magnitude(float a, float b);
u32 permute_bytes(u32 low, u32 high, u32 selector);
Half2 multiply_add(Half2 a, Half2 b, Half2 c);
Half2 multiply(Half2 a, Half2 b);
Float2 from_half2(Half2 pair);
Half2 to_half2(Float2 pair);
u32 to_bfloat2(Float2 pair);

}  // namespace qj::gpu

namespace qj::emulation {

/// What a compiled kernel exports, under its own name.
struct KernelImage {
  const char* name;
  int registers;
  int argument_bytes;
  void (*body)(const void* argument);
};

struct Position {
  int thread;
  int block;
  int blocks;
  gpu::u8* shared;
};

/// Of the thread that is running. Only one in the process ever is.
extern Position position;

// The primitives call the rest, once they have checked that their architecture has the instruction.
[[noreturn]] void lacks(const char* instruction, const char* architecture);

int dp4a(gpu::u32 a, gpu::u32 b, int sum);
void set_registers(int registers, bool grow);
void await_previous_kernel();
void sync_team(int team, int warps);
void sync_cluster();

void barrier_init(gpu::Barrier& barrier, int arrivals);
void publish_barriers();
void barrier_arrive(gpu::Barrier& barrier, int expected_bytes);
void barrier_arrive_in(gpu::Barrier& barrier, int rank);
void barrier_wait(gpu::Barrier& barrier, gpu::u32 parity);
void copy_bulk(void* to, const void* from, int bytes, gpu::Barrier& barrier);
void copy_box(void* to, const gpu::TensorMap& map, int column, int row, gpu::Barrier& barrier);
void copy_box_to_pair(void* to, const gpu::TensorMap& map, int column, int row, gpu::Barrier& barrier);
void copy_16(void* to, const void* from, int bytes);
void copy_4(void* to, const void* from, bool wanted);
void barrier_arrive_after_copies(gpu::Barrier& barrier);
void commit_copies();
void await_copies(int pending);

// Named by shape, then by the types of the sums and of the operands. Each pointer is to a thread's registers, in order.
void mma_m16n8k8_f32_f16(float* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m16n8k8_f16_f16(gpu::Half2* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m16n8k16_f32_f16(float* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m16n8k16_f16_f16(gpu::Half2* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m16n8k16_f32_bf16(float* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m8n8k16_s32_s8(int* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m16n8k16_s32_s8(int* sums, const gpu::u32* a, const gpu::u32* b);
void mma_m16n8k32_s32_s8(int* sums, const gpu::u32* a, const gpu::u32* b);

gpu::u64 describe_tile(const void* tile);
void start_wgmma_f16(float* sums, int columns, const gpu::Fragment& a, gpu::u64 b);
void start_wgmma_bf16(float* sums, int columns, const gpu::Fragment& a, gpu::u64 b);
void wgmma_commit();
void wait_for_wgmma(int pending);

}  // namespace qj::emulation

#pragma GCC visibility pop
