// Pack, unpack and dequantize, which are exact on any bits, and the decoding of any bits for integer arithmetic.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "operations/expect.hpp"
#include "operations/harness/selection.hpp"

namespace qj::test {
namespace {

/// Shapes with partial tiles in both directions, and one that is smaller than a tile.
Problem shaped(Problem problem, std::size_t shape) {
  const std::int64_t block = quantjit::format_by_id(problem.format).block_weights;
  problem.k = (std::array{703, 1, 2111}.at(shape % 3) + block - 1) / block * block;
  problem.n = std::array{33, 1, 272}.at(shape % 3);
  return in_some_order(problem);
}

/// Half of the bytes are those that make scales zero of either sign, subnormal, the largest, infinite or NaN.
Rows extreme_rows(const Problem& problem) {
  constexpr std::array kExtremes{0x00, 0x00, 0x01, 0x7b, 0x7c, 0x7f, 0x80, 0xfc, 0xfe, 0xff};
  Rows rows{"extreme bits", arbitrary_rows(problem).bytes};
  Random random(base_seed() + 1);
  for (std::byte& byte : rows.bytes)
    if (random.between(0, 1) == 0) byte = static_cast<std::byte>(kExtremes.at(random.bits() % kExtremes.size()));
  return rows;
}

/// A launch's multiplier, in the device's memory.
class Multiplier {
 public:
  explicit Multiplier(std::optional<float> value) : value_(value.value_or(1)) {
    if (value) memory_ = Memory(std::as_bytes(std::span(&value_, 1)));
  }

  [[nodiscard]] float value() const { return value_; }
  [[nodiscard]] const float* data() const { return reinterpret_cast<const float*>(memory_.data()); }

