// The CPU's part of a call: matmuls of its own on the tokens that its experts have, in which other slots are strays.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/offload/crew.hpp"
#include "runtime/offload/station.hpp"
#include "runtime/offload/step.hpp"
#include "templates/offload_arguments.cuh"

namespace qj::offload {

class CpuPart {
 public:
  /// The CPU combines a token's slots itself, since that leaves fewer bytes for the link. Its sum is to stand for the
  /// first of them, so their weights in `routes` become 1, and then 0.
  CpuPart(Station& station, Steps steps, Routes routes, std::span<const int> experts);

  /// Where x is to be gathered, and where the results will be.
  [[nodiscard]] const qj_matmul_args& first() const { return runs_.front().args; }
  [[nodiscard]] const qj_matmul_args& last() const { return runs_.back().args; }
  /// From rows of the caller's x to rows of that one.
  [[nodiscard]] std::span<const gpu::RowMove> inputs() const { return inputs_; }
  /// From rows of its y to slots.
  [[nodiscard]] std::span<const gpu::RowMove> results() const { return results_; }

  /// Any number of threads may join in, at any time. It is done when all have returned.
  void work(Crew& crew);
  [[nodiscard]] std::chrono::steady_clock::time_point finish_time() const { return finish_time_; }

 private:
  struct Run {
    const Kernel* kernel;
    qj_matmul_args args;
  };

  /// Returns how many tokens they belong to.
  int take_slots(Steps steps, Routes routes, std::span<const int> experts);

  const Event& gathered_;
  int slices_;
  std::vector<Run> runs_;  // of each step
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
  std::vector<gpu::RowMove> inputs_, results_;
  // Of jobs: the wait for x, then the slices of each stage of each run.
  std::atomic<int> claimed_ = 0;
  std::atomic<int> finished_ = 0;
  std::chrono::steady_clock::time_point finish_time_;
};

}  // namespace qj::offload
