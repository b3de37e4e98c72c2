// Packs and unpacks. Both are permutations of the bits that a pair of rows has in one tile, given as a table.
#pragma once

#include "block.cuh"
#include "scales_apart.cuh"

namespace qj::gpu {

struct Permutation {
  const u16* offsets;  // in a packed tile, of each word of the first pair of rows
  const u16* strides;  // from there to the next pair's
  const u16* sources;  // for each bit of the result, the bit that it comes from
};

/// Plan: kPack, kSpan (the bytes of one row of a tile), kScales (how many of those, the last, are kept apart),
/// kSharedBytes and permutation(). Each thread makes one word, of every pair of rows in turn.
template <class Plan>
QJ_DEVICE void convert(const ConvertArguments& arguments) {
  constexpr int kPairs = kTileRows / 2;
  constexpr int kWords = 2 * Plan::kSpan / 4;
  constexpr int kInLine = Plan::kSpan - Plan::kScales;
  auto& words = shared_as<u32[kPairs][kWords], Plan::kSharedBytes>();
  const WeightMatrix& matrix = arguments.from;
  const bool active = thread_index() < kWords;
  const int word = lesser(thread_index(), kWords - 1);
  const Permutation permutation = Plan::permutation();
  const int first_offset = permutation.offsets[word];
  const int pair_stride = permutation.strides[word];
  u32 sources[32];
  QJ_UNROLL
  for (int bit = 0; bit < 32; ++bit) sources[bit] = permutation.sources[word * 32 + bit];

  const i64 matrix_tiles = i64{matrix.row_tiles} * matrix.k_tiles;
  for (i64 tile = block_index(); tile < arguments.matrices * matrix_tiles; tile += block_count()) {
    const int matrices_before = static_cast<int>(tile / matrix_tiles);
    const i64 rows_before = i64{matrices_before} * matrix.rows;
    const int first_row = static_cast<int>(tile % matrix_tiles / matrix.k_tiles) * kTileRows;
    const int k_tile = static_cast<int>(tile % matrix.k_tiles);
    const auto packed = [&](int pair) { return tile * kTileRows * Plan::kSpan + first_offset + pair * pair_stride; };
    // Calls visit(the unpacked byte, shift in the word) for each of the word's bytes that is not padding.
    const auto for_each_unpacked = [&](auto* blocks, auto* scales, int pair, auto visit) {
      QJ_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = first_row + 2 * pair + (4 * word + i) / Plan::kSpan;
        const int at = (4 * word + i) % Plan::kSpan;
        if (Plan::kScales == 0 || at < kInLine) {
          const int byte = k_tile * kInLine + at;
          if (row < matrix.rows && byte < matrix.row_bytes)
            visit(blocks[(rows_before + row) * matrix.row_bytes + byte], 8 * i);
        } else if (const int column = k_tile * Plan::kScales + at - kInLine;
                   row < matrix.rows && column < matrix.scales.order.columns) {
          visit(scales[place_of_scale(matrix.scales, matrices_before, row, column)], 8 * i);
        }
      }
    };

    QJ_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      u32 value = 0;
      if constexpr (Plan::kPack)
        for_each_unpacked(matrix.bytes, matrix.scales.bytes, pair,
                          [&](u8 byte, int shift) { value |= u32{byte} << shift; });
      else
        value = *reinterpret_cast<const u32*>(matrix.bytes + packed(pair));
      if (active) words[pair][word] = value;
    }
    sync_block();

    QJ_NO_UNROLL
    for (int pair = 0; active && pair < kPairs; ++pair) {
      u32 value = 0;
      QJ_UNROLL
      for (int bit = 0; bit < 32; ++bit) value |= (words[pair][sources[bit] / 32] >> sources[bit] % 32 & 1) << bit;
      if constexpr (Plan::kPack)
        *reinterpret_cast<u32*>(arguments.to + packed(pair)) = value;
      else
        for_each_unpacked(arguments.to, arguments.to_scales, pair,
                          [&](u8& byte, int shift) { byte = static_cast<u8>(value >> shift); });
    }
    sync_block();
  }
}

}  // namespace qj::gpu
