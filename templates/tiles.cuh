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

  QJ_DEVICE static i64 row_tile_bytes(const WeightMatrix& matrix) { return i64{matrix.k_tiles} * kBytes; }

  /// A whole warp calls this.
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex index, int /*lane*/, Barrier& full) {
    if (!elect_one()) return;
    const u32 tile = static_cast<u32>(index.row_tile) * matrix.k_tiles + index.k_tile;
    barrier_arrive_expecting(full, kBytes);
    copy_bulk(to, matrix.bytes + u64{tile} * kBytes, kBytes, full, matrix.read_once);
  }

  QJ_DEVICE PackedTile(const u8* bytes, const WeightMatrix& /*matrix*/, int /*k_tile*/, int lane)
      : bytes_(bytes), lane_(lane) {}

  /// This thread's words, and those that its quad shares, from the groups of them that start at `offset`.
  template <int kWords>
  [[nodiscard]] QJ_DEVICE Vector<u32, kWords> own(int offset) const {
    return reinterpret_cast<const Vector<u32, kWords>*>(bytes_ + offset)[lane_];
  }
  template <int kWords>
  [[nodiscard]] QJ_DEVICE Vector<u32, kWords> quad(int offset) const {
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
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex index, int lane, Barrier& full) {
    const u8* const rows = matrix.bytes + index.row_tile * row_tile_bytes(matrix);
    const int height = lesser(matrix.rows - index.row_tile * kTileRows, int{kTileRows});
    if (kAlignment < 16 && height * matrix.row_bytes % 16 != 0)
      fetch_ragged_end(to, matrix, rows, height, index.k_tile, lane);
    else
      fetch_pieces(to, matrix, rows, height, index.k_tile, lane);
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
  QJ_DEVICE static void fetch_pieces(u8* to, const WeightMatrix& matrix, const u8* rows, int height, int k_tile,
                                     int lane) {
    constexpr int kLanes = 8;  // to a row, which covers a cache line
    QJ_UNROLL
    for (int first_row = 0; first_row < kTileRows; first_row += kWarpSize / kLanes) {
      const int row = first_row + lane / kLanes;
      const int from = (start(matrix, row, k_tile) & ~15) + lane % kLanes * 16;
      const int bytes = lesser(row + 1, height) * matrix.row_bytes - from;
      QJ_UNROLL
      for (int piece = 0; piece < kPieces; piece += kLanes)
        if (piece + kLanes <= kPieces || piece + lane % kLanes < kPieces)
          copy_16(to + line(row) + (piece + lane % kLanes) * 16, rows + from + piece * 16,
                  lesser(greater(bytes - piece * 16, 0), 16));
    }
  }

  /// For a matrix that ends within a piece. A copy touches all 16 bytes, however few it takes, so that piece is read by
  /// the byte.
  QJ_DEVICE static void fetch_ragged_end(u8* to, const WeightMatrix& matrix, const u8* rows, int height, int k_tile,
                                         int lane) {
    QJ_NO_UNROLL
    for (int i = lane; i < kTileRows * kPieces; i += kWarpSize) {
      const int row = i / kPieces;
      const int from = (start(matrix, row, k_tile) & ~15) + i % kPieces * 16;
      const int bytes = lesser(greater(lesser(row + 1, height) * matrix.row_bytes - from, 0), 16);
      u8* const piece = to + line(row) + i % kPieces * 16;
      if (bytes == 0 || from + 16 <= height * matrix.row_bytes) {
        copy_16(piece, rows + from, bytes);
      } else {
        QJ_NO_UNROLL
        for (int byte = 0; byte < 16; ++byte) piece[byte] = byte < bytes ? rows[from + byte] : 0;
      }
    }
    sync_warp();
  }

  QJ_DEVICE static int start(const WeightMatrix& matrix, int row, int k_tile) {
    return row * matrix.row_bytes + k_tile * kSpan;
  }
  QJ_DEVICE static int line(int row) { return (row % 2 * 8 + row / 2) * kPitch; }

  const u8* rows_[2];
  int t_;
};

}  // namespace qj::gpu
