// Every instruction that kernels use beyond plain C++. No other template holds PTX or CUDA built-ins, so replacing this
// one header runs the same kernels on a CPU. Where an older architecture lacks an instruction but can do its job, the
// function does it that way; the others may be called only where kGpu has them.
#pragma once

#include "capabilities.cuh"
#include "mxfp8.cuh"
#include "types.cuh"

#define QJ_DEVICE __device__ __forceinline__
#define QJ_TABLE __device__ const
#define QJ_UNROLL _Pragma("unroll")
#define QJ_NO_UNROLL _Pragma("unroll 1")

/// Opens a kernel, whose one parameter is `arguments`.
#define QJ_KERNEL(name, registers, Arguments) \
  extern "C" __global__ void __maxnreg__(registers) name(const QJ_IN_PLACE Arguments arguments)
#if __CUDA_ARCH__ >= 700
#define QJ_IN_PLACE __grid_constant__
#else
#define QJ_IN_PLACE
#endif

namespace qj::gpu {

inline constexpr Capabilities kGpu = capabilities_of(__CUDA_ARCH__ / 10);

// ---- Threads. Grids and blocks have one dimension.

QJ_DEVICE int thread_index() { return threadIdx.x; }
QJ_DEVICE int block_index() { return blockIdx.x; }
QJ_DEVICE int block_count() { return gridDim.x; }

/// The launch's dynamic shared memory, aligned to 1024 bytes.
QJ_DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}

QJ_DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

QJ_DEVICE void sync_warp() { __syncwarp(); }
QJ_DEVICE void sync_block() { __syncthreads(); }

/// The kWarps warps from team * kWarps on. There are up to 15 teams.
template <int kWarps>
QJ_DEVICE void sync_team(int team) {
  if constexpr (kWarps == 1)
    sync_warp();
  else
    asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kWarps * kWarpSize) : "memory");
}
/// In shared memory. Returns what was there.
QJ_DEVICE int atomic_add(int& counter, int value) { return atomicAdd(&counter, value); }
/// Of the threads of a cluster that have not exited. Of their writes, it orders only published barriers.
QJ_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// All 32 lanes take part in these.
QJ_DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0U, value, lane); }
QJ_DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0U, value, mask); }
QJ_DEVICE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0U, value);
#else
  QJ_UNROLL
  for (int mask = 1; mask < kWarpSize; mask *= 2) value = greater(value, shuffle_xor(value, mask));
  return value;
#endif
}
QJ_DEVICE bool any_lane(bool vote) { return __any_sync(~0U, vote) != 0; }

/// True in one lane. Unlike a test of the lane's index, it tells the assembler that a copy is issued just once.
QJ_DEVICE bool elect_one() {
  if constexpr (!kGpu.bulk_copies) return thread_index() % kWarpSize == 0;
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// Every thread of a warpgroup gives up registers, or takes those given up.
template <int kRegisters>
QJ_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
QJ_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Overlapped launches (programmatic dependent launch)

QJ_DEVICE void allow_next_kernel() {
  if constexpr (kGpu.overlapped_launches) asm volatile("griddepcontrol.launch_dependents;");
}
/// Until this returns, the kernels before this one may still be running, and their writes may not have arrived.
QJ_DEVICE void await_previous_kernel() {
  if constexpr (kGpu.overlapped_launches) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// ---- Arithmetic

QJ_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
QJ_DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
QJ_DEVICE int count_bits(u32 bits) { return __popc(bits); }
QJ_DEVICE float magnitude(float value) { return fabsf(value); }
/// max(|a|, |b|), passing over a NaN.
QJ_DEVICE float max_magnitude(float a, float b) { return fmaxf(fabsf(a), fabsf(b)); }
/// a * b + c, rounded once.
QJ_DEVICE float fused_multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
/// To within one unit in the last place. Subnormal numbers count as zero.
QJ_DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// 2^value, to within two units in the last place; a subnormal result is zero.
QJ_DEVICE float exponential_2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

/// sum + the dot product of four signed bytes with four others.
QJ_DEVICE int dp4a(u32 a, u32 b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

/// Each nibble of the low half of `selector` picks one of the eight bytes of {low, high}. If the nibble's top bit is
/// set, that byte's sign fills the result byte instead.
QJ_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// The bits of `chosen` where `mask` is set, and of `others` elsewhere.
QJ_DEVICE u32 select_bits(u32 mask, u32 chosen, u32 others) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(chosen), "r"(others));
  return result;
}

/// (value & mask) ^ flip, in one instruction.
QJ_DEVICE u32 mask_and_flip(u32 value, u32 mask, u32 flip) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
  return result;
}

