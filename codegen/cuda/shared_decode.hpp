// Plans for templates/decode_siblings.cuh.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "codegen/cuda/decode_family.hpp"
#include "templates/sibling_arguments.cuh"

namespace qj::cuda {

/// The multiprocessors that each weight gets. One with none is not in the launch.
using Shares = std::array<int, gpu::kMostParts>;

/// One kernel with the decode loop of each format among the weights.
class SharedDecode {
 public:
  /// The first weight uses this arithmetic. One of the others that cannot takes a finer one.
  static std::optional<SharedDecode> fit(std::span<const Workload> weights, Arithmetic with, int tokens);

  [[nodiscard]] std::string text() const { return plans_.front()->text(); }
  [[nodiscard]] const Plan& plan(std::size_t weight) const { return *plans_[weight]; }
  /// Which of the kernel's loops reads it.
  [[nodiscard]] int loop(std::size_t weight) const { return loops_.at(weight); }
  [[nodiscard]] Program program() const;

  struct Deal {
    Shares shares;
    double cost;
  };
  /// Shares out the multiprocessors among the `chosen` weights, so that the last ends as soon as it can.
  [[nodiscard]] Deal deal(std::span<const std::size_t> chosen, int tokens, int processors) const;

 private:
  SharedDecode(std::span<const Workload> weights, std::vector<std::unique_ptr<const DecodeLoop>> plans);

  std::span<const Workload> weights_;
  std::vector<std::unique_ptr<const DecodeLoop>> plans_;  // for each weight
  std::array<int, gpu::kMostParts> loops_{};
};

}  // namespace qj::cuda
