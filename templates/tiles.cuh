// The two ways in which a tile of weights reaches shared memory, and how a thread sees its part of one there.
//
// Thread (g, t) of a warp, with g = lane / 4 and t = lane % 4, holds the tile's rows 2g and 2g + 1. The MMA calls them
// rows g and g + 8; taking neighbours instead gives each thread two adjacent outputs.
#pragma once

#include "arguments.cuh"
#include "primitives.cuh"

namespace qj::gpu {

/// It lies within the matrix. Of the tiles below it that are fetched with it, any past the end repeat the last.
struct TileIndex {
  int row_tile;
  int k_tile;

  [[nodiscard]] QJ_DEVICE u32 below(int steps, const WeightMatrix& matrix) const {
    return steps == 0 ? row_tile : lesser(row_tile + steps, matrix.row_tiles - 1);
  }
};

/// Tiles in fragment order, one after another along k. Each is one bulk copy.
template <int kTileBytes>
class PackedTile {
 public:
  static constexpr int kBytes = kTileBytes;
  static constexpr int kArrivals = 1;

  QJ_DEVICE static i64 row_tile_bytes(const WeightMatrix& matrix) { return i64{matrix.k_tiles} * kBytes; }

  /// A whole warp calls this, for kCount tiles that are neighbours in their rows.
  template <int kCount, bool kStreaming>
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex first, int /*lane*/, Barrier& full) {
    if (!elect_one()) return;
    barrier_arrive_expecting(full, kCount * kBytes);
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const u32 tile = first.below(i, matrix) * matrix.k_tiles + first.k_tile;
      copy_bulk<kStreaming>(to + i * kBytes, matrix.bytes + u64{tile} * kBytes, kBytes, full);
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
  static constexpr int kPieces = unpacked_pieces(kSpan, kAlignment);
  static constexpr int kPitch = unpacked_pitch(kSpan, kAlignment);

 public:
  static constexpr int kBytes = kTileRows * kPitch;
  static constexpr int kArrivals = kWarpSize;

  QJ_DEVICE static i64 row_tile_bytes(const WeightMatrix& matrix) { return i64{matrix.row_bytes} * kTileRows; }

  /// Whatever lies past the end of a row or of the matrix arrives as zeros, and is not read.
  template <int kCount, bool /*kStreaming*/>
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex first, int lane, Barrier& full) {
    constexpr int kLanes = 8;  // to a row, which covers a cache line
    constexpr int kRows = kWarpSize / kLanes;
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int first_row = static_cast<int>(first.below(i, matrix)) * kTileRows;
      const u8* const rows = matrix.bytes + i64{first_row} * matrix.row_bytes;
      QJ_UNROLL
      for (int row = lane / kLanes, left = kTileRows; left > 0; row += kRows, left -= kRows) {
        const int from = (start(matrix, row, first.k_tile) & ~15) + lane % kLanes * 16;
        const int bytes = lesser(row + 1, matrix.rows - first_row) * matrix.row_bytes - from;
        QJ_UNROLL
        for (int piece = 0; piece < kPieces; piece += kLanes)
          if (piece + kLanes <= kPieces || piece + lane % kLanes < kPieces)
            copy_16(to + i * kBytes + line(row) + (piece + lane % kLanes) * 16, rows + from + piece * 16,
                    lesser(greater(bytes - piece * 16, 0), 16));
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