// Rounded once, to nearest even; subnormals are kept.
QJ_DEVICE Half2 multiply_add(Half2 a, Half2 b, Half2 c) {
  Half2 result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}
QJ_DEVICE Half2 subtract(Half2 a, Half2 b) {
  Half2 result;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}
QJ_DEVICE Half2 negate(Half2 pair) {
  Half2 result;
  asm("neg.f16x2 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}
QJ_DEVICE Half2 multiply(Half2 a, Half2 b) {
  Half2 result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

/// Of each half, as bf16; the bits of f16 order in the same way. The result's signs are arbitrary, unless both are
/// positive, and a NaN may be passed over.
QJ_DEVICE u32 max_magnitudes(u32 a, u32 b) {
  u32 result;
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#elif __CUDA_ARCH__ >= 800
  asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a & 0x7fff7fff), "r"(b & 0x7fff7fff));
#else
  result = greater(a & 0x7fff0000, b & 0x7fff0000) | greater(a & 0x7fff, b & 0x7fff);
#endif
  return result;
}

/// One half, in both halves. The assembler folds this into the f16 instruction that uses it.
template <int kHalf>
QJ_DEVICE Half2 broadcast(Half2 pair) {
  Half2 result;
  if constexpr (kHalf == 0)
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
  else
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(result) : "r"(pair));
  return result;
}

QJ_DEVICE Float2 from_half2(Half2 pair) {
  Float2 result;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(result.x), "=f"(result.y)
      : "r"(pair));
  return result;
}
QJ_DEVICE Half2 to_half2(Float2 pair) {
  Half2 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(pair.x), "f"(pair.y));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(result)
      : "f"(pair.x), "f"(pair.y));
#endif
  return result;
}
QJ_DEVICE u32 to_bfloat2(Float2 pair) {
#if __CUDA_ARCH__ >= 800
  u32 result;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(pair.x), "f"(pair.y));
  return result;
#else
  return permute_bytes(round_to_bfloat(bits_of(pair.x)), round_to_bfloat(bits_of(pair.y)), 0x7632);
#endif
}

/// Two E4M3 codes, the first in the low byte, as round_to_fp8 gives them.
QJ_DEVICE u32 to_fp8_pair(Float2 pair) {
#if __CUDA_ARCH__ >= 890
  u16 result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(result) : "f"(pair.x), "f"(pair.y));
  return result;
#else
  return round_to_fp8(bits_of(pair.x)) | round_to_fp8(bits_of(pair.y)) << 8;
#endif
}

/// The first or the second pair of four codes. The assembler folds the choice into the conversion, as it does no shift.
template <int kPair>
QJ_DEVICE Half2 fp8_to_half2(u32 codes) {
  Half2 halves;
  asm("{.reg .b16 pair<2>; mov.b32 {pair0, pair1}, %1; cvt.rn.f16x2.e4m3x2 %0, pair%2;}"
      : "=r"(halves)
      : "r"(codes), "n"(kPair));
  return halves;
}
/// Of the low half.
QJ_DEVICE Float2 from_fp8_pair(u32 pair) {
#if __CUDA_ARCH__ >= 890
  return from_half2(fp8_to_half2<0>(pair));
#else
  return {float_of(fp8_in_float(pair)) * kFp8Unit, float_of(fp8_in_float(pair >> 8)) * kFp8Unit};
#endif
}

// ---- Global memory, where `wanted`. An epilogue has hundreds of these, and as branches they double its compile time.

QJ_DEVICE void store_if(bool wanted, void* to, u8 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u8 [%1], %2;}" ::"r"(u32{wanted}), "l"(to),
               "r"(u32{value}));
}
QJ_DEVICE void store_if(bool wanted, void* to, u16 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}" ::"r"(u32{wanted}), "l"(to),
               "h"(value));
}
QJ_DEVICE void store_if(bool wanted, void* to, u32 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}" ::"r"(u32{wanted}), "l"(to),
               "r"(value));
}
QJ_DEVICE void store_if(bool wanted, void* to, Float2 value) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3};}" ::"r"(u32{wanted}), "l"(to),
               "f"(value.x), "f"(value.y));
}

