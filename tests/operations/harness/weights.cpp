#include "operations/harness/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>

namespace qj::test {
namespace {

constexpr std::int64_t kPeriod = 251;
// Scales are multiplied by 2^-6 to 2^18, which takes an f16 scale from its subnormals to near its top.
constexpr int kLowestBinade = -6;
constexpr int kBinades = 24;

std::int64_t distinct_weights(const Problem& problem) { return std::min(problem.n, kPeriod) * problem.k; }

std::vector<float> decode_block(const qj_format_info& format, const Bytes& block) {
  return quantjit::reference_decode(format.id, block.data(), format.block_weights);
}

/// The floats in a block that its weights are proportional to.
struct Reals {
  qj_type type;
  std::vector<int> offsets;

  void multiply(std::byte* block, float factor) const {
    for (const int offset : offsets) store(type, block + offset, load(type, block + offset) * factor);
  }
};

/// Found by trial, so that a new format needs no edit here: doubling the right floats doubles every weight.
Reals find_reals(const qj_format_info& format) {
  const Bytes block = quantjit::sample_weights(format.id, 1, format.block_weights);
  std::vector<float> doubled = decode_block(format, block);
  for (float& value : doubled) value *= 2;
  for (const int count : {1, 2}) {
    for (const qj_type type : kTypes) {
      const int size = static_cast<int>(bytes_of(type));
      for (int offset = 0; offset + count * size <= format.block_bytes; ++offset) {
        const Reals reals{type, count == 1 ? std::vector{offset} : std::vector{offset, offset + size}};
        Bytes changed = block;
        reals.multiply(changed.data(), 2);
        if (decode_block(format, changed) == doubled) return reals;
      }
    }
  }
  throw std::logic_error(fmt::format("found no scale in a block of {}", format.name));
}

const Reals& reals_of(const qj_format_info& format) {
  static std::map<qj_format, Reals> found;
  if (!found.contains(format.id)) found[format.id] = find_reals(format);
  return found.at(format.id);
}

/// From 0 to 1, given how far along the row and down the matrix a block is.
double height(Scales scales, double along, double down, Random& random) {
  switch (scales) {
    case Scales::rising_along_rows: return along;
    case Scales::falling_along_rows: return 1 - along;
    case Scales::rising_by_row: return down;
    case Scales::falling_by_row: return 1 - down;
    default: return static_cast<double>(random.between(0, kBinades)) / kBinades;
  }
}

}  // namespace

Rows sample_rows(const Problem& problem, Scales scales) {
  constexpr std::array kNames{"even scales",          "scales rising along rows", "scales falling along rows",
                              "scales rising by row", "scales falling by row",    "ragged scales"};
  Rows rows{kNames.at(static_cast<std::size_t>(scales)),
            quantjit::sample_weights(problem.format, base_seed(), distinct_weights(problem))};
  if (scales == Scales::even) return rows;

  const qj_format_info& format = quantjit::format_by_id(problem.format);
  const Reals& reals = reals_of(format);
  const std::int64_t blocks = problem.k / format.block_weights;
  const std::int64_t count = distinct_weights(problem) / problem.k;
  Random random(base_seed());
  std::byte* block = rows.bytes.data();
  for (std::int64_t row = 0; row < count; ++row) {
    for (std::int64_t i = 0; i < blocks; ++i, block += format.block_bytes) {
      const double along = static_cast<double>(i) / static_cast<double>(std::max<std::int64_t>(blocks - 1, 1));
      const double down = static_cast<double>(row) / static_cast<double>(count);
      const int binade = kLowestBinade + static_cast<int>(kBinades * height(scales, along, down, random));
      const bool is_zero = row % 13 == 5 || (row % 13 == 7 && along < 0.5) || (row % 13 == 9 && along > 0.5);
      reals.multiply(block, is_zero ? 0 : std::ldexp(1.0F, binade));
    }
  }
  return rows;
}

Rows lopsided_rows(const Problem& problem, std::int64_t count, float factor) {
  const qj_format_info& format = quantjit::format_by_id(problem.format);
  Rows rows = sample_rows(problem);
  rows.name = "lopsided rows";
  for (std::int64_t first = 0; first < distinct_weights(problem); first += format.block_weights)
    if (first % problem.k < count)
      reals_of(format).multiply(&rows.bytes[first / format.block_weights * format.block_bytes], factor);
  return rows;
}

Rows constant_rows(const Problem& problem, float value) {
  // Some byte, repeated over a block's integers, makes all its weights equal. The least leaves the scale most precise.
  const qj_format_info& format = quantjit::format_by_id(problem.format);
  const Reals& reals = reals_of(format);
  Bytes best;
  float least = INFINITY;
  for (int byte = 0; byte < 256; ++byte) {
    Bytes block(format.block_bytes, static_cast<std::byte>(byte));
    for (const int offset : reals.offsets) store(reals.type, &block[offset], offset == reals.offsets[0] ? 1 : 0);
    const auto [low, high] = std::ranges::minmax(decode_block(format, block));
    if (low == high && low != 0 && std::abs(low) < std::abs(least)) best = block, least = low;
  }
  if (best.empty()) throw std::logic_error(fmt::format("found no constant block of {}", format.name));
  reals.multiply(best.data(), value / least);

  Rows rows{fmt::format("all weights {}", value), {}};
  for (std::int64_t k = 0; k < problem.k; k += format.block_weights)
    rows.bytes.insert(rows.bytes.end(), best.begin(), best.end());
  return rows;
}

Rows arbitrary_rows(const Problem& problem) {
  Rows rows{"arbitrary bits", Bytes(quantjit::weight_bytes(problem.format, distinct_weights(problem)))};
  Random random(base_seed());
  for (std::byte& byte : rows.bytes) byte = static_cast<std::byte>(random.bits());
  return rows;
}

Weights::Weights(const Prepared& prepared, const Rows& rows)
    : prepared_(prepared),
      name_(rows.name),
      unpacked_(quantjit::weight_bytes(prepared.problem.format, prepared.problem.k * prepared.problem.n)),
      memory_(unpacked_) {
  const qj_format_info& format = quantjit::format_by_id(prepared.problem.format);
  values_ = quantjit::reference_decode(format.id, rows.bytes.data(),
                                       std::ssize(rows.bytes) / format.block_bytes * format.block_weights);
  unpacked_.repeat(rows.bytes);
  if (prepared.problem.layout == QJ_PACKED) {
    memory_ = Memory(prepared.packer.packed_bytes(), kPoison);
    prepared.packer.pack(unpacked_.data(), memory_.data());
  }
  std::byte first{};
  device().copy(&first, memory_.data(), 1);  // waits, so that launches may declare the weights constant
}

}  // namespace qj::test
