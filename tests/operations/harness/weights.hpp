// Weight matrices for tests, on the device and decoded on the host.
//
// A matrix repeats a prime number of distinct rows. Every output of the largest matmul is then checked for the price of
// a small reference, and no tile size lets a kernel confuse two rows unseen.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "operations/harness/rig.hpp"

namespace qj::test {

/// How the scales of a matrix vary. All but the first span 24 binades, or all that the type has, and have some rows and
/// blocks whose scale is the least: zero, or 2^-127 in E8M0.
enum class Scales : std::uint8_t { even, rising_along_rows, falling_along_rows, rising_by_row, falling_by_row, ragged };
inline constexpr std::array kScales{Scales::even,          Scales::rising_along_rows, Scales::falling_along_rows,
                                    Scales::rising_by_row, Scales::falling_by_row,    Scales::ragged};

/// The distinct rows of a matrix, as whole blocks: a scale that is kept apart ends its block here.
struct Rows {
  std::string name;
  Bytes bytes;
};

Rows sample_rows(const Problem& problem, Scales scales = Scales::even);
/// Sample rows whose first `count` weights, a whole number of blocks, are `factor` times larger.
Rows lopsided_rows(const Problem& problem, std::int64_t count, float factor);
/// Every weight is `value`, as nearly as the format's scale allows.
Rows constant_rows(const Problem& problem, float value);
/// Any bits at all: subnormal, infinite and NaN scales too.
Rows arbitrary_rows(const Problem& problem);

/// If it has MXFP8 weights, with one order of their scales or the other, by its shape and the seed.
Problem in_some_order(Problem problem);

class Weights {
 public:
  /// Uploads the matrix, and packs it if the problem asks.
  Weights(const Prepared& prepared, const Rows& rows);
  explicit Weights(const Prepared& prepared) : Weights(prepared, sample_rows(prepared.problem)) {}

  [[nodiscard]] const Prepared& prepared() const { return prepared_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Memory& unpacked() const { return unpacked_; }
  /// Empty unless the format keeps them apart. Their padding is poison.
  [[nodiscard]] const Memory& unpacked_scales() const { return unpacked_scales_; }
  /// What the problem's kernel reads.
  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] const Memory& scales() const { return scales_; }
  [[nodiscard]] std::int64_t period() const { return std::ssize(values_) / prepared_.problem.k; }
  [[nodiscard]] std::span<const float> row(std::int64_t index) const {
    return std::span(values_).subspan(index % period() * prepared_.problem.k, prepared_.problem.k);
  }

 private:
  Prepared prepared_;
  std::string name_;
  std::vector<float> values_;
  Memory unpacked_;
  Memory unpacked_scales_;
  Memory memory_;
  Memory scales_;
};

}  // namespace qj::test
