// Measures the errors of a result, and reports those that are too large.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "operations/harness/numbers.hpp"

namespace qj::test {

/// The NMSE that a plan's arithmetic is allowed, before the output type's rounding.
inline double nmse_limit(const std::string& plan) {
  return plan.find(" with=int8") != std::string::npos || plan.ends_with(" with=rounded-bf16") ? 1.5e-4 : 2e-6;
}

// From this many distinct outputs on, chance moves an NMSE by well under a factor of two.
inline constexpr std::int64_t kFairSample = 48;
// One output may err by this many deviations of the noise that the limit allows.
inline constexpr double kDeviations = 6;

inline double dot(std::span<const float> a, std::span<const float> b) {
  std::array<double, 8> sums{};  // apart, so that they can be vectors
  std::size_t i = 0;
  for (; i + sums.size() <= a.size(); i += sums.size())
    for (std::size_t j = 0; j < sums.size(); ++j) sums[j] += double{a[i + j]} * b[i + j];
  for (; i < a.size(); ++i) sums[0] += double{a[i]} * b[i];
  return std::reduce(sums.begin(), sums.end());
}

inline double rms(std::span<const float> values) {
  return std::sqrt(dot(values, values) / static_cast<double>(values.size()));
}

/// How far `got` is from `wanted`, beyond one rounding to the type and the f32 rounding of a sum of `terms` in size.
inline double excess_error(qj_type type, double got, double wanted, double terms) {
  if (std::isnan(got)) return INFINITY;
  // What was rounded lies near `got`, and across a clamp may be far from `wanted`.
  double rounding = type == QJ_BF16 && std::isfinite(got) ? std::max(0x1p-8 * std::abs(got), 0x1p-134) : 0;
  if (type == QJ_F16) {
    constexpr double kOverflow = 65520;  // and all beyond it round to infinity
    got = std::clamp(got, -kOverflow, kOverflow);
    wanted = std::clamp(wanted, -kOverflow, kOverflow);
    rounding = std::max(0x1p-11 * std::abs(got), 0x1p-25);
  }
  return std::max(0.0, std::abs(got - wanted) - rounding - 0x1p-22 * terms);
}

/// Squared errors and products, each in units of its own output's size, so that small rows and tokens count in full.
struct Tally {
  double error = 0;
  double signal = 0;
  std::int64_t count = 0;

  void add(double one_error, double one_signal) { error += one_error, signal += one_signal, ++count; }
  /// Among few outputs the products may all be small by chance. Their expected square is 1.
  [[nodiscard]] double nmse() const {
    return count == 0 ? 0 : error / (count < 1024 ? std::max(signal, static_cast<double>(count)) : signal);
  }
};

/// "0-15 32 40-47"
inline std::string ranges(const std::vector<bool>& marked) {
  std::string text;
  for (std::size_t i = 0; i < marked.size(); ++i) {
    if (!marked[i]) continue;
    if (text.size() > 80) return text + " ...";
    const std::size_t first = i;
    while (i + 1 < marked.size() && marked[i + 1]) ++i;
    text += first == i ? fmt::format(" {}", i) : fmt::format(" {}-{}", first, i);
  }
  return text;
}

/// The outputs that are wrong on their own.
class WrongOutputs {
 public:
  WrongOutputs(std::int64_t tokens, std::int64_t rows) : tokens_(tokens), rows_(rows) {}

  void add(std::int64_t token, std::int64_t row, double got, double wanted, double badness) {
    tokens_[token] = rows_[row] = true;
    nans_ += std::isnan(got) ? 1 : 0;
    const bool is_worst = badness > worst_badness_;
    const bool is_early = ++count_ <= 3;
    if (!is_early && !is_worst) return;
    const std::string line = fmt::format("y[{}, {}] = {:.7g}, not {:.7g}\n", token, row, got, wanted);
    if (is_early) first_ += "  first: " + line;
    if (is_worst) worst_ = "  worst: " + line, worst_badness_ = badness;
  }

  [[nodiscard]] std::string report() const {
    if (count_ == 0) return {};
    return fmt::format(
        "{} of {} outputs are wrong; {} are NaN, unwritten or under too large a scale\n  tokens{}\n  rows{}\n{}{}",
        count_, tokens_.size() * rows_.size(), nans_, ranges(tokens_), ranges(rows_), first_, worst_);
  }

 private:
  std::vector<bool> tokens_, rows_;
  std::int64_t count_ = 0, nans_ = 0;
  double worst_badness_ = 0;
  std::string first_, worst_;
};

inline std::string judge(const char* what, const std::vector<Tally>& tallies, double limit) {
  const auto nmse = [](const Tally& tally) { return tally.count < kFairSample ? 0 : tally.nmse(); };
  const auto worst = std::ranges::max_element(tallies, {}, nmse);
  if (worst == tallies.end() || nmse(*worst) <= limit) return {};
  const std::string which = tallies.size() == 1 ? "" : fmt::format(" {}", worst - tallies.begin());
  return fmt::format("the NMSE of {}{} is {:.3g}, over {:g}\n", what, which, nmse(*worst), limit);
}

}  // namespace qj::test
