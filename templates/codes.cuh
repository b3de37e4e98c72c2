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

/// Moves bits kFirst to kFirst + 3 of `signs`, which has no others, to the tops of the four bytes.
template <int kFirst>
QJ_DEVICE u32 spread_signs(u32 signs) {
  return signs * (0x10204080U >> kFirst);
}

/// Fills the last byte of `second` with the parity of the seven before it, bit by bit.
QJ_DEVICE u32 with_last_sign(u32 first, u32 second) {
  u32 parity = mask_and_flip(second, 0x00ffffff, first);
  parity ^= parity << 16;
  return select_bits(0xff000000, parity ^ parity << 8, second);
}

/// Of the low byte of each half.
QJ_DEVICE u32 triple_bytes(u32 pair) { return (pair & 0x00ff00ff) * 3; }

/// 2^(byte - 128), for the low byte of each half. Halved, 255 fits f32, and 0 and 1 are subnormals.
QJ_DEVICE Float2 half_of_e8m0(u32 pair) {
  const auto one = [](int byte) { return float_of(greater((byte - 1) * (1 << 23), (byte + 1) * (1 << 21))); };
  return {one(static_cast<int>(pair & 255)), one(static_cast<int>(pair >> 16 & 255))};
}

/// 2^(byte - 127), likewise. 255 is infinite.
QJ_DEVICE Float2 from_e8m0(u32 pair) {
  return {float_of(block_factor_bits(pair & 255)), float_of(block_factor_bits(pair >> 16 & 255))};
}

/// Of four E4M3 codes, each with a fifth bit of exponent in place of its sign. That bit is set in a NaN.
QJ_DEVICE u32 fp8_magnitudes(u32 codes) {
  const u32 sizes = codes & 0x7f7f7f7f;
  return mask_and_flip(sizes + 0x01010101, 0x80808080, sizes);
}

/// The first or the second pair of them, times 2^-8. The permute puts a byte of signs above each magnitude.
template <int kPair>
QJ_DEVICE Half2 fp8_as_half2(u32 codes, u32 magnitudes) {
  return permute_bytes(magnitudes, codes, kPair == 0 ? 0xd1c0 : 0xf3e2) << 7 & 0xff80ff80;
}

/// The low byte of each half, times 2^-8. The addition sets a half's top bit unless its byte is 0x7f, which means zero.
QJ_DEVICE Half2 ue4m3_as_half2(u32 pair) {
  const u32 kept = permute_bytes(mask_and_flip(pair, 0x00ff00ff, 0x007f007f) + 0x7fff7fff, 0, 0xbb99);
  return pair << 7 & 0x3f803f80 & kept;
}

template <class T>
QJ_DEVICE const T& entry_at(const u32* codebook, u32 byte_offset) {
  return *reinterpret_cast<const T*>(reinterpret_cast<const u8*>(codebook) + byte_offset);
}

/// A copied grid has a line of 128 bytes for each entry, which repeats its kWords. No two lanes then meet in a bank.
template <int kWords>
QJ_DEVICE Vector<u32, 4> copied_grid_quad(const u32* grid, int line) {
  const auto entry = entry_at<Vector<u32, kWords>>(grid, line * 4 * kWords);
  return {{entry.at[0], entry.at[kWords - 1], entry.at[0], entry.at[kWords - 1]}};
}

/// Where in a line this lane's copy is.
template <int kWords>
QJ_DEVICE u32 own_copy() {
  return lane_index() * 4 * kWords & 127;
}

/// One of a codebook's two copies of a table. The assembler keeps in a register only what may differ between lanes; it
/// would fetch a constant afresh for each look-up.
QJ_DEVICE Vector<u32, 4> load_table(const u32* codebook) {
  return entry_at<Vector<u32, 4>>(codebook, lane_index() % 2 * 16);
}

/// A table of pairs has a line of 256 bytes for each byte of two indices, and in it a copy of their values for each
/// lane. So one byte permute makes the address, and no two lanes meet in a bank.
template <bool kNegativesFirst>
QJ_DEVICE Vector<u32, 4> pairs_table_quad(const Vector<u32, 4>& table, u32 indices) {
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

/// Two rows' gains of up to 2^30, as two f16 factors.
struct SplitGain {
  Half2 first;
  Half2 second;

  QJ_DEVICE static SplitGain of(Float2 gain) {
    const Float2 rest = max_magnitudes(gain * 0x1p-15F, {1, 1});
    return {to_half2({lesser(gain.x, 0x1p15F), lesser(gain.y, 0x1p15F)}), to_half2(rest)};
  }
  [[nodiscard]] QJ_DEVICE Half2 times(Half2 pair) const { return multiply(multiply(pair, first), second); }
};

/// Two rows' gains, for E8M0 scales that they keep below 2^kLimit. A gain is added to a scale's exponent, with no
/// conversion. The sum spans f16's normal numbers, and a product then moves it down, as far as the subnormals.
template <int kLimit>
struct ExponentGain {
  u32 least;  // the bytes up to which a scale becomes zero
  u32 added;

  QJ_DEVICE static ExponentGain of(Float2 gain) {
    // Read as signed, these bits are right even for a gain that is too small for f32.
    const auto shift = [](float one) { return (static_cast<int>(bits_of(one)) >> 23) - 2 * 127 + 31 - kLimit; };
    const int even = shift(gain.x);
    const int odd = shift(gain.y);
    return {static_cast<u32>(greater(-even, 0) | greater(-odd, 0) << 16), static_cast<u32>(even + odd * (1 << 16))
                                                                              << 10};
  }

  /// Of a byte in each half, with zeros above it.
  [[nodiscard]] QJ_DEVICE Half2 times(u32 pair) const {
    constexpr u32 kStep = kLimit > 1 ? (kLimit - 1) * 0x400 : 1 << (kLimit + 8);  // 2^(kLimit - 16)
    return multiply(max_magnitudes(pair, least) * 0x400 + added, kStep * 0x10001);
  }
};

/// The largest magnitude that the quad has of each row, side by side, from a pair of 16-bit floats of each.
QJ_DEVICE u32 peak_of_rows(u32 even, u32 odd) {
  u32 peak = max_magnitudes(permute_bytes(even, odd, 0x5410), permute_bytes(even, odd, 0x7632));
  peak = max_magnitudes(peak, shuffle_xor(peak, 1));
  return max_magnitudes(peak, shuffle_xor(peak, 2));
}

/// A format's codebook, in shared memory, where lanes may look up different entries at once. It is made of lines, each
/// of which repeats 16 bytes, as far as it takes to cover the banks.
template <class Weights>
struct Codebook {
  static constexpr int kLines = Weights::kCodebookQuads / Weights::kLineQuads;
  static constexpr int kCopies = lesser(Weights::kLineQuads, 8);

  Vector<u32, 4> quads[greater(Weights::kCodebookQuads, 1)];

  /// The block must synchronize before using it.
  QJ_DEVICE void load(int threads) {
    if constexpr (kLines > 0) {
      for (int line = thread_index(); line < kLines; line += threads) {
        const Vector<u32, 4> quad = Weights::codebook_quad(line);
        QJ_UNROLL  // each lane starts in other banks
            for (int i = 0; i < kCopies; ++i) quads[line * Weights::kLineQuads + ((line ^ i) & (kCopies - 1))] = quad;
      }
    }
  }
  [[nodiscard]] QJ_DEVICE const u32* words() const { return quads[0].at; }
};

}  // namespace qj::gpu
