// The steps that generated decoders are made of, beyond shifts and masks.
#pragma once

#include "block.cuh"
#include "elements.cuh"

namespace qj::gpu {

/// Names one of a tile's chunks at compile time. A decoder's chunks are taken in order, each once.
template <int kIndex>
struct Chunk {
  static constexpr int kValue = kIndex;
};

template <int kCount, int kFirst = 0, class Visit>
QJ_DEVICE void for_each_chunk(Visit&& visit) {
  visit(Chunk<kFirst>{});
  if constexpr (kFirst + 1 < kCount) for_each_chunk<kCount, kFirst + 1>(visit);
}

/// Looks up four nibbles at once in a table of 8 values of one sign and then 8 of the other, given as 7-bit magnitudes.
/// A nibble's top bit makes the byte permute give zero, so each half answers only for its own nibbles. `flipped` is
/// `nibbles` with those bits inverted. Returns the bytes value + 128.
template <bool kNegativesFirst>
QJ_DEVICE u32 look_up(const Vector<u32, 4>& table, u32 nibbles, u32 flipped) {
  const u32 first = permute_bytes(table.at[0], table.at[1], nibbles);
  const u32 second = permute_bytes(table.at[2], table.at[3], flipped);
  return 0x80808080 + (kNegativesFirst ? second - first : first - second);
}

/// Negates the halves of `pair` by bits kBit and kBit + 1 of the byte `signs`. One multiply moves both into place.
template <int kBit>
QJ_DEVICE Half2 apply_signs(Half2 pair, u32 signs) {
  return mask_and_flip(signs * (0x40008000U >> kBit), 0x80008000, pair);
}

template <class T>
QJ_DEVICE const T& entry_at(const u32* codebook, u32 byte_offset) {
  return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(codebook) + byte_offset);
}

/// One of a codebook's two copies of a table. The assembler keeps in a register only what may differ between lanes; it
/// would fetch a constant afresh for each look-up.
QJ_DEVICE Vector<u32, 4> load_table(const u32* codebook) {
  return entry_at<Vector<u32, 4>>(codebook, lane_index() % 2 * 16);
}

/// A table of pairs has a line of 256 bytes for each byte of two indices, and in it a copy of their values for each
/// lane. So one byte permute makes the address, and no two lanes meet in a bank.
template <bool kNegativesFirst>
QJ_DEVICE Vector<u32, 4> pairs_table_quad(const Vector<u32, 4>& table, int quad) {
  const u32 indices = quad / 16;
  const Half2 pair = permute_bytes(look_up<kNegativesFirst>(table, indices, indices ^ 0x88), 0, 0x4140);
  return {{pair, pair, pair, pair}};
}

template <int kByte>
QJ_DEVICE Half2 look_up_pair(const u32* codebook, u32 indices) {
  return entry_at<Half2>(codebook, permute_bytes(indices, lane_index() * 4, 0x5504 | kByte << 4));
}

QJ_DEVICE u32 pick(int way, u32 first, u32 second) { return (way & 1) == 0 ? first : second; }
QJ_DEVICE u32 pick(int way, u32 first, u32 second, u32 third, u32 fourth) {
  return (way & 2) == 0 ? pick(way, first, second) : pick(way, third, fourth);
}

QJ_DEVICE Float2 max_magnitudes(Float2 a, Float2 b) { return {max_magnitude(a.x, b.x), max_magnitude(a.y, b.y)}; }

/// A format's codebook, in shared memory, where lanes may look up different entries at once.
template <class Weights>
struct Codebook {
  Vector<u32, 4> quads[greater(Weights::kCodebookQuads, 1)];

  /// The block must synchronize before using it.
  QJ_DEVICE void load(int threads) {
    if constexpr (Weights::kCodebookQuads > 0)
      for (int i = thread_index(); i < Weights::kCodebookQuads; i += threads) quads[i] = Weights::codebook_quad(i);
  }
  [[nodiscard]] QJ_DEVICE const u32* words() const { return quads[0].at; }
};

}  // namespace qj::gpu
