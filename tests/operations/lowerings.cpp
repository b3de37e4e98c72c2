// Every code and every scale of 8 bits, through the decoders that matmuls use.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "operations/expect.hpp"
#include "operations/harness/mxfp8.hpp"
#include "operations/harness/selection.hpp"

namespace qj::test {
namespace {

constexpr int kBlockWeights = 32;  // of Q8_0 and MXFP4

/// Rounded to the 11 bits of an f16. A row's gain keeps the product from overflowing.
float f16_product(float scale, int code) {
  const float exact = scale * static_cast<float>(code);
  return std::abs(exact) < 256 ? rounded(QJ_F16, exact) : 256 * rounded(QJ_F16, exact / 256);
}

/// Q8_0 blocks of every code, with each of `count` scales from the f16 with bits `first` on.
Rows every_code(int first, int count) {
  Rows rows{"every code", {}};
  for (int scale = first; scale < first + count; ++scale) {
    for (int code = 0; code < 256; ++code) {
      if (code % kBlockWeights == 0)
        rows.bytes.insert(rows.bytes.end(), {static_cast<std::byte>(scale), static_cast<std::byte>(scale >> 8)});
      rows.bytes.push_back(static_cast<std::byte>(code));
    }
  }
  return rows;
}

TEST_CASE("Every 8-bit code times every finite scale is the correctly rounded f16", "[lowerings]") {
  constexpr int kScalesAtOnce = 1024;
  constexpr std::int64_t kK = 64;
  constexpr std::int64_t kN = kScalesAtOnce * 256 / kK;
  const Problem problem{.format = format_id("Q8_0"), .k = kK, .n = kN};
  std::vector<Problem> problems = on_every_path(problem, kK, {QJ_PACKED});
  // The others multiply bare codes, or round their sums.
  std::erase_if(problems,
                [](const Problem& one) { return one.plan.starts_with("decode") || !one.plan.ends_with("with=f16"); });

  for (const Prepared& prepared : prepare(problems)) {
    INFO(describe(prepared.problem));
    const Matrix identity(QJ_F32, kK, kK, Spacing::dense);
    identity.write([](std::int64_t token, std::int64_t k) { return token == k ? 1.0F : 0.0F; }, kK);
    const Memory y(kK * kN * sizeof(float));
    const Memory workspace(prepared.kernel.workspace_bytes(kK));
    int checked = 0;
    int wrong = 0;
    for (int first = 0; first < 1 << 16; first += kScalesAtOnce) {
      if ((first & 0x7c00) == 0x7c00) continue;
      const Rows rows = every_code(first, kScalesAtOnce);
      const Weights weights(prepared, rows);
      prepared.kernel.matmul({.weights = weights.memory().data(),
                              .x = identity.data(),
                              .y = y.data(),
                              .tokens = kK,
                              .workspace = workspace.data(),
                              .workspace_bytes = workspace.size()});
      const Bytes found = y.read();
      for (std::int64_t i = 0; i < kK * kN; ++i, ++checked) {
        const float scale = load(QJ_F16, rows.bytes.data() + i / kBlockWeights * (kBlockWeights + 2));
        const float weight = load(QJ_F32, &found[(i % kK * kN + i / kK) * sizeof(float)]);
        wrong += weight == f16_product(scale, static_cast<std::int8_t>(i)) ? 0 : 1;
      }
    }
    CHECK(checked == 256 * 63488);
    CHECK(wrong == 0);
  }
}

/// Sample rows, with the `scales` bytes that open each block set to scale_of(row, block).
template <class ScaleOf>
Rows with_scales(const Problem& problem, int scales, ScaleOf scale_of) {
  const qj_format_info& format = quantjit::format_by_id(problem.format);
  const std::int64_t blocks = problem.k / format.block_weights;
  Rows rows{"chosen scales", quantjit::sample_weights(problem.format, base_seed(), problem.k * problem.n)};
  for (std::int64_t i = 0; i < problem.n * blocks; ++i)
    std::memset(&rows.bytes[i * format.block_bytes], static_cast<int>(scale_of(i / blocks, i % blocks)), scales);
  return rows;
}

Activations tokens_times(const Problem& problem, std::int64_t tokens, float factor) {
  Activations x = sample_activations(problem, tokens);
  for (float& value : x) value *= factor;
  return x;
}

TEST_CASE("E8M0 scales keep their accuracy over all of f32's range", "[lowerings][range]") {
  constexpr int kRows = 64;
  constexpr int kBlockBytes = 17;
  for (const Prepared& prepared : prepare(on_every_path({format_id("MXFP4")}, 1024, kRows))) {
    const Problem& problem = prepared.problem;
    // From the least exponent up to where a row's magnitudes would add up to more than f32 holds.
    for (const int first : {0, 60, 120, 174}) {
      INFO("exponents from " << first);
      const auto exponent = [&](std::int64_t row, std::int64_t block) { return first + row + block / 11; };
      const Weights weights(prepared, with_scales(problem, 1, exponent));
      expect_right(Trial(weights, {.tokens = 5}, tokens_times(problem, 5, std::ldexp(1.0F, 96 - first))));
    }
    // The greatest exponents, in rows whose one weight is the least code.
    Rows rows{"one huge weight", Bytes(quantjit::weight_bytes(problem.format, problem.k * kRows))};
    for (int row = 0; row < kRows; ++row) {
      std::byte* const block = &rows.bytes[(row * problem.k / kBlockWeights + row / 2) * kBlockBytes];
      block[0] = static_cast<std::byte>(255 - row / 8);
      block[1 + row % 16] = std::byte{1};
    }
    const Weights weights(prepared, rows);
    Activations x(2 * problem.k, 0x1p-100F);
    expect_right(Trial(weights, {.tokens = 2}, x));
  }
}

TEST_CASE("Every UE4M3 scale is multiplied at its value", "[lowerings]") {
  for (const Prepared& prepared : prepare(on_every_path({format_id("NVFP4")}, 1024, 256))) {
    const Rows rows = with_scales(prepared.problem, 4, [](std::int64_t row, std::int64_t /*block*/) { return row; });
    expect_right(Trial(Weights(prepared, rows), {.tokens = 5}));
  }
}

constexpr int kScaledBytes = kBlockWeights + 1;  // of a block of MXFP8

/// Row r has the scales from r down to r - 3, and every finite code. The last rows have only the least codes, so that
/// their magnitudes have a finite sum.
Rows every_fp8_code(std::int64_t k) {
  Rows rows{"every code and scale", {}};
  for (int row = 0; row < 255; ++row) {
    for (int i = 0; i < k; ++i) {
      const int code = (i + row) % 256;
      rows.bytes.push_back(static_cast<std::byte>(row > 240 || code % 128 > kLargestCode ? code & 0x81 : code));
      if (i % kBlockWeights == kBlockWeights - 1)
        rows.bytes.push_back(static_cast<std::byte>(std::max(row - i / kBlockWeights % 4, 0)));
    }
  }
  return rows;
}

TEST_CASE("Every E4M3 code is multiplied at its value, under every finite scale", "[lowerings][range]") {
  constexpr std::int64_t kK = 256;
  constexpr std::int64_t kN = 255;
  const Rows rows = every_fp8_code(kK);
  const Matrix identity(QJ_F32, kK, kK, Spacing::dense);
  identity.write([](std::int64_t token, std::int64_t k) { return token == k ? 1.0F : 0.0F; }, kK);
  for (const Prepared& prepared : prepare(on_every_path({QJ_MATMUL, QJ_FORMAT_MXFP8, kK, kN}, kK))) {
    INFO(describe(prepared.problem));
    const Weights weights(prepared, rows);
    const Matrix y(QJ_F32, kK, kN, Spacing::dense);
    const Memory workspace(prepared.kernel.workspace_bytes(kK));
    prepared.kernel.matmul({.weights = weights.memory().data(),
                            .x = identity.data(),
                            .y = y.data(),
                            .tokens = kK,
                            .workspace = workspace.data(),
                            .workspace_bytes = workspace.size(),
                            .weight_scales = weights.scales().data()});
    const std::vector<float> found = y.read().values;
    std::vector<std::int64_t> wrong_rows;
    for (std::int64_t i = 0; i < kK * kN; ++i) {
      const std::byte* const block = &rows.bytes[i / kBlockWeights * kScaledBytes];
      const double wanted = std::ldexp(value_of_code(std::to_integer<int>(block[i % kBlockWeights])),
                                       std::to_integer<int>(block[kBlockWeights]) - 127);
      if (found[i % kK * kN + i / kK] != wanted && (wrong_rows.empty() || wrong_rows.back() != i / kK))
        wrong_rows.push_back(i / kK);
    }
    CAPTURE(wrong_rows);
    CHECK(wrong_rows.empty());
  }
}

TEST_CASE("An MXFP8 code or scale that is not finite spoils its own row alone", "[lowerings][range]") {
  constexpr std::int64_t kK = 416;  // so the last tile, and the last four scales, are partly padding
  constexpr std::int64_t kN = 150;
  constexpr std::int64_t kTokens = 3;
  constexpr std::int64_t kRowBytes = kK / kBlockWeights * kScaledBytes;
  std::vector<Problem> problems = on_every_path({QJ_MATMUL, QJ_FORMAT_MXFP8, kK, kN}, kTokens);
  for (std::size_t i = 0; i < problems.size(); ++i) problems[i].weight_scales = kScaleLayouts.at(i % 2);
  for (const Prepared& prepared : prepare(problems)) {
    INFO(describe(prepared.problem));
    Rows rows = sample_rows(prepared.problem);
    const Weights clean(prepared, rows);
    const Trial before(clean, {.tokens = kTokens});
    expect_right(before);
    const std::vector<float> wanted = before.y().read().values;

    // Every third row has one such byte, wherever in a block. Each scale's codes are small enough to be finite by it.
    for (std::int64_t row = 0; row < kN; row += 3) {
      std::byte* const block = &rows.bytes[row * kRowBytes + row % 13 * kScaledBytes];
      if (row % 4 == 0) std::fill_n(block, kBlockWeights, std::byte{1});
      block[row % 4 == 0 ? kBlockWeights : row / 3 % kBlockWeights] = row % 4 == 1 ? std::byte{0x7F} : std::byte{0xFF};
    }
    const Weights spoiled(prepared, rows);
    const Trial after(spoiled, {.tokens = kTokens});
    after.launch();
    const std::vector<float> found = after.y().read().values;
    int wrong = 0;
    for (std::int64_t i = 0; i < kTokens * kN; ++i)
      wrong += (i % kN % 3 == 0 ? !std::isfinite(found[i]) : found[i] == wanted[i]) ? 0 : 1;
    CHECK(wrong == 0);
  }
}

}  // namespace
}  // namespace qj::test
