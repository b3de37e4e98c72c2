// The command's parts on their own: readers on damaged bytes, text, and whether `check` notices a wrong result.
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "tools/files/gguf.hpp"
#include "tools/files/npy.hpp"
#include "tools/floats.hpp"
#include "tools/text.hpp"
#include "tools/workload/operands.hpp"
#include "tools/workload/reference.hpp"

namespace qj::tools {
namespace {

using test::says;

std::span<const std::byte> bytes_in(std::string_view text) { return std::as_bytes(std::span(text)); }

/// Its last tensor ends the file, with no padding after it.
std::string small_gguf() {
  const std::vector<std::byte> blocks(2 * 34, std::byte{1});
  const std::vector<std::byte> floats(8 * sizeof(float), std::byte{2});
  const std::vector<Tensor> tensors{{"a", quantjit::format_by_name("Q8_0").id, {32, 2}, blocks},
                                    {"b", quantjit::format_by_name("F32").id, {8}, floats}};
  return serialize_gguf("test", tensors);
}

std::string npy_file(const std::string& header, std::size_t data_bytes) {
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(header.size()) + '\0' + header +
         std::string(data_bytes, '\0');
}

std::string small_npy() { return npy_file("{'descr': '<f4', 'fortran_order': True, 'shape': (2, 3), }\n", 24); }

/// Calls `read` on many seeded corruptions of the file, and returns how many it refused.
template <class Read>
int count_refusals(const std::string& file, int trials, Read read) {
  std::mt19937 random(7);
  int refused = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::string damaged = file;
    for (int i = 0; i <= trial % 3; ++i) damaged[random() % damaged.size()] = static_cast<char>(random());
    try {
      read(bytes_in(damaged));
    } catch (const std::runtime_error&) {
      ++refused;
    }
  }
  return refused;
}

TEST_CASE("a file cut off anywhere is refused as cut off") {
  const std::string gguf = small_gguf();
  const std::string npy = small_npy();
  REQUIRE(parse_gguf(bytes_in(gguf)).tensors.size() == 2);
  REQUIRE(NpyArray(bytes_in(npy)).shape() == std::vector<std::int64_t>{2, 3});
  for (std::size_t size = std::strlen("GGUF"); size < gguf.size(); ++size)
    REQUIRE_THROWS_WITH(parse_gguf(bytes_in(gguf).first(size)), says("cut off"));
  for (std::size_t size = std::strlen("?NUMPY"); size < npy.size(); ++size)
    REQUIRE_THROWS_WITH(NpyArray(bytes_in(npy).first(size)), says("cut off"));
}

TEST_CASE("a damaged file is refused, or is read within its bounds") {
  constexpr int kTrials = 5000;
  const int gguf_refusals = count_refusals(small_gguf(), kTrials, [](std::span<const std::byte> file) {
    for (const Tensor& tensor : parse_gguf(file).tensors) {
      if (tensor.data.empty()) continue;
      const auto offset = static_cast<std::size_t>(tensor.data.data() - file.data());
      REQUIRE((offset <= file.size() && tensor.data.size() <= file.size() - offset));
    }
  });
  const int npy_refusals = count_refusals(small_npy(), kTrials, [](std::span<const std::byte> file) {
    const std::vector<std::int64_t> shape = NpyArray(file).shape();
    REQUIRE(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()) * 2 <= 24);
  });
  CHECK(gguf_refusals > kTrials / 10);
  CHECK(npy_refusals > kTrials / 10);
}

TEST_CASE(".npy headers from other writers read alike") {
  const std::string header = GENERATE("{'descr':'<f4','fortran_order':False,'shape':(2,3)}",
                                      R"({"shape": (2, 3,), "descr": "=f4", "fortran_order": False})",
                                      "{'descr': 'f4', 'fortran_order': False, 'shape': (2L, 3L), }   \n");
  CHECK(NpyArray(bytes_in(npy_file(header, 24))).shape() == std::vector<std::int64_t>{2, 3});
}

TEST_CASE("every f16 widens as the compiler widens it") {
  int wrong = 0;
  for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
    const auto half = static_cast<std::uint16_t>(bits);
    const float expected = std::bit_cast<_Float16>(half);
    const float found = load_float(QJ_F16, reinterpret_cast<const std::byte*>(&half));
    if (std::isnan(expected) ? !std::isnan(found) : found != expected) ++wrong;
  }
  CHECK(wrong == 0);
}

