// MXFP8, for GPUs and the host alike: E4M3 codes, and an array of E8M0 scales that each serve 32 codes of a row.
// The tiled order of scales is vLLM's F8_128x4.
#pragma once

#include "types.cuh"

namespace qj::gpu {

inline constexpr int kScaledCodes = 32;

/// A sign, four bits of exponent and three of fraction. It has no infinity; the largest is 448, and 0x7f is NaN.
struct Fp8 {
  u8 bits;
};

/// clamp(ceil(log2(peak / 448)) + 127, 0, 254), from the f32 bits of a block's largest magnitude, which is not NaN.
QJ_EVERYWHERE u32 block_scale_for(u32 peak) {
  constexpr u32 kPast448 = 0x1fffff;  // carries into the exponent of a fraction above 1.75
  return peak == 0x7f800000 ? 254 : greater((peak + kPast448) >> 23, 8U) - 8;
}

/// The f32 bits of 2^(scale - 127). 255 is not finite. A block is quantized with the factor of 254 - scale.
QJ_EVERYWHERE u32 block_factor_bits(u32 scale) { return greater(scale << 23, 0x400000U); }

/// Of the bits of an f32, to nearest even. It saturates, and a NaN stays one.
QJ_EVERYWHERE u32 round_to_fp8(u32 bits) {
  constexpr u32 kLargest = 0x43e00000;
  constexpr u32 kLeastNormalExponent = 127 - 6;
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7f;
  const u32 size = lesser(bits & 0x7fffffff, kLargest);
  const u32 exponent = greater(size >> 23, kLeastNormalExponent);
  const u32 shift = lesser(20 + exponent - (size >> 23), 25U);
  const u32 significand = (size & 0x7fffff) | 0x800000;
  const u32 rounded = (significand + (1U << (shift - 1)) - 1 + (significand >> shift & 1)) >> shift;
  return (bits >> 24 & 0x80) | (((exponent - kLeastNormalExponent) << 3) + rounded);
}

/// The low byte's code has the value of the f32 with these bits, which may be subnormal, times kFp8Unit.
QJ_EVERYWHERE u32 fp8_in_float(u32 code) {
  return (code & 0x7f) == 0x7f ? 0x7fc00000 : (code & 0x80) << 24 | (code & 0x7f) << 20;
}
inline constexpr float kFp8Unit = 0x1p120F;

/// Where the scales of a matrix are: in rows, or in F8_128x4 tiles of 128 rows by 4 columns.
struct ScaleOrder {
  static constexpr int kRows = 128;
  static constexpr int kColumns = 4;
  static constexpr int kTileBytes = kRows * kColumns;

  int columns = 0;  // of scales
  bool tiled = false;

  /// A scale's place is the sum of these two.
  [[nodiscard]] QJ_EVERYWHERE i64 of_row(int row) const {
    if (!tiled) return i64{row} * columns;
    return i64{row >> 7} * divide_up(columns, kColumns) * kTileBytes + ((row & 31) << 4) + (row >> 3 & 12);
  }
  [[nodiscard]] QJ_EVERYWHERE int of_column(int column) const {
    return tiled ? (column >> 2) * kTileBytes + (column & 3) : column;
  }

  [[nodiscard]] QJ_EVERYWHERE i64 bytes(int rows) const {
    return of_row(tiled ? divide_up(rows, kRows) * kRows : rows);
  }
};

/// `Byte` is u8, or const u8.
template <class Byte>
struct BlockScales {
  Byte* bytes = nullptr;
  ScaleOrder order{};

  /// Of the codes from 32 * `column` on.
  [[nodiscard]] QJ_EVERYWHERE Byte& at(int row, int column) const {
    return bytes[order.of_row(row) + order.of_column(column)];
  }
};

}  // namespace qj::gpu
