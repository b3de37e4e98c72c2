// Plans a matmul of several weights on one input. At each token count the smallest few, which may be all or none, are
// decoded in one launch. Each of the others has a launch of a persistent family, and they share staged activations.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cuda/planner.hpp"
#include "codegen/cuda/shared_decode.hpp"

namespace qj::cuda {

/// Which weights are decoded, and by how many multiprocessors each.
struct Division {
  int decode = 0;  // an index into the planner's decodes(), if any weight has a share
  Shares shares{};
};

class SiblingPlanner {
 public:
  /// `wanted` is as for a Planner of the first weight. The others take the nearest plans that they have.
  SiblingPlanner(const Problem& problem, Target target, const Preferences& preferences = {},
                 std::string_view wanted = {});
  SiblingPlanner(const SiblingPlanner&) = delete;
  SiblingPlanner& operator=(const SiblingPlanner&) = delete;

  /// Each as a plain matmul.
  [[nodiscard]] const std::vector<Workload>& weights() const { return weights_; }
  /// The kernels to compile.
  [[nodiscard]] const std::vector<const SharedDecode*>& decodes() const { return decodes_; }
  /// One for each weight, or none if only decode is wanted.
  [[nodiscard]] const std::vector<std::shared_ptr<const Planner>>& planners() const { return planners_; }

  [[nodiscard]] Division choose(int tokens, int processors) const;
  /// From here on, one division serves.
  static constexpr int kMostChosenTokens = 64;

  /// The texts of every decode plan and of the first weight's others, best first.
  [[nodiscard]] std::vector<std::string> ranked(std::int64_t tokens, int processors) const;

 private:
  void choose_decodes();
  /// Of the weights that have no share. The first may be given a plan other than its best.
  [[nodiscard]] double staged_cost(const Shares& shares, int tokens, int processors, const Plan* first = nullptr) const;

  std::vector<Workload> weights_;
  std::vector<std::size_t> by_size_;  // smallest first
  std::vector<SharedDecode> candidates_;
  std::vector<const SharedDecode*> decodes_;
  std::vector<std::shared_ptr<const Planner>> planners_;
};

}  // namespace qj::cuda
