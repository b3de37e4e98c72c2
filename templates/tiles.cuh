// The two layouts in which a tile of weights reaches shared memory, and how a thread sees its part of one there. Each
// has `fetch`, which copies asynchronously, and `Held`, which goes through registers. A whole warp calls them.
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
  i64 offset = 0;  // from the first matrix's bytes to those of the tile's own
  // Which matrix that is, for scales that are kept apart.
  int expert = 0;
  bool up = false;

  [[nodiscard]] QJ_DEVICE TileIndex with_k(int other) const { return {row_tile, other, offset, expert, up}; }
  [[nodiscard]] QJ_DEVICE const u8* bytes_in(const WeightMatrix& matrix) const {
    return reinterpret_cast<const u8*>(reinterpret_cast<u64>(matrix.bytes) + offset);
  }
};

/// A run of kBytes that kThreads threads copy to shared memory, 16 at a time. Each passes its own first piece's place.
template <int kBytes, int kThreads>
class RunCopy {
 public:
  QJ_DEVICE static void start(u8* to, const u8* from, int thread) {
    QJ_UNROLL
    for (int at = 0; at < kBytes; at += kStride)
      if (within(at, thread)) copy_16(to + at, from + at, 16);
  }

  QJ_DEVICE void load(const u8* from, int thread) {
    QJ_UNROLL
    for (int at = 0; at < kBytes; at += kStride) pieces_[at / kStride] = load_16_if(within(at, thread), from + at);
  }
  QJ_DEVICE void store(u8* to, int thread) const {
    QJ_UNROLL
    for (int at = 0; at < kBytes; at += kStride)
      if (within(at, thread)) *reinterpret_cast<Vector<u32, 4>*>(to + at) = pieces_[at / kStride];
  }

 private:
  static constexpr int kStride = 16 * kThreads;

  QJ_DEVICE static bool within(int at, int thread) { return at + kStride <= kBytes || thread < (kBytes - at) / 16; }

  Vector<u32, 4> pieces_[divide_up(kBytes, kStride)];
};

/// Tiles in fragment order, one after another along k. Each is one run of bytes.
template <int kTileBytes>
class PackedTile {
 public:
  static constexpr int kBytes = kTileBytes;
  static constexpr int kArrivals = kGpu.bulk_copies ? 1 : kWarpSize;

  QJ_DEVICE static i64 row_tile_bytes(const WeightMatrix& matrix) { return i64{matrix.k_tiles} * kBytes; }
  QJ_DEVICE static i64 matrix_bytes(const WeightMatrix& matrix) { return matrix.row_tiles * row_tile_bytes(matrix); }

  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex index, int lane, Barrier& full) {
    if constexpr (!kGpu.bulk_copies) {
      RunCopy<kBytes, kWarpSize>::start(to + 16 * lane, source(matrix, index) + 16 * lane, lane);
      barrier_arrive_after_copies(full);
    } else if (elect_one()) {
      barrier_arrive_expecting(full, kBytes);
      copy_bulk(to, source(matrix, index), kBytes, full, matrix.read_once);
    }
  }

  class Held {
   public:
    QJ_DEVICE void load(const WeightMatrix& matrix, TileIndex index, int lane) {
      copy_.load(source(matrix, index) + 16 * lane, lane);
    }
    QJ_DEVICE void store(u8* to, const WeightMatrix& /*matrix*/, int lane) const { copy_.store(to + 16 * lane, lane); }

   private:
    RunCopy<kBytes, kWarpSize> copy_;
  };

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
  [[nodiscard]] QJ_DEVICE u32 own_half(int offset) const {
    return reinterpret_cast<const u16*>(bytes_ + offset)[lane_];
  }
  [[nodiscard]] QJ_DEVICE int thread_in_quad() const { return lane_ & 3; }

 private:
  QJ_DEVICE static const u8* source(const WeightMatrix& matrix, TileIndex index) {
    return index.bytes_in(matrix) + u64{static_cast<u32>(index.row_tile) * matrix.k_tiles + index.k_tile} * kBytes;
  }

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
  QJ_DEVICE static i64 matrix_bytes(const WeightMatrix& matrix) { return i64{matrix.row_bytes} * matrix.rows; }

  /// Whatever lies past the end of a row or of the matrix arrives as zeros, and is not read.
  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex index, int lane, Barrier& full) {
    const u8* const rows = index.bytes_in(matrix) + index.row_tile * row_tile_bytes(matrix);
    const int height = lesser(matrix.rows - index.row_tile * kTileRows, int{kTileRows});
    if (kAlignment < 16 && height * matrix.row_bytes % 16 != 0)
      fetch_ragged_end(to, matrix, rows, height, index.k_tile, lane);
    else
      fetch_pieces(to, matrix, rows, height, index.k_tile, lane);
    barrier_arrive_after_copies(full);
  }

  class Held {
   public:
    QJ_DEVICE void load(const WeightMatrix& matrix, TileIndex index, int lane) {
      index_ = index;
      const u8* const rows = index.bytes_in(matrix) + index.row_tile * row_tile_bytes(matrix);
      QJ_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        const auto [row, piece] = place(i, lane);
        const int from = (start(matrix, row, index.k_tile) & ~15) + piece * 16;
        pieces_[i] = load_16_if(from + 16 <= row_end(matrix, index, row), rows + from);
      }
    }

    QJ_DEVICE void store(u8* to, const WeightMatrix& matrix, int lane) const {
      QJ_UNROLL
      for (int i = 0; i < kHeld; ++i)
        if (const auto [row, piece] = place(i, lane); row < kTileRows)
          *reinterpret_cast<Vector<u32, 4>*>(to + line(row) + piece * 16) = pieces_[i];
      if constexpr (kAlignment < 16) {
        // The piece in which a row ends was left as zeros.
        sync_warp();
        const u8* const rows = index_.bytes_in(matrix) + index_.row_tile * row_tile_bytes(matrix);
        const int first = start(matrix, lane, index_.k_tile) & ~15;
        const int end = lane < kTileRows ? row_end(matrix, index_, lane) : 0;
        QJ_NO_UNROLL
        for (int at = greater(end & ~15, first); at < lesser(end, first + kPieces * 16); ++at)
          to[line(lane) + at - first] = rows[at];
      }
    }

   private:
    static constexpr int kHeld = divide_up(kTileRows * kPieces, kWarpSize);
    struct Place {
      int row;
      int piece;
    };

    QJ_DEVICE static Place place(int i, u32 lane) {
      const u32 n = i * kWarpSize + lane;
      return {static_cast<int>(n / kPieces), static_cast<int>(n % kPieces)};
    }
    QJ_DEVICE static int row_end(const WeightMatrix& matrix, TileIndex index, int row) {
      return lesser(row + 1, lesser(matrix.rows - index.row_tile * kTileRows, int{kTileRows})) * matrix.row_bytes;
    }

    Vector<u32, 4> pieces_[kHeld];
    TileIndex index_;
  };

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
  [[nodiscard]] QJ_DEVICE int thread_in_quad() const { return t_; }

 protected:
  QJ_DEVICE static int line(int row) { return (row % 2 * 8 + row / 2) * kPitch; }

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

  const u8* rows_[2];
  int t_;
};

}  // namespace qj::gpu
