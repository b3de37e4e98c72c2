// What an emulated kernel calls in the prebuilt machine. It includes no standard header, so kernels compile quickly.
#pragma once

#include "types.cuh"

#pragma GCC visibility push(default)

/// These mean what templates/primitives.cuh says.
namespace qj::gpu {

u32 shared_address(const void* pointer);
void sync_warp();
void sync_block();
u32 shuffle(u32 value, int lane);
u32 shuffle_xor(u32 value, int mask);
bool any_lane(bool vote);
void await_previous_kernel();

float max_magnitude(float a, float b);
u32 permute_bytes(u32 low, u32 high, u32 selector);
Half2 multiply_add(Half2 a, Half2 b, Half2 c);
Half2 multiply(Half2 a, Half2 b);
Float2 from_half2(Half2 pair);
Half2 to_half2(Float2 pair);
u32 to_bfloat2(Float2 pair);

void barrier_init(Barrier& barrier, int arrivals);
void publish_barriers();
void barrier_arrive(Barrier& barrier);
void barrier_arrive_expecting(Barrier& barrier, int bytes);
void barrier_wait(Barrier& barrier, u32 parity);
void copy_box(void* to, const TensorMap& map, int column, int row, Barrier& barrier);
void copy_16(void* to, const void* from, int bytes);
void barrier_arrive_after_copies(Barrier& barrier);

void mma(float (&sums)[4], const Fragment& a, const Half2 (&b)[2]);
u64 describe_tile(const void* tile);
void wgmma_commit();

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

// The primitives that are templates call these.
void set_registers(int registers, bool grow);
void copy_bulk(void* to, const void* from, int bytes, gpu::Barrier& barrier);
void start_wgmma(float* sums, int columns, const gpu::Fragment& a, gpu::u64 b);
void wait_for_wgmma(int pending);

}  // namespace qj::emulation

#pragma GCC visibility pop