/// The bits of a T of 2 or 4 bytes, or else zero.
template <class T>
QJ_DEVICE u32 load_if(bool wanted, const T* from) {
  u32 bits = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.u%3 %0, [%2];}"
               : "+r"(bits)
               : "r"(u32{wanted}), "l"(from), "n"(8 * sizeof(T)));
  return bits;
}

/// Reads through L2 alone, leaving nothing in L1.
QJ_DEVICE Vector<float, 4> load_once(const Vector<float, 4>* from) {
  const float4 value = __ldcg(reinterpret_cast<const float4*>(from));
  return {{value.x, value.y, value.z, value.w}};
}

/// Likewise 16 aligned bytes, or else zeros. The compiler leaves the load where it is, far ahead of its use.
QJ_DEVICE Vector<u32, 4> load_16_if(bool wanted, const void* from) {
  Vector<u32, 4> piece{};
  asm volatile("{.reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%5];}"
               : "+r"(piece.at[0]), "+r"(piece.at[1]), "+r"(piece.at[2]), "+r"(piece.at[3])
               : "r"(u32{wanted}), "l"(from));
  return piece;
}

// ---- Barriers in shared memory. A phase ends when its arrivals and expected bytes are all in.

QJ_DEVICE void barrier_init(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}
/// Makes this thread's barrier_init calls visible to the copy engine.
QJ_DEVICE void publish_barriers() {
  if constexpr (kGpu.bulk_copies) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

QJ_DEVICE void barrier_arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
/// At the same barrier in the cluster's block of this rank. It orders nothing but reads that are already done.
QJ_DEVICE void barrier_arrive_in(Barrier& barrier, int rank) {
  asm volatile(
      "{.reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(
          shared_address(&barrier)),
      "r"(rank)
      : "memory");
}
QJ_DEVICE void barrier_arrive_expecting(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}
/// Waits until the phase of this parity has ended. A new barrier is in phase 0, and parity 1 passes at once.
QJ_DEVICE void barrier_wait(Barrier& barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define QJ_POLL "try_wait"  // which sleeps
#else
#define QJ_POLL "test_wait"
#endif
  asm volatile("{.reg .pred p; again: mbarrier." QJ_POLL
               ".parity.shared.b64 p, [%0], %1; @!p bra again;}" ::"r"(shared_address(&barrier)),
               "r"(parity)
               : "memory");
}
/// The multiprocessor's clock. It wraps.
QJ_DEVICE u32 clock_now() {
  u32 now;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(now));
  return now;
}

/// Waits until the barrier's first phase has ended, or at the latest until the clock reaches `deadline`.
QJ_DEVICE void barrier_wait_until(Barrier& barrier, u32 deadline) {
  constexpr int kNapNanoseconds = 100;
  while (static_cast<int>(deadline - clock_now()) > 0) {
    u32 ended;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(shared_address(&barrier)));
    if (ended != 0) break;
    asm volatile("nanosleep.u32 %0;" ::"n"(kNapNanoseconds));
  }
}

// ---- Asynchronous copies from global to shared memory. Addresses and sizes are multiples of 16 bytes.

/// What createpolicy returns for evict_first and evict_normal.
QJ_DEVICE u64 l2_policy(bool read_once) { return read_once ? 0x12f0000000000000 : 0x1000000000000000; }

/// Counts its bytes into `barrier`.
QJ_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier, bool read_once) {
  // For a copy that might leave the block, sm_120 calls into the driver, which then sets aside gigabytes for stacks.
  // The form that cannot leave it is as old as Blackwell, so an NVRTC for Hopper may lack it.
#if __CUDA_ARCH__ >= 1000
#define QJ_OWN_SHARED "shared::cta"
#else
#define QJ_OWN_SHARED "shared::cluster"
#endif
  asm volatile(
      "cp.async.bulk." QJ_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(l2_policy(read_once))
      : "memory");
}

/// Only as far as L2.
QJ_DEVICE void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/// Copies the map's box at (column, row), with zeros outside the tensor, and counts the whole box into `barrier`.
QJ_DEVICE void copy_box(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
      : "memory");
}
/// Likewise to the same place and barrier in both blocks of a cluster of two, with one read of L2.
QJ_DEVICE void copy_box_to_pair(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, "
      "%3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(u16{3})
      : "memory");
}
QJ_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

