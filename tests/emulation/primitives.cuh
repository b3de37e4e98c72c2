// templates/primitives.cuh for the CPU. With this header in its place, the host compiler builds the same kernels.
// QJ_CAPABILITY is the target's, such as 90, and QJ_TARGET its name.
#pragma once

#include "capabilities.cuh"
#include "machine/instructions.hpp"
#include "mxfp8.cuh"
#include "types.cuh"

#define QJ_DEVICE inline
#define QJ_TABLE const
#define QJ_UNROLL
#define QJ_NO_UNROLL

#define QJ_KERNEL(name, registers, Arguments)                                                 \
  static void name##_body(const Arguments& arguments);                                        \
  extern "C" [[gnu::visibility("default")]] const qj::emulation::KernelImage name{            \
      #name, registers, sizeof(Arguments),                                                    \
      [](const void* arguments) { name##_body(*static_cast<const Arguments*>(arguments)); }}; \
  static void name##_body(const Arguments& arguments)

#define QJ_INLINE [[gnu::always_inline]] inline

/// The oldest architecture that has each instruction is from the PTX manual, and owes nothing to capabilities.cuh.
#define QJ_NEEDS(capability, instruction) \
  if constexpr (QJ_CAPABILITY < (capability)) emulation::lacks(instruction, QJ_TARGET)
#define QJ_NEEDS_SM_90A(instruction) \
  if constexpr (__builtin_strcmp(QJ_TARGET, "sm_90a") != 0) emulation::lacks(instruction, QJ_TARGET)

namespace qj::gpu {

// Primitives that are not here are in machine/instructions.hpp, under the same names.

inline constexpr Capabilities kGpu = capabilities_of(QJ_CAPABILITY);

// ---- Threads and launches

QJ_INLINE int thread_index() { return emulation::position.thread; }
QJ_INLINE int block_index() { return emulation::position.block; }
QJ_INLINE int block_count() { return emulation::position.blocks; }
QJ_INLINE u8* shared_memory() { return emulation::position.shared; }

template <int kWarps>
void sync_team(int team) {
  if constexpr (kWarps == 1)
    sync_warp();
  else
    emulation::sync_team(team, kWarps);
}

inline void sync_cluster() {
  QJ_NEEDS(90, "barrier.cluster");
  emulation::sync_cluster();
}

/// The hardware may elect any lane, so this is not the first.
QJ_INLINE bool elect_one() { return thread_index() % kWarpSize == 5; }

template <int kRegisters>
void shrink_registers() {
  QJ_NEEDS_SM_90A("setmaxnreg");
  emulation::set_registers(kRegisters, false);
}
template <int kRegisters>
void grow_registers() {
  QJ_NEEDS_SM_90A("setmaxnreg");
  emulation::set_registers(kRegisters, true);
}

/// The machine assumes the worst: that every kernel allowed the next as soon as it started.
QJ_INLINE void allow_next_kernel() {}
QJ_INLINE void await_previous_kernel() {
  if constexpr (kGpu.overlapped_launches) emulation::await_previous_kernel();
}

// ---- Arithmetic

QJ_INLINE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
QJ_INLINE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
QJ_INLINE int count_bits(u32 bits) { return __builtin_popcount(bits); }
QJ_INLINE float magnitude(float value) { return __builtin_fabsf(value); }
QJ_INLINE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

/// Flushes subnormals, going in and coming out.
inline float reciprocal(float value) {
  const auto flush = [](float x) { return magnitude(x) < 0x1p-126F ? x * 0 : x; };
  return flush(1 / flush(value));
}

inline float exponential_2(float value) { return value < -126 ? 0 : __builtin_exp2f(value); }

/// Threads take turns, so any addition is atomic.
QJ_INLINE int atomic_add(int& counter, int value) { return (counter += value) - value; }

QJ_INLINE int dp4a(u32 a, u32 b, int sum) {
  QJ_NEEDS(61, "dp4a");
  return emulation::dp4a(a, b, sum);
}

QJ_INLINE u32 select_bits(u32 mask, u32 chosen, u32 others) { return (chosen & mask) | (others & ~mask); }
QJ_INLINE u32 mask_and_flip(u32 value, u32 mask, u32 flip) { return (value & mask) ^ flip; }

QJ_INLINE Half2 negate(Half2 pair) { return pair ^ 0x80008000; }
QJ_INLINE Half2 subtract(Half2 a, Half2 b) { return multiply_add(negate(b), 0x3c003c00, a); }

inline u32 max_magnitudes(u32 a, u32 b) {
  return greater(a & 0x7fff0000, b & 0x7fff0000) | greater(a & 0x7fff, b & 0x7fff) | ((a ^ b) & 0x80008000);
}

template <int kHalf>
QJ_INLINE Half2 broadcast(Half2 pair) {
  return (pair >> 16 * kHalf & 0xffff) * 0x10001;
}

inline u32 to_fp8_pair(Float2 pair) { return round_to_fp8(bits_of(pair.x)) | round_to_fp8(bits_of(pair.y)) << 8; }
inline Float2 from_fp8_pair(u32 pair) {
  return {float_of(fp8_in_float(pair)) * kFp8Unit, float_of(fp8_in_float(pair >> 8)) * kFp8Unit};
}
template <int kPair>
Half2 fp8_to_half2(u32 codes) {
  QJ_NEEDS(89, "cvt.f16x2.e4m3x2");
  return to_half2(from_fp8_pair(codes >> 16 * kPair));
}

// ---- Global memory

template <class T>
void store_if(bool wanted, void* to, T value) {
  if (wanted) *static_cast<T*>(to) = value;
}
template <class T>
u32 load_if(bool wanted, const T* from) {
  if (!wanted) return 0;
  return sizeof(T) == 2 ? *reinterpret_cast<const u16*>(from) : *reinterpret_cast<const u32*>(from);
}

inline Vector<float, 4> load_once(const Vector<float, 4>* from) { return *from; }
inline Vector<u32, 4> load_16_if(bool wanted, const void* from) {
  return wanted ? *static_cast<const Vector<u32, 4>*>(from) : Vector<u32, 4>{};
}

// ---- Barriers and copies

inline void barrier_init(Barrier& barrier, int arrivals) {
  QJ_NEEDS(80, "mbarrier.init");
  emulation::barrier_init(barrier, arrivals);
}
inline void publish_barriers() { emulation::publish_barriers(); }
inline void barrier_arrive(Barrier& barrier) {
  QJ_NEEDS(80, "mbarrier.arrive");
  emulation::barrier_arrive(barrier, 0);
}
inline void barrier_arrive_in(Barrier& barrier, int rank) {
  QJ_NEEDS(90, "mapa");
  emulation::barrier_arrive_in(barrier, rank);
}
inline void barrier_arrive_expecting(Barrier& barrier, int bytes) {
  QJ_NEEDS(90, "mbarrier.arrive.expect_tx");
  emulation::barrier_arrive(barrier, bytes);
}
inline void barrier_wait(Barrier& barrier, u32 parity) {
  QJ_NEEDS(80, "mbarrier.test_wait");
  emulation::barrier_wait(barrier, parity);
}

/// Every deadline has already passed.
inline u32 clock_now() { return 0; }
inline void barrier_wait_until(Barrier&, u32) { QJ_NEEDS(80, "mbarrier.test_wait"); }

inline void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier, bool /*read_once*/) {
  QJ_NEEDS(90, "cp.async.bulk");
  emulation::copy_bulk(to, from, bytes, barrier);
}
/// Touches both ends, so that a prefetch past a buffer faults.
inline void prefetch_bulk(const void* from, int bytes) {
  QJ_NEEDS(90, "cp.async.bulk.prefetch");
  const auto* const words = static_cast<const volatile u32*>(from);
  static_cast<void>(words[0] + words[bytes / 4 - 1]);
}
inline void copy_box(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  QJ_NEEDS(90, "cp.async.bulk.tensor");
  emulation::copy_box(to, map, column, row, barrier);
}
inline void copy_box_to_pair(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  QJ_NEEDS(90, "cp.async.bulk.tensor");
  emulation::copy_box_to_pair(to, map, column, row, barrier);
}
inline void prefetch_map(const TensorMap&) { QJ_NEEDS(90, "prefetch.tensormap"); }

inline void copy_16(void* to, const void* from, int bytes) {
  QJ_NEEDS(80, "cp.async");
  emulation::copy_16(to, from, bytes);
}
inline void copy_4(void* to, const void* from, bool wanted) {
  QJ_NEEDS(80, "cp.async");
  emulation::copy_4(to, from, wanted);
}
inline void barrier_arrive_after_copies(Barrier& barrier) {
  QJ_NEEDS(80, "cp.async.mbarrier.arrive");
  emulation::barrier_arrive_after_copies(barrier);
}
inline void commit_copies() {
  QJ_NEEDS(80, "cp.async.commit_group");
  emulation::commit_copies();
}
template <int kPending>
void await_copies() {
  QJ_NEEDS(80, "cp.async.wait_group");
  emulation::await_copies(kPending);
}

// ---- Tensor cores. Each primitive is made of the same instructions as on its architecture.

QJ_INLINE void mma(float (&sums)[4], const Fragment& a, const Half2 (&b)[2]) {
  if constexpr (kGpu.wide_mma) {
    QJ_NEEDS(80, "mma.m16n8k16");
    emulation::mma_m16n8k16_f32_f16(sums, a, b);
  } else {
    QJ_NEEDS(75, "mma.m16n8k8");
    emulation::mma_m16n8k8_f32_f16(sums, a, b);
    emulation::mma_m16n8k8_f32_f16(sums, a + 2, b + 1);
  }
}

QJ_INLINE void mma(Half2 (&sums)[2], const Fragment& a, const Half2 (&b)[2]) {
  if constexpr (kGpu.wide_mma) {
    QJ_NEEDS(80, "mma.m16n8k16");
    emulation::mma_m16n8k16_f16_f16(sums, a, b);
  } else {
    QJ_NEEDS(75, "mma.m16n8k8");
    emulation::mma_m16n8k8_f16_f16(sums, a, b);
    emulation::mma_m16n8k8_f16_f16(sums, a + 2, b + 1);
  }
}

QJ_INLINE void mma_bfloat(float (&sums)[4], const Fragment& a, const u32 (&b)[2]) {
  QJ_NEEDS(80, "mma.bf16");
  emulation::mma_m16n8k16_f32_bf16(sums, a, b);
}

inline void mma_bytes(int (&sums)[4], const u32 (&a)[2], u32 b) {
  if constexpr (kGpu.wide_mma) {
    QJ_NEEDS(80, "mma.m16n8k16");
    emulation::mma_m16n8k16_s32_s8(sums, a, &b);
  } else {
    QJ_NEEDS(75, "mma.m8n8k16");
    emulation::mma_m8n8k16_s32_s8(sums, a, &b);
    emulation::mma_m8n8k16_s32_s8(sums + 2, a + 1, &b);
  }
}

inline void mma_bytes(int (&sums)[4], const u32 (&a)[2], u32 b, const u32 (&next_a)[2], u32 next_b) {
  if constexpr (kGpu.wide_mma) {
    QJ_NEEDS(80, "mma.m16n8k32");
    const u32 rows[] = {a[0], a[1], next_a[0], next_a[1]};
    const u32 columns[] = {b, next_b};
    emulation::mma_m16n8k32_s32_s8(sums, rows, columns);
  } else {
    mma_bytes(sums, a, b);
    mma_bytes(sums, next_a, next_b);
  }
}

using emulation::describe_tile;
using emulation::wgmma_commit;

template <int kColumns>
void wgmma(float (&sums)[kColumns / 2], const Fragment& a, u64 b);

#define QJ_DEFINE_WGMMA(columns, type, ...)                                           \
  template <>                                                                         \
  inline void wgmma<columns>(float(&sums)[(columns) / 2], const Fragment& a, u64 b) { \
    QJ_NEEDS_SM_90A("wgmma");                                                         \
    emulation::start_wgmma_##type(sums, columns, a, b);                               \
  }

inline void wgmma_fence() { QJ_NEEDS_SM_90A("wgmma.fence"); }
template <int kPending>
void wgmma_wait() {
  emulation::wait_for_wgmma(kPending);
}

QJ_INLINE void pin(u32&) {}
QJ_INLINE void pin(u64&) {}
QJ_INLINE void pin(float&) {}

}  // namespace qj::gpu
