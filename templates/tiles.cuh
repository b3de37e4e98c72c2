// The two ways in which a tile of weights reaches shared memory, and how a thread sees its part of one there.
//
// Thread (g, t) of a warp, with g = lane / 4 and t = lane % 4, holds the tile's rows 2g and 2g + 1. The MMA calls them
// rows g and g + 8; taking neighbours instead gives each thread two adjacent outputs.
#pragma once

#include "arguments.cuh"
#include "primitives.cuh"

namespace qj::gpu {

struct TileIndex {
  int row_tile;
  int k_tile;
};

/// Tiles in fragment order, one after another along k. Each is one bulk copy.
template <int kTileBytes>
class PackedTile {
 public:
  static constexpr int kBytes = kTileBytes;
  static constexpr int kArrivals = 1;

  /// A whole warp calls this, for kCount tiles that are neighbours in their rows.
  template <int kCount, bool kStreaming>
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex first, int /*lane*/, Barrier& full) {
    if (!elect_one()) return;
    barrier_arrive_expecting(full, kCount * kBytes);
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const i64 row_tile = lesser(first.row_tile + i, matrix.row_tiles() - 1);
      copy_bulk<kStreaming>(to + i * kBytes, matrix.bytes + (row_tile * matrix.k_tiles + first.k_tile) * kBytes, kBytes,
                            full);
    }
  }

  QJ_DEVICE PackedTile(const u8* bytes, const WeightMatrix& /*matrix*/, int /*k_tile*/, int lane)
      : bytes_(bytes), lane_(lane) {}

  /// This thread's words, and those that its quad shares, from the groups of them that start at `offset`.
  template <int kWords>
  [[nodiscard]] QJ_DEVICE Vector<u32, kWords> own(int offset) const {
    return reinterpret_cast<const Vector<u32, kWords>*>(bytes_ + offset)[lane_];
  }
  template <int kWords>
  [[nodiscard]] QJ_DEVICE Vector<u32, kWords> shared(int offset) const {
    return reinterpret_cast<const Vector<u32, kWords>*>(bytes_ + offset)[lane_ / 4];
  }

 private:
  const u8* bytes_;
  int lane_;
};

/// kSpan bytes of each of 16 rows of GGUF blocks. A span starts on a multiple of kAlignment, but copies start on a
/// multiple of 16, so each row lands a little way into its line of shared memory.
template <int kSpan, int kAlignment>
class UnpackedTile {
  static constexpr int kPieces = divide_up(kSpan + 16 - kAlignment, 16);
  static constexpr int kPitch = (kPieces | 1) * 16;  // odd, so that the 8 rows read at once are in different banks

 public:
  static constexpr int kBytes = kTileRows * kPitch;
  static constexpr int kArrivals = kWarpSize;

  /// Whatever lies past the end of a row or of the matrix arrives as zeros, and is not read.
  template <int kCount, bool /*kStreaming*/>
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex first, int lane, Barrier& full) {
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int first_row = lesser(first.row_tile + i, matrix.row_tiles() - 1) * kTileRows;
      const u8* const rows = matrix.bytes + i64{first_row} * matrix.row_bytes;
      QJ_UNROLL
      for (int round = 0; round < divide_up(kTileRows * kPieces, kWarpSize); ++round) {
        const int row = (round * kWarpSize + lane) / kPieces;
        const int piece = (round * kWarpSize + lane) % kPieces;
        const int from = (start(matrix, row, first.k_tile) & ~15) + piece * 16;
        const int end = lesser(row + 1, matrix.rows - first_row) * matrix.row_bytes;
        if (row < kTileRows)
          copy_16(to + i * kBytes + line(row) + piece * 16, rows + from, lesser(greater(end - from, 0), 16));
      }
    }
    barrier_arrive_after_copies(full);
  }

  QJ_DEVICE UnpackedTile(const u8* bytes, const WeightMatrix& matrix, int k_tile, int lane) : t_(lane % 4) {
    QJ_UNROLL
    for (int parity = 0; parity < 2; ++parity) {
      const int row = lane / 4 * 2 + parity;
      rows_[parity] = bytes + line(row) + (start(matrix, row, k_tile) & 15 & -kAlignment);
    }
  }

  /// The T at `offset` of the even or odd row. Each further thread of the quad reads kStrideBits further on.
  template <class T, int kStrideBits>
  [[nodiscard]] QJ_DEVICE u32 load(int parity, int offset) const {
    if constexpr (kStrideBits % 8 == 0)
      return *reinterpret_cast<const T*>(rows_[parity] + offset + t_ * (kStrideBits / 8));
    else
      return load<T, 0>(parity, offset) >> (t_ * kStrideBits);
  }

 private:
  QJ_DEVICE static int start(const WeightMatrix& matrix, int row, int k_tile) {
    return row * matrix.row_bytes + k_tile * kSpan;
  }
  QJ_DEVICE static int line(int row) { return (row % 2 * 8 + row / 2) * kPitch; }

  const u8* rows_[2];
  int t_;
};

}  // namespace qj::gpu