TEST_CASE("bf16 rounds ties to even") {
  const std::vector<float> values{1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1.01p-8F};
  CHECK(load_floats(QJ_BF16, store_floats(QJ_BF16, values)) == std::vector<float>{1, 1 + 0x1p-6F, -1 - 0x1p-7F});
}

TEST_CASE("an MXFP8 output stands for the values that quantize to it") {
  std::vector<float> values(2 * kCodesPerScale);
  values[0] = 260, values[1] = -17, values[2] = 0x1p-9F;
  std::vector<std::byte> held = quantize_finite(values);
  CHECK(load_floats(QJ_MXFP8, held)[0] == 256);
  for (std::size_t i = 0; i < values.size(); ++i) CHECK(nearest_unquantized(held, i, values[i]) == values[i]);
  CHECK(nearest_unquantized(held, 0, 288) == 272);
  CHECK(nearest_unquantized(held, 0, -256) == 248);
  CHECK(nearest_unquantized(held, 1, -18) == -17);

  held.back() = std::byte{1};  // zeros need no scale
  CHECK(std::isnan(nearest_unquantized(held, kCodesPerScale, 0)));
  held[0] = std::byte{0x7e};  // 448, and anything more would have had the next scale
  CHECK(nearest_unquantized(held, 0, 450) == 448);
}

