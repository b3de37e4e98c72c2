// The plain types that kernels, their launcher and the host emulation all agree on.
#pragma once

namespace qj::gpu {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

/// Two f16 numbers in one register, the first in the low half.
using Half2 = u32;

struct Half {
  u16 bits;
};

struct BFloat {
  u16 bits;
};

/// Moves between memory and registers in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T at[kCount];
};

struct alignas(8) Float2 {
  float x, y;
};

/// One thread's share of 16 rows x 16 k of an MMA's A operand: {row g, row g + 8} at k = 2t and 2t + 1, then the same
/// rows at k = 2t + 8 and 2t + 9, where g = lane / 4 and t = lane % 4.
using Fragment = Half2[4];

/// An mbarrier, in shared memory.
struct alignas(8) Barrier {
  u64 state;
};

/// A CUtensorMap.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

inline constexpr int kWarpSize = 32;

}  // namespace qj::gpu
