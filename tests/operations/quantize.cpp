// Activations to MXFP8, bit for bit as the definition has it.
#include <fmt/format.h>

#include <limits>

#include "operations/expect.hpp"
#include "operations/harness/selection.hpp"

namespace qj::test {
namespace {

using Block = std::array<float, kBlock>;

Problem quantizing(qj_type input, std::int64_t k, qj_scale_layout layout) {
  return {.operation = QJ_QUANTIZE, .k = k, .input = input, .output = QJ_MXFP8, .output_scales = layout};
}

float from_bits(qj_type type, std::uint32_t bits) { return load(type, reinterpret_cast<const std::byte*>(&bits)); }

/// So many values of the type farther from zero.
float beside(qj_type type, double value, int steps) {
  std::uint32_t bits = 0;
  store(type, reinterpret_cast<std::byte*>(&bits), static_cast<float>(value));
  return from_bits(type, bits + steps);
}

/// With a peak of 448 times 2^binade in each: every tie between two codes, and its neighbours.
void add_ties(std::vector<float>& values, qj_type type, int binade) {
  for (int code = 0; code < kLargestCode; ++code) {
    const double tie = std::ldexp((value_of_code(code) + value_of_code(code + 1)) / 2, binade);
    for (const int steps : {-1, 0, 1}) {
      if (values.size() % kBlock == 0) values.push_back(std::ldexp(448.0F, binade));
      values.push_back(beside(type, code % 3 == 0 ? -tie : tie, steps));
    }
  }
  values.resize((values.size() / kBlock + 1) * kBlock);
}

std::vector<float> hard_values(qj_type type) {
  Random random(base_seed());
  std::vector<float> values;
  // The peak is anywhere in its block, and of either sign.
  const auto add_under = [&](float peak) {
    const float size = std::isfinite(peak) ? peak : 1;
    for (int i = 0; i < kBlock; ++i) values.push_back(std::ldexp(size / 4 * random.bell(), -i % 16));
    *(values.end() - random.between(1, kBlock)) = random.between(0, 1) == 1 ? peak : -peak;
  };
  const auto [least, most] = type == QJ_F16 ? std::pair{-30, 7} : std::pair{-139, 119};
  for (int binade = least; binade <= most; ++binade)
    for (const int steps : {-1, 0, 1}) add_under(beside(type, std::ldexp(448.0, binade), steps));
  for (const int binade : {type == QJ_F16 ? -14 : -127, -3, 0, most}) add_ties(values, type, binade);

  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  for (const float special : {0.0F, -0.0F, from_bits(type, 1), beside(type, kInfinity, -1), kInfinity, kNan, -kNan}) {
    add_under(special);
    values.insert(values.end(), kBlock, special);
  }
  add_under(kInfinity);
  values.back() = values[values.size() - 9] = kNan;
  for (int i = 0; i < 64 * kBlock; ++i) values.push_back(from_bits(type, random.bits()));
  return values;
}

/// `values` fill the rows, and are repeated to the end of the last.
void expect_exact(const Prepared& prepared, std::vector<float> values, Spacing x_spacing, Spacing y_spacing) {
  const Problem& problem = prepared.problem;
  const std::int64_t tokens = (std::ssize(values) + problem.k - 1) / problem.k;
  for (std::size_t i = 0; std::ssize(values) < tokens * problem.k; ++i) values.push_back(values[i]);
  INFO(describe(problem) << tokens << " tokens, x " << name_of(x_spacing) << ", y " << name_of(y_spacing));
  const Matrix x(problem.input, tokens, problem.k, x_spacing);
  const Matrix y(QJ_MXFP8, tokens, problem.k, y_spacing, problem.output_scales);
  values = x.assign(values);
  prepared.kernel.quantize({x.data(), y.data(), y.scales().data(), tokens, x.stride(), y.stride()});

  const Matrix::Contents got = y.read();
  std::string faults = got.stray_write;
  for (std::size_t i = 0; i < got.blocks.size() && faults.empty(); ++i) {
    const std::span<const float, kBlock> block(&values[i * kBlock], kBlock);
    if (const ScaledBlock wanted = quantized(block); got.blocks[i] != wanted)
      faults = fmt::format("block {} is {:a}\nand gave {} * {:02x}\n     not {} * {:02x}", i, fmt::join(block, " "),
                           got.blocks[i].scale, fmt::join(got.blocks[i].codes, " "), wanted.scale,
                           fmt::join(wanted.codes, " "));
  }
  expect_none(faults);
}

TEST_CASE("The reference quantizer has the stated values", "[mxfp8][quantize]") {
  CHECK(quantized(Block{}) == ScaledBlock{0, {}});
  CHECK(quantized(Block{448, -1, 17, 19, 0x1p-9F, 0x1p-10F}) == ScaledBlock{127, {0x7E, 0xB8, 0x58, 0x5A, 1, 0}});
  CHECK(quantized(Block{449, NAN}) == ScaledBlock{128, {0x76, 0x7F}});
  CHECK(quantized(Block{-INFINITY, 1}) == ScaledBlock{254, {0xFE, 0}});
  CHECK(scale_offset(QJ_SCALES_128X4, 5, 128 + 64 + 3, 4) == 3 * 512 + 3 * 16 + 2 * 4);
}

TEST_CASE("The size of scales", "[mxfp8][quantize]") {
  for (const qj_scale_layout layout : kScaleLayouts)
    for (const std::int64_t rows : {0, 1, 128, 129, 1 << 24})
      for (const std::int64_t columns : {1, 4, 5, 1 << 19})
        CHECK(
            std::cmp_equal(quantjit::scale_bytes(layout, rows, columns * kBlock), scale_bytes(layout, columns, rows)));
}

TEST_CASE("Quantizing is exact for every type and layout", "[mxfp8][quantize]") {
  std::vector<Problem> problems;
  for (const Choice& choice : every_choice({3, 2})) {
    const std::int64_t k = std::array{32, 160, 8224}.at((choice[0] + choice[1]) % 3);
    problems.push_back(quantizing(kTypes.at(choice[0]), k, kScaleLayouts.at(choice[1])));
  }
  for (const Prepared& prepared : prepare(my_share(problems))) {
    const qj_type type = prepared.problem.input;
    const std::vector<float> values = hard_values(type);
    for (const Spacing x : kSpacings)
      for (const Spacing y : is_emulated() ? std::vector{x} : std::vector(kSpacings.begin(), kSpacings.end()))
        expect_exact(prepared, values, x, y);
    if (type == QJ_F32) continue;
    std::vector<float> every(1 << 16);
    // An odd step meets them all, and this one puts a few binades in each block.
    for (std::uint32_t i = 0; i < every.size(); ++i) every[i] = from_bits(type, i * 37);
    expect_exact(prepared, every, Spacing::dense, Spacing::odd);
  }
}

TEST_CASE("Quantizing writes no row past the last", "[mxfp8][quantize][sanitizer]") {
  Random random(base_seed());
  for (const Prepared& prepared : prepare({quantizing(QJ_BF16, 96, QJ_SCALES_128X4)})) {
    prepared.kernel.quantize({});
    for (const int tokens : {1, 33, 128, 129}) {
      std::vector<float> values(tokens * prepared.problem.k);
      for (float& value : values) value = std::ldexp(random.bell(), static_cast<int>(random.between(-9, 9)));
      expect_exact(prepared, values, kSpacings.at(tokens % 3), kSpacings.at(tokens % 3));
    }
  }
}

}  // namespace
}  // namespace qj::test
