#include "codegen/cuda/decoder/codes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

namespace qj::cuda {
namespace {

constexpr int kMantissaBits = 10;
constexpr int kPairedTableBytes = 256 * 256;

std::uint32_t half_bits(double value) {
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  const double units = std::ldexp(std::abs(value), 10 - exponent);
  if (units != std::floor(units) || exponent > 15) throw std::logic_error(fmt::format("{} is not an f16", value));
  return (value < 0 ? 0x8000U : 0) |
         ((static_cast<std::uint32_t>(exponent + 14) << 10) + static_cast<std::uint32_t>(units));
}

/// How far a codebook's values can be moved up and still have magnitudes of `bits` bits.
int headroom(std::span<const std::int8_t> values, int bits) {
  const auto [low, high] = std::ranges::minmax(values);
  return bits - static_cast<int>(std::bit_width(static_cast<unsigned>(Range{low, high}.magnitude())));
}

bool negatives_first(const Table& table) { return std::ranges::min(table.values.first(8)) < 0; }

/// A byte each, as the device's look_up takes them.
std::string magnitudes(const Table& table) {
  std::array<std::uint32_t, 4> words{};
  for (std::size_t i = 0; i < table.values.size(); ++i) {
    const int magnitude = negatives_first(table) == (i < 8) ? -table.values[i] : table.values[i];
    if (magnitude < 0 || magnitude > 127) throw std::logic_error("each half of a table must keep to one sign");
    words.at(i / 4) |= static_cast<std::uint32_t>(magnitude) << headroom(table.values, 7) << (i % 4 * 8);
  }
  return fmt::format("{{{{{:#010x}}}}}", fmt::join(words, ", "));
}

}  // namespace

int exact_log2(int value) {
  if (value < 0 || !std::has_single_bit(static_cast<unsigned>(value)))
    throw std::logic_error("a code must count in a power of two");
  return std::countr_zero(static_cast<unsigned>(value));
}

std::uint32_t half2_bits(double low, double high) { return half_bits(low) | half_bits(high) << 16; }
std::uint32_t pair_mask(int width, int offset) { return (((1U << width) - 1) << offset) * 0x10001; }

CodeLowering::CodeLowering(ClassWriter& out, BitReader& reader, const Tile& tile, CodeOptions options)
    : out_(out), reader_(reader), tile_(tile), options_(options) {
  std::visit([&](const auto& code) { choose_form(code); }, tile.format().code);
}

void CodeLowering::choose_form(const Int& code) {
  const Format& format = tile_.format();
  const int width = format.field(code.field).width();
  const int step = exact_log2(code.times);
  if (reader_.packed() && 2 * width <= kMantissaBits) odd_offset_ = width;
  // A subnormal times a scale leaves little of f16's range for a row's smaller blocks. So codes go as high as they can,
  // which is enough for the narrowest, whose rows lie close, and for those that need a shift each anyway. The others
  // are centred, for one more instruction. For a byte that makes the bits of 1152 + code, and subtracts 1152.
  const bool fills_byte = width == 8;
  centred_ =
      options_.full_range && (format.minimum || width == 4 || width == 5 || (fills_byte && !options_.subnormal_bytes));
  if (options_.full_range && !centred_ && !fills_byte) even_offset_ = kLinearBits - width - odd_offset_;
  bias_ = range(format, code).low + (centred_ ? code.times << (width - 1) : 0);
  units_ = {kSubnormalUnit + even_offset_ - step, kSubnormalUnit + even_offset_ + odd_offset_ - step};
  if (centred_) units_.fill(options_.free_unit - step);
}

void CodeLowering::choose_form(const Table& code) {
  bias_ = -(128 >> headroom(code.values, 7));
  units_.fill(kSubnormalUnit + headroom(code.values, 7));
}

/// A grid with signs holds the low bytes of subnormals, and the signs are their high bytes. One without them holds the
/// high bytes of normal numbers.
void CodeLowering::choose_form(const Grid& code) {
  grid_.emplace(out_, reader_, tile_, options_.codebook_bytes);
  units_.fill(code.signs.empty() ? options_.free_unit
                                 : kSubnormalUnit + headroom(code.entries, 8) - exact_log2(code.times));
}

void CodeLowering::choose_form(const Trits& /*code*/) {
  bias_ = -1;
  units_.fill(kSubnormalUnit + 8);
}

/// Without a conversion, E4M3's bits are moved into an f16, whose exponent has a bias 8 greater.
void CodeLowering::choose_form(const Float& code) {
  units_.fill(code.type == FloatType::e4m3 && !options_.fp8_conversions ? -8 : 0);
}

/// Whether a table is looked up two codes at a time, in shared memory.
bool CodeLowering::paired_table() const { return reader_.packed() && options_.codebook_bytes >= kPairedTableBytes; }

Codebook CodeLowering::codebook() const {
  if (grid_) {
    const Grid& code = std::get<Grid>(tile_.format().code);
    const int shift = headroom(code.entries, 8);
    return grid_->codebook([&](int entry) {
      if (!code.signs.empty()) return static_cast<std::uint8_t>(entry << shift);
      const std::uint32_t bits = half_bits(std::ldexp(code.times * entry, unit(0)));
      if (bits % 256 != 0) throw std::logic_error("an entry of a grid without signs must fit an f16's high byte");
      return static_cast<std::uint8_t>(bits >> 8);
    });
  }
  const auto* const values = std::get_if<Table>(&tile_.format().code);
  if (values == nullptr) return {};
  if (!paired_table()) return {.bytes = 2 * 16, .quad = magnitudes(*values)};
  return {.bytes = kPairedTableBytes,
          .quad = fmt::format("pairs_table_quad<{}>({}, i)", negatives_first(*values), magnitudes(*values)),
          .line_bytes = 256};
}

std::string CodeLowering::pair(int pair, int parity) {
  return std::visit([&](const auto& code) { return lower(code, pair, parity); }, tile_.format().code);
}

std::string CodeLowering::lower(const Int& code, int pair, int parity) {
  const Halves bits = tile_.along_k(code.field, pair, parity);
  const std::string word = reader_.gather(
      odd_offset_ > 0 ? tile_.along_k(code.field, pair, 0).then(tile_.along_k(code.field, pair, 1)) : bits,
      even_offset_);
  const int offset = even_offset_ + parity * odd_offset_;
  const std::uint32_t mask = pair_mask(bits.width(), offset);
  const std::uint32_t sign = code.is_signed ? pair_mask(1, offset + bits.width() - 1) : 0;
  if (centred_) {
    // Or-ed into this power of two, the code counts in its unit.
    const double base = std::ldexp(1, kMantissaBits - offset + options_.free_unit);
    const double centre = base + std::ldexp(1, bits.width() - 1 + options_.free_unit);
    return out_.let("Half2", "code",
                    fmt::format("subtract(mask_and_flip({}, {:#010x}, {:#010x}), {:#010x})", word, mask,
                                half2_bits(base, base) | sign, half2_bits(centre, centre)),
                    2);
  }
  if (sign == 0) return out_.let("Half2", "code", fmt::format("{} & {:#010x}", word, mask));
  return out_.let("Half2", "code", fmt::format("mask_and_flip({}, {:#010x}, {:#010x})", word, mask, sign));
}

std::string CodeLowering::lower(const Float& code, int pair, int parity) {
  const std::string word = reader_.gather(tile_.step_bytes(code.field, pair / 2, parity));
  if (options_.fp8_conversions) return out_.let("Half2", "code", fmt::format("fp8_to_half2<{}>({})", pair % 2, word));
  const std::string magnitudes = out_.let("u32", "magnitudes", fmt::format("fp8_magnitudes({})", word), 3);
  return out_.let("Half2", "code", fmt::format("fp8_as_half2<{}>({}, {})", pair % 2, word, magnitudes), 3);
}

std::string CodeLowering::look_up(const Table& code, std::string nibbles, int parity) {
  std::string flipped = out_.let("u32", "flipped", nibbles + " ^ 0x88888888");
  if (parity == 1)
    for (std::string* const word : {&nibbles, &flipped}) *word = out_.let("u32", "moved", *word + " >> 16");
  const std::string values = out_.keep("Vector<u32, 4>", "table", "load_table(codebook_)");
  return out_.let("u32", "four",
                  fmt::format("look_up<{}>({}, {}, {})", negatives_first(code), values, nibbles, flipped), 3);
}

std::string CodeLowering::lower(const Table& code, int pair, int parity) {
  // A byte of GGUF has indices that are one pair or two apart.
  const bool interleaved = !reader_.packed();
  const auto start = [&](int of) { return tile_.along_k(code.field, of, 0).low.front().position / 8; };
  const int apart = interleaved && start(0) != start(1) ? 2 : 1;
  const bool second = (pair & apart) != 0;
  const std::string nibbles = reader_.gather(tile_.selectors(code.field, pair & ~apart, pair | apart, interleaved));
  if (paired_table())
    return out_.let("Half2", "code",
                    fmt::format("look_up_pair<{}>(codebook_, {})", 2 * parity + (second ? 1 : 0), nibbles), 2);

  const std::string four = look_up(code, nibbles, parity);
  const int low = second ? (interleaved ? 1 : 2) : 0;
  return out_.let("Half2", "code",
                  fmt::format("permute_bytes({}, 0, 0x4{}4{})", four, low + (interleaved ? 2 : 1), low));
}

std::string CodeLowering::lower(const Grid& code, int pair, int parity) {
  const std::string entry = grid_.value().entry(pair, parity);
  const int first = pair % 2 * 2;
  if (code.signs.empty())
    return out_.let("Half2", "code", fmt::format("permute_bytes({}, 0, 0x{}4{}4)", entry, first + 1, first));
  const std::string signs = out_.let("u32", "signs", grid_.value().signs(pair, parity) + " & 0x80808080");
  return out_.let(
      "Half2", "code",
      fmt::format("permute_bytes({}, {}, 0x{}{}{}{})", entry, signs, first + 5, first + 1, first + 4, first));
}

/// Tripling a byte carries its first digit into the next byte up, and leaves the other digits one place further on.
std::string CodeLowering::tripled(const Digits& digits, int place) {
  const TileBit first = digits.bytes.low.front();
  return out_.keep_as(fmt::format("digit {} {} {}", first.parity, first.position, place), "u32", "tripled", 2, [&] {
    if (place > 0) return fmt::format("triple_bytes({})", tripled(digits, place - 1));
    const std::string bytes = reader_.gather(digits.bytes);
    if (!digits.shared) return fmt::format("triple_bytes({})", bytes);
    return fmt::format("triple_bytes(({} & 0x00ff00ff) * pick(tile_.thread_in_quad(), 1, 3, 9, 27))", bytes);
  });
}

std::string CodeLowering::lower(const Trits& code, int pair, int parity) {
  const Digits digits = tile_.digits(code, pair, parity);
  return out_.let("Half2", "code", tripled(digits, digits.place) + " & 0x03000300");
}

}  // namespace qj::cuda
