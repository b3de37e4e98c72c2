#include "codegen/cuda/codes.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

namespace qj::cuda {
namespace {

constexpr int kSubnormalUnit = -24;
constexpr int kLinearBits = 11;  // up to 2^11 units, an f16's value is its bits
constexpr int kGridUnit = -7;    // magnitudes have 7 bits

std::uint32_t half_bits(double value) {
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  const double units = std::ldexp(std::abs(value), 10 - exponent);
  if (units != std::floor(units) || exponent > 15) throw std::logic_error(fmt::format("{} is not an f16", value));
  return (value < 0 ? 0x8000U : 0) | ((static_cast<std::uint32_t>(exponent + 14) << 10) + static_cast<std::uint32_t>(units));
}

/// The magnitudes of eight values of one sign, a byte each.
std::uint64_t magnitudes(std::span<const std::int8_t> values, int sign) {
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const int magnitude = sign * values[i];
    if (magnitude < 0 || magnitude > 127) throw std::logic_error("each half of a table must keep to one sign");
    bytes |= static_cast<std::uint64_t>(magnitude) << (8 * i);
  }
  return bytes;
}

}  // namespace

std::uint32_t half2_bits(double low, double high) { return half_bits(low) | half_bits(high) << 16; }
std::uint32_t pair_mask(int width, int offset) { return (((1U << width) - 1) << offset) * 0x10001; }

CodeLowering::CodeLowering(ClassWriter& out, BitReader& reader, const Tile& tile)
    : out_(out), reader_(reader), tile_(tile), units_{kSubnormalUnit, kSubnormalUnit} {
  std::visit(ByKind{[&](const Int& code) {
                      if (code.times != 1) throw std::logic_error("an integer code must count in ones");
                      bias_ = range(tile.format(), code).low;
                      // The odd row's code stays where it lies, above the even row's, if it is still linear there.
                      const int width = tile.format().field(code.field).width();
                      if (reader.packed() && 2 * width <= kLinearBits) units_[1] += width;
                    },
                    [&](const Table&) { bias_ = -128; }, [&](const Grid&) { units_ = {kGridUnit, kGridUnit}; },
                    [&](const Float&) { units_ = {0, 0}; }},
             tile.format().code);
}

std::vector<std::uint32_t> CodeLowering::codebook() const {
  std::vector<std::uint32_t> words;
  if (const auto* const grid = std::get_if<Grid>(&tile_.format().code))
    for (std::size_t i = 0; i < grid->entries.size(); i += 2)
      words.push_back(half2_bits(std::ldexp(grid->entries[i], kGridUnit), std::ldexp(grid->entries[i + 1], kGridUnit)));
  return words;
}

std::string CodeLowering::pair(int pair, int parity) {
  return std::visit(ByKind{[](const Float&) -> std::string { throw std::logic_error("a float is no quantized code"); },
                           [&](const auto& code) { return lower(code, pair, parity); }},
                    tile_.format().code);
}

std::string CodeLowering::lower(const Int& code, int pair, int parity) {
  const Halves bits = tile_.along_k(code.field, pair, parity);
  const bool together = units_[0] != units_[1];
  const std::string word =
      reader_.gather(together ? tile_.along_k(code.field, pair, 0).then(tile_.along_k(code.field, pair, 1)) : bits);
  const int offset = unit(parity) - kSubnormalUnit;
  const std::uint32_t mask = pair_mask(bits.width(), offset);
  if (!code.is_signed) return out_.let("Half2", "code", fmt::format("{} & {:#010x}", word, mask));
  const std::uint32_t sign = pair_mask(1, offset + bits.width() - 1);
  return out_.let("Half2", "code", fmt::format("mask_and_flip({}, {:#010x}, {:#010x})", word, mask, sign));
}

std::string CodeLowering::lower(const Table& code, int pair, int parity) {
  const bool second = pair % 4 >= 2;
  std::string lower_half = reader_.gather(tile_.selectors(code.field, second ? pair - 2 : pair));
  std::string upper_half = out_.let("u32", "flipped", lower_half + " ^ 0x88888888");
  if (parity == 1)
    for (std::string* const word : {&lower_half, &upper_half}) *word = out_.let("u32", "moved", *word + " >> 16");

  std::span<const std::int8_t> positives = code.values.first(8);
  std::span<const std::int8_t> negatives = code.values.last(8);
  if (std::ranges::min(positives) < 0) {
    std::swap(positives, negatives);
    std::swap(lower_half, upper_half);
  }
  const std::string four = out_.let("u32", "four",
                                    fmt::format("look_up<{:#018x}, {:#018x}>({}, {})", magnitudes(positives, 1),
                                                magnitudes(negatives, -1), lower_half, upper_half),
                                    3);
  return out_.let("Half2", "code", second ? fmt::format("permute_bytes({}, 0, 0x4341)", four) : four + " & 0x00ff00ff");
}

std::string CodeLowering::lower(const Grid& code, int pair, int parity) {
  // One row's value of a field, times 2^shift.
  const auto read = [&](const std::string& field, std::string_view hint, int shift) {
    const Halves bits = tile_.across_rows(field, pair);
    const std::string word = reader_.gather(bits, shift);
    const std::string half = parity == 0 ? word : out_.let("u32", "moved", word + " >> 16");
    return out_.let("u32", hint, fmt::format("{} & {:#x}", half, pair_mask(bits.width(), shift) & 0xffff));
  };
  const int entry_pairs = code.entry_size / 2;
  const std::string offset = read(code.field, "offset", std::countr_zero(entry_pairs * sizeof(std::uint32_t)));
  const std::string entry =
      out_.let("auto", "entry", fmt::format("entry_at<Vector<Half2, {}>>(codebook_, {})", entry_pairs, offset), 4);
  return out_.let("Half2", "code",
                  fmt::format("apply_signs<{}>({}.at[{}], {})", pair % 4 * 2, entry, pair % entry_pairs,
                              read(code.signs, "signs", 0)),
                  2);
}

}  // namespace qj::cuda
