// The steps that generated decoders are made of, beyond shifts and masks.
#pragma once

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

/// Looks up four nibbles at once in a table of 8 positive and 8 negative values, each half given as 7-bit magnitudes.
/// A nibble's top bit makes the byte permute give zero, so each half answers only for its own nibbles. `positive` has
/// that bit clear in the nibbles of the positive half, and `negative` in the others. Returns the bytes value + 128.
template <u64 kPositives, u64 kNegatives>
QJ_DEVICE u32 look_up(u32 positive, u32 negative) {
  return 0x80808080 + permute_bytes(static_cast<u32>(kPositives), kPositives >> 32, positive) -
         permute_bytes(static_cast<u32>(kNegatives), kNegatives >> 32, negative);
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

QJ_DEVICE Float2 max_magnitudes(Float2 a, Float2 b) { return {max_magnitude(a.x, b.x), max_magnitude(a.y, b.y)}; }

/// A format's codebook, in shared memory, where lanes may look up different entries at once.
template <class Weights>
struct alignas(16) Codebook {
  u32 words[greater(Weights::kCodebookWords, 1)];

  /// The block must synchronize before using it.
  QJ_DEVICE void load(int threads) {
    if constexpr (Weights::kCodebookWords > 0)
      for (int i = thread_index(); i < Weights::kCodebookWords; i += threads) words[i] = Weights::codebook()[i];
  }
};

}  // namespace qj::gpu
