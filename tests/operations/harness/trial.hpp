// One matmul: its buffers, its launch, and the judgement of its result against float64.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "operations/harness/matrix.hpp"
#include "operations/harness/weights.hpp"

namespace qj::test {

struct Launch {
  std::int64_t tokens = 1;
  Spacing x = Spacing::dense;
  Spacing y = Spacing::dense;
  bool bias = false;
  bool accumulate = false;  // unless the output is MXFP8
  bool constant_weights = false;
  std::int32_t max_blocks = 0;
  std::optional<float> multiplier{};
};

/// Distinct tokens, one after another. Like the rows of a weight matrix, they repeat as far as needed.
using Activations = std::vector<float>;

/// Bell-shaped tokens whose sizes differ by up to 2^8, one of them all zeros.
Activations sample_activations(const Problem& problem, std::int64_t tokens, std::uint64_t seed = 0);

class Trial {
 public:
  /// Keeps a reference to `weights`.
  Trial(const Weights& weights, const Launch& launch, const Activations& x);
  Trial(const Weights& weights, const Launch& launch);

  /// New activations, and y as it is before a launch, in the same buffers.
  void reset(const Activations& x);

  [[nodiscard]] const quantjit::MatmulArgs& args() const { return args_; }
  [[nodiscard]] const Matrix& x() const { return x_; }
  [[nodiscard]] const Matrix& y() const { return y_; }
  [[nodiscard]] const Memory& workspace() const { return workspace_; }
  void launch(qj_stream stream = nullptr) const { weights_.prepared().kernel.matmul(args_, stream); }

  [[nodiscard]] std::string plan() const;
  /// The NMSE that the plan's arithmetic is allowed, before the output type's rounding.
  [[nodiscard]] double error_limit() const;
  /// The problem, plan and arguments.
  [[nodiscard]] std::string describe() const;
  /// Empty if y is right. Tokens that hold a NaN or an infinity are not judged.
  [[nodiscard]] std::string faults() const;
  /// Of `y` against the product, as a whole.
  [[nodiscard]] double nmse(const std::vector<float>& y) const;
  /// With the multiplier.
  [[nodiscard]] double product(std::int64_t token, std::int64_t row) const { return products_[cell(token, row)]; }

 private:
  [[nodiscard]] const Problem& problem() const { return weights_.prepared().problem; }
  [[nodiscard]] std::size_t cell(std::int64_t token, std::int64_t row) const {
    return token % period_ * rows_ + row % rows_;
  }

  const Weights& weights_;
  Launch launch_;
  Matrix x_, y_, bias_;
  Memory workspace_, multiplier_;
  quantjit::MatmulArgs args_;

  std::int64_t rows_;        // distinct ones
  std::int64_t period_ = 0;  // distinct tokens
  // By cell. An output's size is |x| |w| / sqrt(k): what it would typically be, whatever happens to cancel.
  std::vector<double> products_, sizes_;
  std::vector<float> old_y_;
  std::vector<float> biases_;  // by distinct row
};

}  // namespace qj::test
