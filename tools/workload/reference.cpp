#include "tools/workload/reference.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "tools/floats.hpp"

namespace qj::tools {
namespace {

/// Errors are about normal, and the limits lie well above their variance, so no right output is this far off.
constexpr double kOutlierDeviations = 12;
/// However many experts share the decoded rows, each has its first, its last and a few between.
constexpr std::int64_t kLeastRowsOfEach = 8;
/// No activation's gate factor is steeper: GELU's slope peaks at 1.129, and SiLU's at 1.100.
constexpr double kSteepestGate = 1.13;
/// As a share of a row's usual product. Leaving such biases out is still 50 times the loosest limit.
constexpr double kLargestBias = 0.15;

/// An activation is the product of these two factors.
double gate_factor(qj_activation activation, double gate) {
  if (activation == QJ_SWIGLU) return gate / (1 + std::exp(-gate));
  if (activation == QJ_GEGLU)
    return gate / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate)));
  gate = std::min<double>(gate, kCheckedClamp.limit);
  return gate / (1 + std::exp(-kCheckedClamp.alpha * gate));
}

double up_factor(qj_activation activation, double up) {
  if (activation != QJ_SWIGLU_CLAMPED) return up;
  return std::clamp<double>(up, -kCheckedClamp.limit, kCheckedClamp.limit) + kCheckedClamp.offset;
}

double squared(double value) { return value * value; }

/// As the reference decoder takes it.
std::vector<std::byte> row_of(const Matrix& matrix, std::span<const std::byte> bytes, std::int64_t row) {
  const std::size_t value_bytes = matrix.extent().row_bytes;
  const std::size_t scale_bytes = matrix.row_bytes() - value_bytes;
  std::vector<std::byte> held(matrix.row_bytes());
  std::ranges::copy(bytes.subspan(row * value_bytes, value_bytes), held.begin());
  if (scale_bytes > 0)
    std::ranges::copy(bytes.subspan(code_count(bytes) + row * scale_bytes, scale_bytes), &held[value_bytes]);
  return held;
}

}  // namespace

double nmse_limit(const quantjit::Problem& problem, std::string_view plan) {
  // All others keep at least f16's precision. A mixed pair's plan names the arithmetic of both gate and up.
  const bool rounds = plan.find("with=int8") != std::string_view::npos || plan.ends_with("with=rounded-bf16");
  const double limit = rounds ? 1.5e-4 : 2e-6;
  // Rounding the output adds a relative error that is spread evenly up to the type's unit roundoff. MXFP8 is
  // judged by the f32 that it may have come from.
  const double roundoff = std::array{0x1p-24, 0x1p-11, 0x1p-8, 0x1p-24}.at(problem.output);
  return limit + roundoff * roundoff / 3;
}

DecodedRows::DecodedRows(const Matrix& matrix, std::span<const std::byte> bytes, std::int64_t outputs,
                         std::uint32_t seed)
    : k_(matrix.k), n_(matrix.n), index_of_row_(matrix.all_rows(), -1) {
  const auto period = static_cast<std::int64_t>(bytes.size() / matrix.row_bytes());
  const std::int64_t run = period <= kRowPeriod ? period : outputs;
  const std::int64_t of_each = std::min(run, std::max(kRowPeriod / (period / run), kLeastRowsOfEach));
  weights_.resize(period / run * of_each * k_);
  for (std::int32_t index = 0; index < period / run * of_each; ++index) {
    const std::int64_t row =
        index / of_each * run + index % of_each * (run - 1) / std::max<std::int64_t>(of_each - 1, 1);
    rows_.push_back(static_cast<std::int32_t>(row));
    for (std::int64_t same = row; same < matrix.all_rows(); same += period) index_of_row_[same] = index;
    const std::span values(&weights_[index * k_], k_);
    quantjit::check(qj_reference_decode(matrix.format, row_of(matrix, bytes, row).data(), k_, values.data()));
    scales_.push_back(std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0)));
  }
  // A row of next to nothing may underflow without harm, so none is judged on a finer scale than the mean.
  const double mean = std::reduce(scales_.begin(), scales_.end()) / static_cast<double>(scales_.size());
  for (double& scale : scales_) scale = std::max(scale, mean);

  // Multipliers are near 1 in size, so that results stay in the range of any output type.
  std::mt19937 random(seed);
  for (int expert = 0; expert < std::max(matrix.experts, 1); ++expert) {
    const float size = std::uniform_real_distribution(0.6F, 0.95F)(random);
    multipliers_.push_back((seed + expert) % 2 == 0 ? size : -size);
  }
  for (const std::int32_t index : index_of_row_) {
    const double scale = index >= 0 && std::isfinite(scales_[index]) ? scales_[index] : 0;
    biases_.push_back(static_cast<float>(scale * std::uniform_real_distribution(-kLargestBias, kLargestBias)(random)));
  }
}

std::span<const float> DecodedRows::weights(std::int64_t row) const {
  const std::int64_t index = index_of_row_.at(row);
  return index < 0 ? std::span<const float>() : std::span(weights_).subspan(index * k_, k_);
}

