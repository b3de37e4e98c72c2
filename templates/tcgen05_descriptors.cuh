// The descriptors that tell tcgen05 instructions where their operands are, and what they are. The fields are those of
// "Matrix Descriptors" in the PTX manual.
#pragma once

#include "primitives.cuh"

namespace qj::gpu {

/// Rows that run along k, in groups of 8 that are `group_bytes` apart. They have no leading offset: a swizzle takes
/// none, nor do rows of 16 bytes.
QJ_DEVICE u64 describe_rows(const void* first, u64 group_bytes, u64 swizzle) {
  constexpr u64 kFixedBits = u64{1} << 46;
  return (shared_address(first) & 0x3ffff) >> 4 | group_bytes >> 4 << 32 | swizzle << 61 | kFixedBits;
}

/// Rows of 128 bytes in their swizzle, which starts on a multiple of 1024. `first` may lie further along the first row.
QJ_DEVICE u64 describe_codes(const void* first) {
  constexpr u64 kSwizzle128 = 2;
  return describe_rows(first, 8 * 128, kSwizzle128);
}

/// An F8_128x4 tile is 32 rows of 16 bytes, which is just how the tensor cores want it in their lanes and columns.
QJ_DEVICE u64 describe_scales(const void* tile) { return describe_rows(tile, 8 * 16, 0); }

/// An MMA of dense E4M3 operands with k along their rows, all of which is zeros in the descriptor. It takes the
/// `scale`-th of the four bytes in each column of scales.
QJ_DEVICE u32 describe_scaled_mma(u32 a_rows, u32 b_rows, u32 scale) {
  constexpr u32 kE8M0 = 1U << 23;
  return scale << 4 | b_rows >> 3 << 17 | kE8M0 | a_rows >> 7 << 27 | scale << 29;
}

}  // namespace qj::gpu
