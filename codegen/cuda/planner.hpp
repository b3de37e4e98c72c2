// Chooses plans by their cost: first the few kernels that a problem gets on a class of cards, then, on a
// particular card, the plan among them for each token count.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cuda/plan.hpp"

namespace qj::cuda {

/// From here on there are so many waves that one plan serves.
inline constexpr std::int64_t kMostPlannedTokens = 32768;

class Planner {
 public:
  /// For one of several weights that read the same staged activations. It gets only plans that stage, and keeps to the
  /// arithmetic of the first weight's wherever it can.
  struct Sharing {
    const Planner* first;  // null for that one
  };

  /// `wanted` is empty, or some words of a plan's text. Only plans that have them all are then considered.
  Planner(const Problem& problem, Target target, const Preferences& preferences = {}, std::string_view wanted = {},
          std::optional<Sharing> sharing = {});

  [[nodiscard]] const Workload& workload() const { return *workload_; }
  /// Every candidate, best first.
  [[nodiscard]] std::vector<const Plan*> ranked(std::int64_t tokens, int processors) const;

  /// One plan for each of the kernels to compile.
  [[nodiscard]] const std::vector<const Plan*>& kernels() const { return kernels_; }

  /// A plan, and the index of its kernel.
  struct Option {
    const Plan* plan;
    int kernel;
  };
  /// Every plan that runs one of those kernels.
  [[nodiscard]] const std::vector<Option>& options() const { return options_; }
  /// An index into options().
  [[nodiscard]] int best_option(std::int64_t tokens, int processors) const;

 private:
  /// A function from a plan to what choosing it costs.
  [[nodiscard]] auto price(int tokens, int processors) const;
  void choose_kernels();
  void add_kernel(const Plan& chosen);

  std::unique_ptr<const Workload> workload_;
  const Planner* first_;
  Plans candidates_;
  std::vector<const Plan*> kernels_;
  std::vector<Option> options_;
};

}  // namespace qj::cuda