void DecodedRows::use(qj_type input, bool affine) {
  affine_ = affine;
  std::vector<double>& products = products_[input];
  if (products.empty()) {
    const std::vector<float> x = load_floats(input, sample_tokens(k_, input));
    const auto times = [](double a, double b) { return a * b; };
    for (auto token = x.begin(); token != x.end(); token += k_) {
      for (auto row = weights_.begin(); row != weights_.end(); row += k_)
        products.push_back(std::transform_reduce(row, row + k_, token, 0.0, std::plus(), times));
    }
  }
  in_use_ = products;
}

std::optional<DecodedRows::Product> DecodedRows::product(std::int64_t token, std::int64_t row) const {
  const std::int32_t index = index_of_row_[row];
  if (index < 0) return std::nullopt;
  const double multiplier = affine_ ? multipliers_[row / n_] : 1;
  const double bias = affine_ ? biases_[row] : 0;
  return Product{multiplier * in_use_[token % kTokenPeriod * rows_.size() + index] + bias,
                 std::abs(multiplier) * scales_[index], bias};
}

Reference::Reference(const Projection& projection, const std::vector<std::span<const std::byte>>& rows,
                     std::uint32_t seed)
    : shape_(projection.shape), form_(projection.form) {
  for (const Matrix& matrix : projection.matrices())
    matrices_.emplace_back(matrix, rows.at(matrices_.size()), shape_.n, seed++);
}

std::optional<Reference::Expected> Reference::of_expert(std::int64_t expert, std::int64_t token, std::int64_t column,
                                                        double tolerance) const {
  const std::int64_t up_offset = form_.fused_weight ? shape_.n : 0;
  const std::int64_t row = expert * (shape_.n + up_offset) + column;
  const auto gate = matrices_.front().product(token, row);
  if (!gate) return std::nullopt;
  if (form_.activation == QJ_NOT_GATED) return Expected{gate->value, tolerance * gate->scale, 0, gate->bias};
  const auto up = matrices_.back().product(token, row + up_offset);
  if (!up) return std::nullopt;

  constexpr double kStep = 1e-3;  // of a difference quotient
  const double g = gate_factor(form_.activation, gate->value);
  const double u = up_factor(form_.activation, up->value);
  const double g_response = (gate_factor(form_.activation, gate->value + kStep * gate->scale) - g) / kStep;
  const double u_response = (up_factor(form_.activation, up->value + kStep * up->scale) - u) / kStep;
  const double g_error = kSteepestGate * tolerance * gate->scale;
  const double u_error = tolerance * up->scale;
  return Expected{g * u, g_error * (std::abs(u) + u_error) + std::abs(g) * u_error,
                  squared(g_response * u) + squared(g * u_response)};
}

std::optional<Reference::Expected> Reference::of_output(std::int64_t row, std::int64_t column, std::int64_t first_token,
                                                        const Routes& routes, double tolerance) const {
  if (shape_.experts == 0) return of_expert(0, first_token + row, column, tolerance);
  const std::int64_t terms = form_.combine ? shape_.top_k : 1;
  Expected sum;
  for (std::int64_t slot = row * terms; slot < (row + 1) * terms; ++slot) {
    const std::int32_t expert = routes.ids[slot];
    if (expert < 0 || expert >= shape_.experts) continue;
    const auto term = of_expert(expert, first_token + (form_.per_slot ? slot : slot / shape_.top_k), column, tolerance);
    if (!term) return std::nullopt;
    const double weight = form_.combine ? routes.weights[slot] : 1;
    sum.value += weight * term->value;
    sum.bias += weight * term->bias;
    sum.tolerance += std::abs(weight) * term->tolerance;
    sum.squared_response += squared(weight) * term->squared_response;
  }
  return sum;
}

void Reference::compare(const quantjit::Problem& problem, std::span<const std::byte> y, std::int64_t first_token,
                        const Routes& routes, double limit, Errors& errors, Extras extras) {
  for (DecodedRows& matrix : matrices_) matrix.use(problem.input, extras.affine);
  const double tolerance = kOutlierDeviations * std::sqrt(limit);
  const std::size_t step = bytes_of(problem.output);
  const bool scaled = problem.output == QJ_MXFP8;
  std::size_t at = 0;
  for (std::int64_t row = 0; at < (scaled ? code_count(y) : y.size()); ++row) {
    for (std::int64_t column = 0; column < shape_.n; ++column, at += step) {
      const std::optional<Expected> expected = of_output(row, column, first_token, routes, tolerance);
      const double found = scaled ? nearest_unquantized(y, at, expected.value_or(Expected{}).value)
                                  : load_float(problem.output, &y[at]) / static_cast<double>(extras.times);
      if (!std::isfinite(found) && errors.fault.empty())
        errors.fault = fmt::format("y[{}, {}] is {}: it was not written, {}or a weight is not finite", row, column,
                                   found, scaled ? "its scale is too large, " : "");
      if (!expected) continue;
      const double error = found - expected->value;
      if (std::abs(error) > expected->tolerance && errors.fault.empty())
        errors.fault = fmt::format("y[{}, {}] is {:.6g} in place of {:.6g}", row, column, found, expected->value);
      errors.squared_error += squared(error);
      errors.squared_expected += squared(expected->value - expected->bias);
      errors.squared_response += expected->squared_response;
      errors.compared += expected->tolerance > 0 ? 1 : 0;  // the zeros of a slot with no expert say nothing of the NMSE
    }
  }
}

}  // namespace qj::tools
