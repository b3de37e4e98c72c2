#include "codegen/cuda/decoder/bit_reader.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "templates/types.cuh"

namespace qj::cuda {

BitReader::BitReader(ClassWriter& out, const Tile& tile, std::optional<int> alignment)
    : out_(out), span_(tile.span()), alignment_(alignment.value_or(0)) {
  if (!alignment) packing_.emplace(tile);
}

std::string BitReader::tile_type() const {
  return packed() ? fmt::format("PackedTile<{}>", gpu::kTileRows * span_)
                  : fmt::format("UnpackedTile<{}, {}>", span_, alignment_);
}

int BitReader::tile_bytes() const {
  return gpu::kTileRows * (packed() ? span_ : gpu::unpacked_pitch(span_, alignment_));
}

int BitReader::fetch_instructions() const { return packed() ? 0 : 40 + 2 * gpu::unpacked_pieces(span_, alignment_); }

std::string BitReader::load(const WordGroup& group) {
  const std::string_view owner = group.shared ? "quad" : "own";
  return out_.keep(fmt::format("Vector<u32, {}>", group.words), owner,
                   fmt::format("tile_.{}<{}>({})", owner, group.words, group.offset));
}

void BitReader::load_ahead(double share) {
  if (!packing_) return;
  for (const WordGroup& group : packing_->groups())
    if (group.start < share) load(group);
}

BitReader::Source BitReader::load(const TileBit& bit) {
  if (packing_) {
    const auto& [group, word, place] = packing_->find(bit);
    return {fmt::format("{}.at[{}]", load(group), word), place};
  }
  // The widest load that is aligned for every thread. Threads less than a byte apart load the same one, and shift it.
  const bool whole_bytes = bit.stride % 8 == 0;
  const int width = 8 * std::gcd(std::gcd(alignment_, 4), whole_bytes ? bit.stride / 8 : 0);
  if (!whole_bytes && bit.position % width + 3 * bit.stride >= width)
    throw std::logic_error("a quad's bits straddle two loads");
  return {out_.let("u32", "bytes",
                   fmt::format("tile_.load<u{}, {}>({}, {})", width, bit.stride, bit.parity,
                               bit.position / width * width / 8),
                   whole_bytes ? 1 : 2),
          bit.position % width};
}

/// Two bits that are wanted 16 apart. One byte permute often puts them so, and their neighbours with them.
std::pair<BitReader::Source, BitReader::Source> BitReader::load_side_by_side(const TileBit& low, const TileBit& high) {
  const Source a = load(low);
  const Source b = load(high);
  if ((a.word == b.word && b.bit == a.bit + 16) || a.bit % 8 != b.bit % 8) return {a, b};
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
  for (int i = 0; i < bits.width(); ++i) {
    const auto [low, high] = load_side_by_side(bits.low[i], bits.high[i]);
    place(low, offset + i);
    place(high, offset + i + 16);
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