 private:
  float value_;
  Memory memory_;
};

/// Empty if each of `rows` has the reference's bits, or zeros if there is no such row. Any NaN equals any other.
std::string faults_of(const Matrix& y, const Weights& weights, const std::vector<std::int32_t>& rows,
                      float multiplier) {
  const Problem& problem = weights.prepared().problem;
  const Matrix::Contents contents = y.read();
  const float* got = contents.values.data();
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const bool exists = rows[i] >= 0 && rows[i] < problem.n;
    for (std::int64_t k = 0; k < problem.k; ++k, ++got) {
      const float wanted = exists ? rounded(problem.output, weights.row(rows[i])[k] * multiplier) : 0;
      if (std::bit_cast<std::uint32_t>(*got) == std::bit_cast<std::uint32_t>(wanted)) continue;
      if (std::isnan(*got) && std::isnan(wanted)) continue;
      return fmt::format("y[{}, {}], of row {}, is {} ({:a}), not {} ({:a})", i, k, rows[i], *got, *got, wanted,
                         wanted);
    }
  }
  return contents.stray_write;
}

void expect_all_rows(const Weights& weights, Spacing spacing, const Multiplier& multiplier) {
  const Problem& problem = weights.prepared().problem;
  INFO("all rows, " << weights.name() << ", y " << name_of(spacing) << ", times " << multiplier.value());
  const Matrix y(problem.output, problem.n, problem.k, spacing);
  weights.prepared().kernel.dequantize({.weights = weights.memory().data(),
                                        .y = y.data(),
                                        .y_stride = y.stride(),
                                        .multiplier = multiplier.data(),
                                        .weight_scales = weights.scales().data()});
  std::vector<std::int32_t> rows(problem.n);
  std::iota(rows.begin(), rows.end(), 0);
  expect_none(faults_of(y, weights, rows, multiplier.value()));
}

void expect_chosen_rows(const Weights& weights, Spacing spacing, const Multiplier& multiplier) {
  const Problem& problem = weights.prepared().problem;
  INFO("chosen rows, " << weights.name() << ", y " << name_of(spacing) << ", times " << multiplier.value());
  const auto n = static_cast<std::int32_t>(problem.n);
  const std::vector<std::int32_t> rows{n - 1, 0, n / 2, n / 2, -1, n, 8, INT32_MAX, INT32_MIN, n + 15, n / 3};
  const Memory indices(std::as_bytes(std::span(rows)));
  const Matrix y(problem.output, std::ssize(rows), problem.k, spacing);
  quantjit::DequantizeArgs args{.weights = weights.memory().data(),
                                .y = y.data(),
                                .y_stride = y.stride(),
                                .rows = reinterpret_cast<const std::int32_t*>(indices.data()),
                                .row_count = 0,
                                .multiplier = multiplier.data(),
                                .weight_scales = weights.scales().data()};
  weights.prepared().kernel.dequantize(args);
  CHECK((y.memory().read() == Bytes(y.memory().size(), kPoison)));
  args.row_count = std::ssize(rows);
  weights.prepared().kernel.dequantize(args);
  expect_none(faults_of(y, weights, rows, multiplier.value()));
}

void expect_round_trips(const std::vector<Problem>& problems) {
  for (const Prepared& prepared : prepare(problems)) {
    const Problem& problem = prepared.problem;
    INFO(describe(problem));
    const Weights weights(prepared, arbitrary_rows(problem));
    const Bytes original = weights.unpacked().read();
    const Memory restored(original.size(), kPoison);
    const Bytes scales = weights.unpacked_scales().read();
    const Memory restored_scales = scales.empty() ? Memory() : Memory(scales.size(), kPoison);
    prepared.kernel.unpack_with_scales(weights.memory().data(), restored.data(), restored_scales.data());
    CHECK((restored_scales.read() == scales));  // and their padding is still poison
    const Bytes bytes = restored.read();
    const auto first_difference = std::ranges::mismatch(bytes, original).in1 - bytes.begin();
    CHECK(first_difference == std::ssize(original));

    // A GPU pads to tiles of 16 rows by at most 256 weights, and adds an exponent to each row. The CPU pads only
    // what ends in scales that were apart.
    const std::int64_t rows = (problem.n + 15) / 16 * 16;
    const std::size_t padded = quantjit::weight_bytes(problem.format, (problem.k + 255) / 256 * 256 * rows) + 4 * rows;
    CHECK(weights.memory().size() >= original.size());
    const std::size_t whole = quantjit::weight_bytes(problem.format, problem.k * problem.n);
    CHECK(weights.memory().size() <= (on_gpu() ? padded : whole + (scales.empty() ? 0 : 15)));
  }
}

void expect_dequantized(const std::vector<Problem>& problems) {
  std::size_t turn = 0;
  for (const Prepared& prepared : prepare(problems)) {
    INFO(describe(prepared.problem));
    const Problem& problem = prepared.problem;
    for (const Rows& rows : {sample_rows(problem, Scales::ragged), arbitrary_rows(problem), extreme_rows(problem)}) {
      const Weights weights(prepared, rows);
      for (const std::optional<float> value : {std::optional<float>{}, std::optional{-0.37F}}) {
        const Multiplier multiplier(value);
        expect_all_rows(weights, kSpacings.at(turn++ % kSpacings.size()), multiplier);
        expect_chosen_rows(weights, kSpacings.at(turn++ % kSpacings.size()), multiplier);
      }
      ++turn;
    }
  }
}

TEST_CASE("A first pack, unpack and dequantize", "[conversions][smoke][sanitizer]") {
  const qj_format format = format_id("Q5_0");
  expect_round_trips({shaped({.operation = QJ_UNPACK, .format = format, .layout = QJ_PACKED}, 0)});
  expect_dequantized({shaped({.operation = QJ_DEQUANTIZE, .format = format, .layout = QJ_PACKED}, 0),
                      shaped({.operation = QJ_DEQUANTIZE, .format = format, .layout = QJ_UNPACKED}, 0)});
}

// Where there is tcgen05, the packed form is another.
TEST_CASE("Scales that are kept apart are packed from either order, and go back to it", "[conversions][smoke]") {
  for (const qj_scale_layout order : {QJ_SCALES_LINEAR, QJ_SCALES_128X4}) {
    Problem problem{QJ_UNPACK, QJ_FORMAT_MXFP8, 608, 133, QJ_PACKED};
    problem.weight_scales = order;
    expect_round_trips({problem});
    problem.operation = QJ_DEQUANTIZE;
    expect_dequantized({problem});
  }
}

TEST_CASE("Unpacking restores any bits, from a copy that is barely larger", "[conversions]") {
  std::vector<Problem> problems;
  for (const qj_format_info& format : quantjit::formats())
    for (int shape = 0; shape < by_effort(1, 3, 3); ++shape)
      problems.push_back(shaped({.operation = QJ_UNPACK, .format = format.id, .layout = QJ_PACKED}, shape));
  expect_round_trips(my_share(problems));
}

TEST_CASE("Dequantizing equals the reference bit for bit", "[conversions]") {
  const std::vector<qj_format_info> formats = quantjit::formats();
  // In emulation the types only take turns.
  const std::vector<int> levels{static_cast<int>(formats.size()), 2, by_effort(1, 3, 3), by_effort(1, 3, 3)};
  std::vector<Problem> problems;
  for (const Choice& choice : is_full() ? every_choice(levels) : pairwise(levels)) {
    const Problem problem{.operation = QJ_DEQUANTIZE,
                          .format = formats[choice[0]].id,
                          .layout = kLayouts.at(choice[1]),
                          .output = kTypes.at(levels[2] == 1 ? problems.size() % 3 : choice[2])};
    problems.push_back(shaped(problem, choice[3]));
  }
  expect_dequantized(my_share(problems));
}

/// Empty if y is the transpose of the weights, but for a few roundings of the largest of 32. Nothing is promised of a
/// row whose magnitudes have no finite sum, so most rows must have one.
std::string faults_of_transpose(const Matrix& y, const Weights& weights) {
  const Problem& problem = weights.prepared().problem;
  const std::vector<float> got = y.read().values;
  std::int64_t judged = 0;
  for (std::int64_t row = 0; row < problem.n; ++row) {
    const std::span<const float> wanted = weights.row(row);
    float total = 0;
    for (const float value : wanted) total += std::abs(value);
    if (!std::isfinite(total)) continue;
    ++judged;
    for (std::int64_t k = 0; k < problem.k; ++k) {
      const auto [low, high] = std::ranges::minmax(wanted.subspan(k / 32 * 32, 32));
      if (!(std::abs(got[k * problem.n + row] - wanted[k]) <= std::max({-low, high, 0x1p-126F}) * 0x1p-19F))
        return fmt::format("w[{}, {}] is {:a}, not {:a}", row, k, got[k * problem.n + row], wanted[k]);
    }
  }
  return 2 * judged < problem.n ? "too few rows are finite" : "";
}

TEST_CASE("Integer arithmetic sees each weight at its value, whatever its bits", "[conversions]") {
  constexpr std::int64_t kK = 256;
  constexpr std::int64_t kN = 48;
  std::vector<Problem> problems = on_every_path(all_formats(), kK, kN);
  // The dp4a family has the MMA's decoder.
  std::erase_if(problems, [](const Problem& problem) {
    return problem.plan.find("with=int8") == std::string::npos || problem.plan.starts_with("dp4a");
  });
  // Rounding to int8 leaves a token that has a single one as it is.
  const Matrix identity(QJ_F32, kK, kK, Spacing::dense);
  identity.write([](std::int64_t token, std::int64_t k) { return token == k ? 1.0F : 0.0F; }, kK);
  for (const Prepared& prepared : prepare(problems)) {
    INFO(describe(prepared.problem));
    const Weights weights(prepared, arbitrary_rows(prepared.problem));
    const Matrix y(QJ_F32, kK, kN, Spacing::dense);
    const Memory workspace(prepared.kernel.workspace_bytes(kK));
    prepared.kernel.matmul({.weights = weights.memory().data(),
                            .x = identity.data(),
                            .y = y.data(),
                            .tokens = kK,
                            .workspace = workspace.data(),
                            .workspace_bytes = workspace.size()});
    expect_none(faults_of_transpose(y, weights));
  }
}

TEST_CASE("Rows beyond 32-bit offsets are dequantized", "[conversions][large]") {
  if (is_emulated() || (!on_gpu() && !is_full())) QJ_SKIP("takes 13 GB, so it runs on a GPU or in a full run");
  for (const Prepared& prepared : prepare({{QJ_DEQUANTIZE, format_id("F16"), 12288, 256000, QJ_PACKED},
                                           {QJ_DEQUANTIZE, format_id("F16"), 12288, 256000, QJ_UNPACKED}})) {
    INFO(describe(prepared.problem));
    expect_chosen_rows(Weights(prepared), Spacing::dense, Multiplier({}));
  }
}

}  // namespace
}  // namespace qj::test