/// Writes 16 bytes: the first `bytes` (0 to 16) of `from`, then zeros. It takes no L2 policy: with one, NVRTC 13.0
/// assembles an instruction that an H100 rejects.
QJ_DEVICE void copy_16(void* to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(bytes)
               : "memory");
}
/// Likewise 4 bytes, aligned to 4: those of `from` if they are wanted, and else zeros. It counts as a copy_16 below.
QJ_DEVICE void copy_4(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(wanted ? 4 : 0)
               : "memory");
}
/// Counts as one of the barrier's arrivals once this thread's copy_16 calls so far are done.
QJ_DEVICE void barrier_arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
/// Closes a group of this thread's copy_16 calls, which may be empty.
QJ_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits until at most `kPending` of this thread's newest groups are not yet done.
template <int kPending>
QJ_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Tensor cores

/// sums += a (16 x 16) * b (16 x 8), across a warp.
QJ_DEVICE void mma(float (&sums)[4], const Fragment& a, const Half2 (&b)[2]) {
  if constexpr (kGpu.wide_mma) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    QJ_UNROLL
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  }
}

/// The same with f16 sums, a pair to a row, which each instruction rounds.
QJ_DEVICE void mma(Half2 (&sums)[2], const Fragment& a, const Half2 (&b)[2]) {
  if constexpr (kGpu.wide_mma) {
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
        : "+r"(sums[0]), "+r"(sums[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    QJ_UNROLL
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
          : "+r"(sums[0]), "+r"(sums[1])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  }
}

/// The same with bf16 operands.
QJ_DEVICE void mma_bfloat(float (&sums)[4], const Fragment& a, const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// The same with signed bytes. Thread (g, t) has k = 4t to 4t + 3 of rows g and g + 8, and of column g.
QJ_DEVICE void mma_bytes(int (&sums)[4], const u32 (&a)[2], u32 b) {
  if constexpr (kGpu.wide_mma) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b));
  } else {
    QJ_UNROLL
    for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
          : "+r"(sums[2 * i]), "+r"(sums[2 * i + 1])
          : "r"(a[i]), "r"(b));
  }
}

/// Two such steps at once.
QJ_DEVICE void mma_bytes(int (&sums)[4], const u32 (&a)[2], u32 b, const u32 (&next_a)[2], u32 next_b) {
  if constexpr (kGpu.wide_mma) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(next_a[0]), "r"(next_a[1]), "r"(b), "r"(next_b));
  } else {
    mma_bytes(sums, a, b);
    mma_bytes(sums, next_a, next_b);
  }
}

/// Describes rows of 64 f16 in the 128-byte swizzle, in groups of 8 rows that are 1024 bytes apart. `tile` is aligned
/// to 1024 bytes. Adding n to the result moves it on by 16 n bytes.
QJ_DEVICE u64 describe_tile(const void* tile) {
  constexpr u64 kLeadingOffset = u64{1} << 16, kGroupOffset = u64{1024 / 16} << 32, kSwizzle128 = u64{1} << 62;
  return (shared_address(tile) >> 4 & 0x3fff) | kLeadingOffset | kGroupOffset | kSwizzle128;
}

/// Starts sums += a (64 x 16, in a warpgroup's registers) * b (16 x kColumns, a column to a row of the tile).
/// Neither `sums` nor `b` may be touched until wgmma_wait has covered it. QJ_DEFINE_WGMMA supplies each width.
template <int kColumns>
QJ_DEVICE void wgmma(float (&sums)[kColumns / 2], const Fragment& a, u64 b);

/// `type` is f16 or bf16, and `registers` the operand text. The arguments after it are QJ_SUMS(0), QJ_SUMS(4), ..., one
/// per 8 columns.
#define QJ_DEFINE_WGMMA(columns, type, registers, ...)                                                                 \
  template <>                                                                                                          \
  QJ_DEVICE void wgmma<columns>(float(&sums)[columns / 2], const Fragment& a, u64 b) {                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." #type "." #type " " registers ", 1, 1, 1, 0;" \
                 : __VA_ARGS__                                                                                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                                \
  }
#define QJ_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])

/// Orders this warp's register writes before the wgmma calls that follow.
QJ_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QJ_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Waits until at most `kPending` of the committed groups are still running. A warpgroup calls these three as one.
template <int kPending>
QJ_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving this value's definition or uses across the wgmma calls around it.
QJ_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
QJ_DEVICE void pin(u64& value) { asm volatile("" : "+l"(value)::"memory"); }
QJ_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

}  // namespace qj::gpu
