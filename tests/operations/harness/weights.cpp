#include "operations/harness/weights.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "codegen/field_access.hpp"
#include "codegen/floats.hpp"
#include "codegen/scales_apart.hpp"
#include "operations/harness/mxfp8.hpp"

namespace qj::test {
namespace {

constexpr std::int64_t kPeriod = 251;
constexpr int kBinades = 24;

std::int64_t distinct_weights(const Problem& problem) { return std::min(problem.n, kPeriod) * problem.k; }

/// The floats in a block that its weights are proportional to.
class Reals {
 public:
  explicit Reals(const Format& format) {
    const auto add = [&](const Float& real) { fields_.emplace_back(format.field(real.field), real.type); };
    add(format.scale ? format.scale->real : std::get<Float>(format.code));
    if (format.minimum) add(format.minimum->real);
  }

  /// Saturates an 8-bit type, and E8M0 has no zero: it takes its least value.
  void multiply(std::byte* block, float factor) const {
    auto* const bytes = reinterpret_cast<std::uint8_t*>(block);
    for (const auto& [access, type] : fields_)
      for (int i = 0; i < access.count(); ++i)
        access.write(bytes, i, to_bits(type, from_bits(type, access.read(bytes, i)) * factor));
  }

  /// A factor that takes a sample's scale from the subnormals of f16, or of UE4M3, at 0, to near its top at 1.
  [[nodiscard]] float factor(double height) const {
    const auto [low, high] = fields_.front().second == FloatType::ue4m3 ? Range{-2, 15} : Range{-6, kBinades - 6};
    return std::ldexp(1.0F, low + static_cast<int>((high - low) * height));
  }