TEST_CASE("untrusted text stays text") {
  CHECK(printable("blk.0.权重") == "blk.0.权重");
  CHECK(printable("a\x1b[2Jb\n") == R"(a\x1b[2Jb\n)");
  CHECK(printable("a\xffz") == R"(a\xffz)");
  CHECK(csv_field("=1+1") == "'=1+1");
  CHECK(csv_field(" @SUM(A1,B1)") == R"csv("' @SUM(A1,B1)")csv");
  CHECK(csv_field("a;=1") == R"("a;=1")");
}

TEST_CASE("the reference passes right outputs and notices wrong ones") {
  const Projection projection{quantjit::format_by_name("Q8_0").id, {64, 2 * kRowPeriod + 3}};
  const Matrix matrix = projection.matrices().front();
  constexpr std::int64_t kTokens = kTokenPeriod + 2;
  constexpr double kLimit = 2e-6;
  const std::vector<std::byte> rows = sample_rows(matrix);
  const std::vector<float> w = quantjit::reference_decode(matrix.format, rows.data(), kRowPeriod * matrix.k);
  const std::vector<float> x = load_floats(QJ_F32, sample_tokens(matrix.k, QJ_F32));
  std::vector<float> y(kTokens * matrix.n);
  for (std::int64_t i = 0; i < std::ssize(y); ++i) {
    const auto token = x.begin() + i / matrix.n % kTokenPeriod * matrix.k;
    y[i] = std::inner_product(token, token + matrix.k, w.begin() + i % matrix.n % kRowPeriod * matrix.k, 0.0F);
  }
  const auto compare = [&] {
    Reference::Errors errors;
    Reference(projection, {rows})
        .compare(projection.problem(QJ_MATMUL), std::as_bytes(std::span(y)), 0, {}, kLimit, errors);
    return errors;
  };

  SECTION("right") {
    const Reference::Errors errors = compare();
    CHECK(errors.fault.empty());
    CHECK(errors.compared == std::ssize(y));
    CHECK(errors.squared_error < 1e-12 * errors.squared_expected);
  }
  SECTION("one wrong output") {
    y.back() += 0.05F;
    CHECK_THAT(compare().fault, says("y[32, 256]"));
  }
  SECTION("one output not written") {
    y[matrix.n + 5] = NAN;
    CHECK_THAT(compare().fault, says("y[1, 5]"));
  }
  SECTION("all a little off") {
    for (float& value : y) value *= 1.002F;
    const Reference::Errors errors = compare();
    CHECK(std::abs(errors.squared_error / errors.squared_expected - 4e-6) < 1e-8);
  }
}

TEST_CASE("the reference has a bias and a multiplier for each expert, and biases excuse no error") {
  enum class Mistake : std::uint8_t { none, no_bias, first_bias, first_multiplier, bias_multiplied };
  using enum Mistake;
  const Mistake mistake = GENERATE(none, no_bias, first_bias, first_multiplier, bias_multiplied);
  constexpr Shape kShape{.k = 64, .n = 30, .experts = 4, .top_k = 1};
  const Projection projection{quantjit::format_by_name("Q8_0").id, kShape};
  const std::vector<std::byte> rows = sample_rows(projection.matrices().front());
  const std::vector<float> w = quantjit::reference_decode(projection.format, rows.data(), 4 * kShape.n * kShape.k);
  const std::vector<float> x = load_floats(QJ_F32, sample_tokens(kShape.k, QJ_F32));
  const Routes routes{.ids = {3, 0, 2, 1, 3}};
  Reference reference(projection, {rows});
  const DecodedRows& matrix = reference.first_matrix();

  std::vector<float> y;
  double squared_products = 0;
  for (auto token = x.begin(); const std::int32_t expert : routes.ids) {
    const float multiplier = matrix.multipliers().at(mistake == first_multiplier ? 0 : expert);
    for (std::int64_t row = expert * kShape.n; row < (expert + 1) * kShape.n; ++row) {
      const float product = multiplier * std::inner_product(token, token + kShape.k, &w[row * kShape.k], 0.0F);
      const float bias = mistake == no_bias ? 0 : matrix.biases().at(mistake == first_bias ? row % kShape.n : row);
      y.push_back(product + (mistake == bias_multiplied ? multiplier * bias : bias));
      squared_products += product * product;
    }
    token += kShape.k;
  }
  constexpr double kLoosestLimit = 1.5e-4;
  Reference::Errors errors;
  reference.compare(projection.problem(QJ_MATMUL), std::as_bytes(std::span(y)), 0, routes, kLoosestLimit, errors,
                    {.affine = true});
  CHECK((mistake == none ? errors.nmse() < 1e-10 : errors.nmse() > 10 * kLoosestLimit));
  if (mistake == none) CHECK(std::abs(errors.squared_expected / squared_products - 1) < 1e-5);
}

TEST_CASE("the reference of gated experts notices each way to mistake their layout") {
  enum class Mistake : std::uint8_t { none, swapped_halves, next_expert, input_per_token, stray_counted };
  using enum Mistake;
  const Mistake mistake = GENERATE(none, swapped_halves, next_expert, input_per_token, stray_counted);
  const bool repeats = GENERATE(true, false);  // made-up rows do, and a model's are sampled
  constexpr Shape kShape{.k = 512, .n = 70, .experts = 4, .top_k = 3};
  constexpr std::int64_t kTokens = 12;
  const Projection projection{quantjit::format_by_name("Q8_0").id,
                              kShape,
                              {.activation = QJ_SWIGLU, .fused_weight = true, .per_slot = true, .combine = true}};
  const std::int64_t period = repeats ? kRowPeriod : 2 * kShape.n * kShape.experts;
  const std::vector<std::byte> rows = quantjit::sample_weights(projection.format, 1, period * kShape.k);
  const std::vector<float> w = quantjit::reference_decode(projection.format, rows.data(), period * kShape.k);
  const std::vector<float> x = load_floats(QJ_F32, sample_tokens(kShape.k, QJ_F32));
  const Routes routes = skewed_routes(projection, kTokens, 1);

  std::vector<float> y(kTokens * kShape.n);
  for (std::int64_t slot = 0; slot < kTokens * kShape.top_k; ++slot) {
    const std::int64_t token = slot / kShape.top_k;
    const std::int32_t id = routes.ids[slot];
    if ((id < 0 || id >= kShape.experts) && mistake != stray_counted) continue;
    const std::int64_t expert = (std::max(id, 0) + (mistake == next_expert ? 1 : 0)) % kShape.experts;
    const auto input = x.begin() + (mistake == input_per_token ? token : slot) % kTokenPeriod * kShape.k;
    const auto product = [&](std::int64_t row) {
      return std::inner_product(input, input + kShape.k, &w[(2 * kShape.n * expert + row) % period * kShape.k], 0.0F);
    };
    for (std::int64_t row = 0; row < kShape.n; ++row) {
      float gate = product(row);
      float up = product(kShape.n + row);
      if (mistake == swapped_halves) std::swap(gate, up);
      y[token * kShape.n + row] += routes.weights[slot] * gate / (1 + std::exp(-gate)) * up;
    }
  }
  Reference::Errors errors;
  Reference(projection, {rows})
      .compare(projection.problem(QJ_MATMUL), std::as_bytes(std::span(y)), 0, routes, 1.5e-4, errors);
  CHECK(errors.compared >= kTokens * 8);
  CHECK(errors.fault.empty() == (mistake == none));
  CHECK((errors.nmse() < 1e-10) == (mistake == none));
  CHECK((errors.gain() > 1 && errors.gain() < 3));
}

}  // namespace
}  // namespace qj::tools
