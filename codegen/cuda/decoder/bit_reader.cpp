#include "codegen/cuda/decoder/bit_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "templates/types.cuh"

namespace qj::cuda {

BitReader::BitReader(ClassWriter& out, const Tile& tile, const Problem& problem)
    : out_(out),
      format_(tile.format()),
      span_(tile.span() - (problem.packed ? 0 : tile.scales_apart())),
      alignment_(static_cast<int>(std::gcd(problem.row_bytes(), std::gcd(span_, 16)))),
      scales_in_words_(problem.weight_scales().columns % 4 == 0) {
  if (problem.packed) packing_.emplace(tile);
}

std::string BitReader::tile_type() const {
  if (packed()) return fmt::format("PackedTile<{}>", gpu::kTileRows * span_);
  if (format_.scales_apart) return fmt::format("ScalesApartTile<{}, {}>", span_, scales_in_words_);
  return fmt::format("UnpackedTile<{}, {}>", span_, alignment_);
}

int BitReader::tile_bytes() const {
  return gpu::kTileRows * (packed() ? span_ : gpu::unpacked_pitch(span_, alignment_));
}

int BitReader::fetch_instructions() const {
  if (packed()) return 0;
  return 40 + 2 * gpu::unpacked_pieces(span_, alignment_) + (format_.scales_apart ? 20 : 0);
}

std::string BitReader::load(const WordGroup& group) {
  if (group.bytes == 2) return out_.keep("u32", "own", fmt::format("tile_.own_half({})", group.offset));
  const std::string_view owner = group.shared ? "quad" : "own";
  return out_.keep(fmt::format("Vector<u32, {}>", group.bytes / 4), owner,
                   fmt::format("tile_.{}<{}>({})", owner, group.bytes / 4, group.offset));
}

void BitReader::load_ahead(double share) {
  if (!packing_) return;
  for (const WordGroup& group : packing_->groups())
    if (group.start < share) load(group);
}

BitReader::Source BitReader::load(const TileBit& bit) {
  if (!packing_) return load_unpacked(bit);
  const auto& [group, place] = packing_->find(bit);
  return {group.bytes == 2 ? load(group) : fmt::format("{}.at[{}]", load(group), place / 32), place % 32};
}

BitReader::Source BitReader::load_unpacked(const TileBit& bit) {
  // The widest load that is aligned for every thread. Threads less than a byte apart load the same one, and shift it.
  const bool whole_bytes = bit.stride % 8 == 0;
  const int width = 8 * std::gcd(std::gcd(alignment_, 4), whole_bytes ? bit.stride / 8 : 0);
  const int place = bit.position % width;
  const auto piece = [&](int index, int stride) {
    return out_.let("u32", "bytes",
                    fmt::format("tile_.load<u{}, {}>({}, {})", width, stride, bit.parity,
                                (bit.position / width + index) * width / 8),
                    stride % 8 == 0 ? 1 : 2);
  };
  if (whole_bytes || place + 3 * bit.stride < width) return {piece(0, bit.stride), place};

  if (place + 3 * bit.stride >= 32) throw std::logic_error(format_.name + ": a quad's bits straddle two words");
  std::string word = piece(0, 0);
  for (int i = 1; i * width <= place + 3 * bit.stride; ++i)
    word = out_.let("u32", "joined", fmt::format("{} | {} << {}", word, piece(i, 0), i * width));
  return {out_.let("u32", "bytes", fmt::format("{} >> tile_.thread_in_quad() * {}", word, bit.stride)), place};
}

/// Two bits that are wanted 16 apart. One byte permute often puts them so, and their neighbours with them. Values
/// that follow each other within a byte need a shift first.
std::pair<BitReader::Source, BitReader::Source> BitReader::load_side_by_side(const TileBit& low, const TileBit& high) {
  const Source a = load(low);
  Source b = load(high);
  if (a.word == b.word && b.bit == a.bit + 16) return {a, b};
  if (const int ahead = (b.bit - a.bit) & 7; ahead != 0) {
    if (a.word != b.word || b.bit < a.bit) return {a, b};
    b = {out_.let("u32", "moved", fmt::format("{} >> {}", b.word, ahead)), b.bit - ahead};
  }
  const int width = a.bit % 16 == b.bit % 16 ? 16 : 8;
  const int a_byte = a.bit / width * width / 8;
  const int b_byte = b.bit / width * width / 8 + 4;
  const int upper = width / 16;
  const std::string word = out_.let(
      "u32", "both",
      fmt::format("permute_bytes({}, {}, 0x{}{}{}{})", a.word, b.word, b_byte + upper, b_byte, a_byte + upper, a_byte));
  return {{word, a.bit % width}, {word, a.bit % width + 16}};
}

std::string BitReader::gather(const Halves& bits, int offset) {
  Word word;
  for (int i = 0; i < bits.width(); ++i) {
    word[offset + i] = bits.low[i];
    word[offset + i + 16] = bits.high[i];
  }
  return gather(word);
}

std::string BitReader::gather(const Word& bits) {
  struct Piece {
    std::string word;
    int shift;  // to the right
    std::uint32_t mask;
  };
  std::vector<Piece> pieces;
  const auto place = [&](const Source& source, int target) {
    const int shift = source.bit - target;
    auto piece =
        std::ranges::find_if(pieces, [&](const Piece& p) { return p.word == source.word && p.shift == shift; });
    if (piece == pieces.end()) piece = pieces.insert(piece, {source.word, shift, 0});
    piece->mask |= 1U << target;
  };
  for (const auto& [target, bit] : bits) {
    if (!bits.contains(target ^ 16)) {
      place(load(bit), target);
    } else if (target < 16) {
      const auto [low, high] = load_side_by_side(bit, bits.at(target + 16));
      place(low, target);
      place(high, target + 16);
    }
  }

  std::string result;
  for (const auto& [word, shift, mask] : pieces) {
    const std::string moved =
        shift == 0 ? word
                   : out_.let("u32", "moved", fmt::format("{} {} {}", word, shift > 0 ? ">>" : "<<", std::abs(shift)));
    result = result.empty()
                 ? moved
                 : out_.let("u32", "merged", fmt::format("select_bits({:#010x}, {}, {})", mask, moved, result));
  }
  return result;
}

}  // namespace qj::cuda
