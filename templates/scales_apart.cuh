// The unpacked tile of a format whose codes are plain rows of bytes, and whose scales are in an array of their own.
#pragma once

#include "tiles.cuh"

namespace qj::gpu {

QJ_DEVICE i64 place_of_scale(const WeightScales& scales, int matrix, int row, int column) {
  return matrix * scales.expert_bytes + scales.order.of_row(row) + scales.order.of_column(column);
}

/// Each row's scales land in the spare piece that ends its line of codes. With kWords, a row has whole words of four
/// scales, which are aligned in either order. Otherwise they are read by the byte, and the warp waits for them.
template <int kTileK, bool kWords>
class ScalesApartTile : public UnpackedTile<kTileK, 16> {
  using Codes = UnpackedTile<kTileK, 16>;
  static constexpr int kScales = kTileK / kScaledCodes;
  static_assert(unpacked_pitch(kTileK, 16) >= kTileK + 8 && kScales <= 8 && (!kWords || kScales % 4 == 0));

  /// A lane's share: up to four scales of one row.
  struct Share {
    const u8* first;
    int count;

    QJ_DEVICE Share(const WeightMatrix& matrix, TileIndex index, int lane) {
      const WeightScales& scales = matrix.scales;
      const int row = index.row_tile * kTileRows + lane % kTileRows;
      const int column = index.k_tile * kScales + lane / kTileRows * 4;
      const i64 place = place_of_scale(scales, index.expert, index.up ? row + scales.up_row : row, column);
      first =
          reinterpret_cast<const u8*>(reinterpret_cast<u64>(scales.bytes) + place + (index.up ? scales.up_offset : 0));
      count = row < matrix.rows ? lesser(scales.order.columns, (index.k_tile + 1) * kScales) - column : 0;
    }

    /// With zeros for those that it lacks.
    [[nodiscard]] QJ_DEVICE u32 load() const {
      if constexpr (kWords) return load_if(count > 0, reinterpret_cast<const u32*>(first));
      u32 word = 0;
      QJ_UNROLL
      for (int i = 0; i < lesser(kScales, 4); ++i)
        if (i < count) word |= u32{first[i]} << 8 * i;
      return word;
    }
  };

  QJ_DEVICE static u32& word_of(u8* tile, int lane) {
    return reinterpret_cast<u32*>(tile + Codes::line(lane % kTileRows) + kTileK)[lane / kTileRows];
  }

 public:
  QJ_DEVICE ScalesApartTile(const u8* bytes, const WeightMatrix& matrix, int k_tile, int lane)
      : Codes(bytes, matrix, k_tile, lane) {}

  QJ_DEVICE static void fetch(u8* to, const WeightMatrix& matrix, TileIndex index, int lane, Barrier& full) {
    const Share share(matrix, index, lane);
    if constexpr (kWords) {
      copy_4(&word_of(to, lane), share.count > 0 ? share.first : matrix.bytes, share.count > 0);
      Codes::fetch(to, matrix, index, lane, full);
    } else {
      const u32 scales = share.load();
      Codes::fetch(to, matrix, index, lane, full);
      word_of(to, lane) = scales;
      sync_warp();
    }
  }

  class Held {
   public:
    QJ_DEVICE void load(const WeightMatrix& matrix, TileIndex index, int lane) {
      codes_.load(matrix, index, lane);
      scales_ = Share(matrix, index, lane).load();
    }
    QJ_DEVICE void store(u8* to, const WeightMatrix& matrix, int lane) const {
      codes_.store(to, matrix, lane);
      word_of(to, lane) = scales_;
    }

   private:
    typename Codes::Held codes_;
    u32 scales_;
  };
};

}  // namespace qj::gpu
