#include "codegen/cuda/packing.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "templates/types.cuh"

namespace qj::cuda {
namespace {

using Stream = std::vector<TileBit>;

/// Takes `width` bits from each string in turn.
Stream interleave(const Stream& first, const Stream& second, std::size_t width) {
  Stream all;
  for (std::size_t start = 0; start < first.size(); start += width)
    for (const Stream* const part : {&first, &second})
      for (std::size_t i = start; i < std::min(start + width, part->size()); ++i) all.push_back((*part)[i]);
  return all;
}

Stream in_halves(const Halves& strings) { return interleave(strings.low, strings.high, 16); }

/// `bits_of` gives a row's bits of a pair.
template <class BitsOf>
Halves both_rows(const Tile& tile, int first_pair, int pair_step, BitsOf bits_of) {
  Halves all;
  for (int pair = first_pair; pair < tile.pairs(); pair += pair_step)
    for (const int parity : {0, 1}) all = all.then(bits_of(pair, parity));
  return all;
}

/// Bytes 0 and 2 of each word have the first pairs of steps, and bytes 1 and 3 the second.
template <class BitsOf>
Stream in_bytes(const Tile& tile, BitsOf bits_of) {
  const Halves first = both_rows(tile, 0, 2, bits_of);
  const Halves second = both_rows(tile, 1, 2, bits_of);
  return in_halves({interleave(first.low, second.low, 8), interleave(first.high, second.high, 8)});
}

/// A conversion takes two adjacent bytes, from either half of a word.
Stream fp8_bits(const Tile& tile, const std::string& field) {
  Stream all;
  for (int step = 0; step < tile.pairs() / 2; ++step)
    for (const int parity : {0, 1})
      for (const auto& [place, bit] : tile.step_bytes(field, step, parity)) all.push_back(bit);
  return all;
}

Stream number_bits(const Tile& tile, const std::string& field) {
  if (has_fp8_codes(tile.format())) return fp8_bits(tile, field);
  const auto bits_of = [&](int pair, int parity) {
    const Halves two = tile.along_k(field, pair, parity);
    return two.width() <= 16 ? two : split_word(two.low).then(split_word(two.high));
  };
  // Most codes of 5 to 7 bits would straddle two bytes.
  const int width = tile.format().field(field).width();
  return width <= 4 || width == 8 ? in_bytes(tile, bits_of) : in_halves(both_rows(tile, 0, 1, bits_of));
}

/// The bytes that each thread has to itself, or else those that the quad shares.
Stream digit_bits(const Tile& tile, const Trits& code, bool shared) {
  return in_bytes(tile, [&](int pair, int parity) {
    const Digits digits = tile.digits(code, pair, parity);
    return digits.place == 0 && digits.shared == shared ? digits.bytes : Halves{};
  });
}

Stream sign_bits(const Tile& tile, const std::string& field) {
  Stream all;
  for (int first = 0; first < tile.pairs(); first += Tile::kSignPairs)
    for (const int pair : {first, first + 2})
      for (const auto& [place, bit] : tile.sign_planes(field, pair)) all.push_back(bit);
  return all;
}

Stream index_bits(const Tile& tile, const Grid& code) {
  Halves all;
  for (int pair = 0; pair < tile.pairs(); pair += code.entry_size / 2) {
    all = all.then(tile.across_rows(code.field, pair));
    if (code.plus && !tile.shared(code.plus->field)) all = all.then(tile.across_rows(code.plus->field, pair));
  }
  return in_halves(all);
}

Stream selector_bits(const Tile& tile, const std::string& field) {
  Halves all;
  for (int pair = 0; pair < tile.pairs(); pair += 2) all = all.then(tile.selectors(field, pair, pair + 1, false));
  return in_halves(all);
}

/// Every thread can read every factor, even one that governs only other threads' weights.
Stream factor_bits(const Tile& tile) {
  const Format& format = tile.format();
  std::vector<std::string> reals;
  std::vector<std::string> integers;
  for (const auto& product : {format.scale, format.minimum}) {
    if (product) reals.push_back(product->real.field);
    if (product && product->integer) integers.push_back(product->integer->field);
  }
  if (const auto* const grid = std::get_if<Grid>(&format.code); grid != nullptr && grid->plus)
    if (tile.shared(grid->plus->field)) integers.push_back(grid->plus->field);
  Halves all;
  for (const auto& fields : {reals, integers})  // floats first, where they fill whole words
    for (int k = 0; k < tile.k(); k += gpu::kStepK)
      for (const std::string& field : fields)
        if (k % format.run(field) == 0) all = all.then(tile.at(field, k));
  return in_halves(all);
}

}  // namespace

Halves split_word(const std::vector<TileBit>& word) {
  return {{word.begin(), word.begin() + 16}, {word.begin() + 16, word.end()}};
}

Packing::Packing(const Tile& tile) {
  std::visit(ByKind{[&](const Table& code) { lay_out(selector_bits(tile, code.field), false); },
                    [&](const Grid& code) {
                      lay_out(index_bits(tile, code), false);
                      if (!code.signs.empty()) lay_out(sign_bits(tile, code.signs), false);
                    },
                    [&](const Trits& code) {
                      for (const bool shared : {false, true}) lay_out(digit_bits(tile, code, shared), shared);
                    },
                    [&](const auto& code) { lay_out(number_bits(tile, code.field), false); }},
             tile.format().code);
  lay_out(factor_bits(tile), true);
  if (bytes_ != gpu::kTileRows * tile.span()) throw std::logic_error(tile.format().name + " does not pack into words");
}

void Packing::lay_out(const Stream& stream, bool shared) {
  const int bytes = static_cast<int>(stream.size()) / 8;
  const int least = shared ? 4 : 2;  // so that a pair of rows has whole words
  for (int first = 0; first + least <= bytes;) {
    const int size = static_cast<int>(std::bit_floor(std::min<unsigned>(bytes - first, 16)));
    const WordGroup group = groups_.emplace_back(WordGroup{shared, size, static_cast<double>(first) / bytes, bytes_});
    for (int bit = 0; bit < 8 * size; ++bit) places_[stream[8 * first + bit]] = {group, bit};
    first += size;
    bytes_ += size * (shared ? gpu::kWarpSize / 4 : gpu::kWarpSize);
  }
}

}  // namespace qj::cuda
