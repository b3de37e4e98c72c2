#include "operations/harness/trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "operations/harness/errors.hpp"

namespace qj::test {
namespace {

constexpr std::int64_t kPeriod = 61;

}  // namespace

Activations sample_activations(const Problem& problem, std::int64_t tokens, std::uint64_t seed) {
  Random random(base_seed() << 32 ^ seed << 24 ^ tokens);
  Activations x;
  for (std::int64_t token = 0; token < std::clamp<std::int64_t>(tokens, 1, kPeriod); ++token) {
    // Smaller for f16 outputs, so that few overflow under the largest scales.
    const auto binade = static_cast<int>(random.between(-4, 4)) - (problem.output == QJ_F16 ? 4 : 0);
    const float size = token == 6 ? 0 : std::ldexp(1.0F, binade);
    for (std::int64_t k = 0; k < problem.k; ++k) x.push_back(size * random.bell());
  }
  return x;
}

Trial::Trial(const Weights& weights, const Launch& launch)
    : Trial(weights, launch, sample_activations(weights.prepared().problem, launch.tokens)) {}

Trial::Trial(const Weights& weights, const Launch& launch, const Activations& x)
    : weights_(weights),
      launch_(launch),
      x_(problem().input, launch.tokens, problem().k, launch.x, problem().input_scales),
      y_(problem().output, launch.tokens, problem().n, launch.y, problem().output_scales),
      bias_(QJ_F32, 1, problem().n, launch.y),
      rows_(weights.period()),
      biases_(rows_) {
  if (problem().output == QJ_MXFP8) launch_.accumulate = false;
  const std::size_t workspace_bytes = weights.prepared().kernel.workspace_bytes(launch.tokens);
  // As floats the two kinds of garbage are NaN and huge; as counters, negative and huge.
  workspace_ = Memory(aligned_size(workspace_bytes), launch.tokens % 2 == 1 ? kPoison : std::byte{0x7B});
  if (launch.bias) {
    Random random(base_seed());
    for (std::int64_t row = 0; row < rows_; ++row) {
      const double size = rms(weights.row(row));
      biases_[row] = static_cast<float>((size > 0 ? size : 1) * random.bell());
    }
    bias_.write([&](std::int64_t, std::int64_t row) { return biases_[row % rows_]; }, 1);
  }
  if (launch.multiplier) multiplier_ = Memory(std::as_bytes(std::span(&*launch.multiplier, 1)));
  args_ = {.weights = weights.memory().data(),
           .x = x_.data(),
           .y = y_.data(),
           .tokens = launch.tokens,
           .x_stride = x_.stride(),
           .y_stride = y_.stride(),
           .bias = launch.bias ? reinterpret_cast<const float*>(bias_.data()) : nullptr,
           .beta = launch_.accumulate ? 1.0F : 0.0F,
           .flags = launch.constant_weights ? std::uint32_t{QJ_CONSTANT_WEIGHTS} : 0,
           .workspace = workspace_.data(),
           .workspace_bytes = workspace_bytes,
           .max_blocks = launch.max_blocks,
           .multiplier = reinterpret_cast<const float*>(multiplier_.data())};
  args_.weight_scales = weights.scales().data();
  args_.x_scales = x_.scales().data();
  args_.y_scales = y_.scales().data();
  reset(x);
}

void Trial::reset(const Activations& x) {
  const std::int64_t k = problem().k;
  period_ = std::ssize(x) / k;
  const Activations given = x_.assign(x);

  std::vector<double> row_sizes(rows_);
  for (std::int64_t row = 0; row < rows_; ++row) row_sizes[row] = rms(weights_.row(row));
  products_.clear(), sizes_.clear(), old_y_.clear();
  const double multiplier = launch_.multiplier.value_or(1);
  Random random(base_seed() + 1);
  for (std::int64_t token = 0; token < period_; ++token) {
    const auto values = std::span<const float>(given).subspan(token * k, k);
    const double norm = std::sqrt(dot(values, values));
    for (std::int64_t row = 0; row < rows_; ++row) {
      const double size = std::abs(multiplier) * norm * row_sizes[row];
      const double old = std::clamp((size > 0 ? size : 1) * random.bell(), -6e4, 6e4);
      products_.push_back(multiplier * dot(values, weights_.row(row)));
      sizes_.push_back(size);
      old_y_.push_back(launch_.accumulate ? rounded(problem().output, static_cast<float>(old)) : 0);
    }
  }
  if (launch_.accumulate)
    y_.write([&](std::int64_t token, std::int64_t i) { return old_y_[cell(token, i)]; }, period_);
  else
    y_.poison();
}

std::string Trial::plan() const { return weights_.prepared().kernel.plan(std::max<std::int64_t>(launch_.tokens, 1)); }

double Trial::error_limit() const { return nmse_limit(plan()); }

std::string Trial::describe() const {
  Problem planned = problem();
  planned.plan = plan();
  return fmt::format("{}\n{} tokens, {}, x {}, y {}, multiplier {}, bias {}, beta {}, flags {}, max_blocks {}",
                     test::describe(planned), launch_.tokens, weights_.name(), name_of(launch_.x), name_of(launch_.y),
                     launch_.multiplier.value_or(1), launch_.bias, args_.beta, args_.flags, args_.max_blocks);
}

std::string Trial::faults() const {
  const std::int64_t n = problem().n;
  const double limit = error_limit();
  const Matrix::Contents y = y_.read();
  WrongOutputs wrong(launch_.tokens, n);
  std::vector<Tally> all(1);
  std::vector<Tally> by_token(launch_.tokens);
  std::vector<Tally> by_row(n);
  for (std::int64_t token = 0; token < launch_.tokens; ++token) {
    for (std::int64_t row = 0; row < n; ++row) {
      const std::size_t at = cell(token, row);
      const double size = sizes_[at];
      if (!std::isfinite(size)) continue;
      const double bias = biases_[row % rows_];
      const double wanted = products_[at] + bias + old_y_[at];
      const double got = y.nearest(token * n + row, wanted);
      const double error = excess_error(problem().output, got, wanted, std::abs(bias) + std::abs(old_y_[at]));
      const double allowed = kDeviations * std::sqrt(limit) * std::max(size, std::abs(products_[at]));
      if (error > allowed) wrong.add(token, row, got, wanted, error / allowed);
      if (size == 0) continue;
      const double noise = error * error / (size * size);
      const double signal = products_[at] * products_[at] / (size * size);
      by_token[token].add(noise, signal);
      // Repeats of a token err alike, and would make a small sample look fair.
      if (token < period_) by_row[row].add(noise, signal), all[0].add(noise, signal);
    }
  }
  std::string text = y.stray_write + wrong.report() + judge("the output", all, limit);
  return text.empty() ? judge("token", by_token, limit) + judge("row", by_row, limit) : text;
}

double Trial::nmse(const std::vector<float>& y) const {
  double error = 0;
  double signal = 0;
  for (std::int64_t i = 0; i < std::ssize(y); ++i) {
    const double wanted = product(i / problem().n, i % problem().n);
    error += (y[i] - wanted) * (y[i] - wanted);
    signal += wanted * wanted;
  }
  return error / signal;
}

}  // namespace qj::test