 private:
  std::vector<std::pair<FieldAccess, FloatType>> fields_;
};

void fill(const Format& format, const std::string& field, Bytes& block, std::uint32_t raw) {
  FieldAccess(format.field(field)).fill(reinterpret_cast<std::uint8_t*>(block.data()), raw);
}

/// The block of equal weights that comes nearest to `value`, of those whose fields each repeat one raw value.
Bytes constant_block(const Format& format, float value) {
  Bytes block(format.block_bytes);
  const Float& real = format.scale ? format.scale->real : std::get<Float>(format.code);
  fill(format, real.field, block, to_bits(real.type, 1));
  const Reals reals(format);
  if (!format.scale) {
    reals.multiply(block.data(), value);
    return block;
  }
  if (const std::optional<Int>& integer = format.scale->integer)  // becomes 1
    fill(format, integer->field, block, (1 - integer->plus) / integer->times);

  const auto extremes = [&](const Bytes& bytes) {
    return std::ranges::minmax(quantjit::reference_decode(format.id, bytes.data(), format.block_weights));
  };
  Bytes best;
  std::pair<float, float> least{INFINITY, 0};  // the error, and then the code: a small one keeps the scale normal
  for (std::uint32_t raw = 0; raw < 1U << format.field(code_field(format)).width(); ++raw) {
    fill(format, code_field(format), block, raw);
    const auto [low, high] = extremes(block);
    if (low != high || low == 0) continue;
    Bytes scaled = block;
    reals.multiply(scaled.data(), value / low);
    const std::pair merit{std::abs(extremes(scaled).min - value), std::abs(low)};
    if (merit < least) best = scaled, least = merit;
  }
  if (best.empty()) throw std::logic_error(fmt::format("found no constant block of {}", format.name));
  return best;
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

Bytes sample_blocks(const Format& format, std::int64_t count) {
  const Bytes stored = quantjit::sample_weights(format.id, base_seed(), count);
  Bytes blocks(stored.size());
  for (std::int64_t i = 0; i < count / format.block_weights; ++i)
    StoredBlocks(format, stored.data(), count).read(i, &blocks[i * format.block_bytes]);
  return blocks;
}

/// Those of all the problem's rows, from the linear ones of the distinct rows. Each expert has a whole array.
Bytes arranged_scales(const Problem& problem, std::span<const std::byte> distinct) {
  const std::int64_t columns = problem.k / kBlock;
  const std::int64_t rows = problem.n / std::max(problem.experts, 1);
  const std::int64_t each = scale_bytes(problem.weight_scales, columns, rows);
  const std::size_t bytes = problem.n / rows * each;
  Bytes scales(on_gpu() ? bytes : aligned_size(bytes), kPoison);  // the CPU's memory is placed by its end
  for (std::int64_t i = 0; i < problem.n * columns; ++i) {
    const std::int64_t row = i / columns;
    scales[row / rows * each + scale_offset(problem.weight_scales, columns, row % rows, i % columns)] =
        distinct[i % distinct.size()];
  }
  return scales;
}

}  // namespace

Rows sample_rows(const Problem& problem, Scales scales) {
  constexpr std::array kNames{"even scales",          "scales rising along rows", "scales falling along rows",
                              "scales rising by row", "scales falling by row",    "ragged scales"};
  const Format& format = *find_format(problem.format);
  Rows rows{kNames.at(static_cast<std::size_t>(scales)), sample_blocks(format, distinct_weights(problem))};
  if (scales == Scales::even) return rows;

  const Reals reals(format);
  const std::int64_t blocks = problem.k / format.block_weights;
  const std::int64_t count = distinct_weights(problem) / problem.k;
  Random random(base_seed());
  std::byte* block = rows.bytes.data();
  for (std::int64_t row = 0; row < count; ++row) {
    for (std::int64_t i = 0; i < blocks; ++i, block += format.block_bytes) {
      const double along = static_cast<double>(i) / static_cast<double>(std::max<std::int64_t>(blocks - 1, 1));
      const double down = static_cast<double>(row) / static_cast<double>(count);
      const float factor = reals.factor(height(scales, along, down, random));
      const bool is_zero = row % 13 == 5 || (row % 13 == 7 && along < 0.5) || (row % 13 == 9 && along > 0.5);
      reals.multiply(block, is_zero ? 0 : factor);
    }
  }
  return rows;
}

Rows lopsided_rows(const Problem& problem, std::int64_t count, float factor) {
  const Format& format = *find_format(problem.format);
  const Reals reals(format);
  Rows rows = sample_rows(problem);
  rows.name = "lopsided rows";
  for (std::int64_t first = 0; first < distinct_weights(problem); first += format.block_weights)
    if (first % problem.k < count)
      reals.multiply(&rows.bytes[first / format.block_weights * format.block_bytes], factor);
  return rows;
}

Rows constant_rows(const Problem& problem, float value) {
  const Format& format = *find_format(problem.format);
  const Bytes block = constant_block(format, value);
  Rows rows{fmt::format("all weights {}", value), {}};
  for (std::int64_t k = 0; k < problem.k; k += format.block_weights)
    rows.bytes.insert(rows.bytes.end(), block.begin(), block.end());
  return rows;
}

Rows arbitrary_rows(const Problem& problem) {
  Rows rows{"arbitrary bits", Bytes(quantjit::weight_bytes(problem.format, distinct_weights(problem)))};
  Random random(base_seed());
  for (std::byte& byte : rows.bytes) byte = static_cast<std::byte>(random.bits());
  return rows;
}

Problem in_some_order(Problem problem) {
  if (problem.format == QJ_FORMAT_MXFP8 || packing_of(problem, true).format == QJ_FORMAT_MXFP8)
    problem.weight_scales = Random(base_seed() ^ problem.k << 8 ^ problem.n << 32).among(kScaleLayouts);
  return problem;
}

Weights::Weights(const Prepared& prepared, const Rows& rows) : prepared_(prepared), name_(rows.name) {
  const Problem& problem = prepared.problem;
  const Format& format = *find_format(problem.format);
  const std::int64_t count = std::ssize(rows.bytes) / format.block_bytes * format.block_weights;
  Bytes stored(rows.bytes.size());
  for (std::int64_t i = 0; i < count / format.block_weights; ++i)
    StoredBlocks(format, stored.data(), count).write(i, &rows.bytes[i * format.block_bytes]);
  values_ = quantjit::reference_decode(format.id, stored.data(), count);

  const auto in_line = static_cast<std::size_t>(format.bytes_in_line(count));
  unpacked_ = Memory(format.bytes_in_line(problem.k * problem.n));
  unpacked_.repeat(std::span(stored).first(in_line));
  if (format.scales_apart) unpacked_scales_ = Memory(arranged_scales(problem, std::span(stored).subspan(in_line)));
  if (problem.layout == QJ_PACKED) {
    memory_ = Memory(prepared.packer.packed_bytes(), kPoison);
    prepared.packer.pack_with_scales(unpacked_.data(), unpacked_scales_.data(), memory_.data());
  } else {
    memory_ = unpacked_;
    scales_ = unpacked_scales_;
  }
  std::byte first{};
  device().copy(&first, memory_.data(), 1);  // waits, so that launches may declare the weights constant
}

}  // namespace qj::test
