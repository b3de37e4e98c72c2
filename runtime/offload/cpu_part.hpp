// The CPU's part of a call: a matmul of its own on the tokens that its experts have, in which other slots are strays.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/offload/crew.hpp"
#include "runtime/offload/station.hpp"
#include "templates/offload_arguments.cuh"

namespace qj::offload {

/// A host copy of a call's ids, and of its slot weights if it combines.
struct Routes {
  std::span<const std::int32_t> ids;
  std::span<float> weights;
};

class CpuPart {
 public:
  /// `kernel` is the problem's, with f32 output. The CPU combines a token's slots itself, since that leaves fewer
  /// bytes for the link. Its sum is to stand for the first of them, so their weights in `routes` become 1, and then 0.
  CpuPart(Station& station, const Kernel& kernel, const Problem& problem, const qj_matmul_args& whole, Routes routes,
          std::span<const int> experts);

  /// Where x is to be gathered, and where the results will be.
  [[nodiscard]] const qj_matmul_args& args() const { return args_; }
  /// From rows of the caller's x to rows of that one.
  [[nodiscard]] std::span<const gpu::RowMove> inputs() const { return inputs_; }
  /// From rows of its y to slots.
  [[nodiscard]] std::span<const gpu::RowMove> results() const { return results_; }

  /// Any number of threads may join in, at any time. It is done when all have returned.
  void work(const Crew& crew);
  [[nodiscard]] std::chrono::steady_clock::time_point finish_time() const { return finish_time_; }

 private:
  void take_slots(const Problem& problem, Routes routes, std::span<const int> experts);

  const Event& gathered_;
  const Kernel& kernel_;
  int slices_;
  qj_matmul_args args_;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
  std::vector<gpu::RowMove> inputs_, results_;
  // Of steps: the wait for x, then each stage's slices.
  std::atomic<int> claimed_ = 0;
  std::atomic<int> finished_ = 0;
  std::chrono::steady_clock::time_point finish_time_;
};

}  // namespace qj::offload
