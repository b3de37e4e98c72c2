// One matmul of several weights on one input: a Trial for each weight, and one launch for all.
#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <vector>

#include "operations/harness/trial.hpp"

namespace qj::test {

/// The scales of each weight vary in a way of their own, so that no two weights are alike.
class Siblings {
 public:
  explicit Siblings(const Prepared& prepared);

  [[nodiscard]] const Prepared& prepared() const { return prepared_; }
  [[nodiscard]] const std::vector<Weights>& weights() const { return weights_; }

 private:
  Prepared prepared_;
  std::vector<Weights> weights_;
};

class SiblingTrial {
 public:
  /// Keeps a reference to `siblings`. The launch is the first weight's. From each weight to the next, the spacing of y
  /// moves on, the multiplier doubles, and there is a bias if there was none.
  SiblingTrial(const Siblings& siblings, Launch launch);

  /// Valid for as long as this is.
  [[nodiscard]] quantjit::MatmulArgs args() const;
  [[nodiscard]] const std::deque<Trial>& trials() const { return trials_; }
  void launch(qj_stream stream = nullptr) const { siblings_.prepared().kernel.matmul(args(), stream); }
  /// Of kernels on a GPU. None of them runs.
  [[nodiscard]] std::size_t count_launches() const;

  [[nodiscard]] std::string describe() const;
  /// Empty if every y is right.
  [[nodiscard]] std::string faults() const;

 private:
  const Siblings& siblings_;
  std::deque<Trial> trials_;
  std::vector<qj_sibling_args> others_;
  std::size_t workspace_bytes_;
  Memory workspace_;
};

}  // namespace qj::test
