// How a matmul on our own kernels divides into planners, and the programs that they need.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "codegen/cuda/planner.hpp"

namespace qj::cuda {

class SiblingPlanner;

/// All that a class of cards fixes about a product. It has a planner, parts, or siblings.
struct ProductPlan {
  ProductPlan(Problem whole, Target target, const Preferences& preferences, std::string_view wanted);

  /// The index of the one that reads the first weight, on the class's typical card.
  [[nodiscard]] std::size_t main_program(std::int64_t tokens) const;

  Problem problem;
  std::unique_ptr<const Planner> planner;
  std::vector<ProductPlan> parts;
  std::shared_ptr<const SiblingPlanner> siblings;
  std::vector<Program> programs;  // those of each part in turn, then its own
};

}  // namespace qj::cuda
