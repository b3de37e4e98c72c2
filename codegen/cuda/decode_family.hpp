// Plans for templates/decode.cuh.
#pragma once

#include <memory>

#include "codegen/cuda/plan.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {

inline constexpr int kMostDecodeWarps = 16;

/// A plan whose loop can also be one of several in a kernel.
class DecodeLoop : public Plan {
 public:
  [[nodiscard]] virtual KernelText kernel_text() const = 0;
  /// The cost on `processors`, if memory takes `weight_clocks` to deliver all the weights of the launch.
  [[nodiscard]] virtual double cost_among(int tokens, int processors, double weight_clocks) const = 0;
  [[nodiscard]] Program program() const final { return assemble(kernel_text()); }
};

/// For blocks of `tokens` tokens. Null if the workload has none.
std::unique_ptr<const DecodeLoop> decode_loop(const Workload& workload, Arithmetic with, int tokens, int most_warps);

}  // namespace qj::cuda
