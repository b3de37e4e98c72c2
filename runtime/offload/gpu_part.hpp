// The GPU's part of a call. Each batch is the ordinary matmul on all tokens, with ids in which only its own experts are
// not strays, and adds its slots' results to the rest. So a slot has the bits that it would with resident weights.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/offload/cpu_part.hpp"
#include "runtime/offload/feed.hpp"

namespace qj::offload {

/// What is prepared on the GPU for a problem.
struct GpuCode {
  std::unique_ptr<const Kernel> batch;
  std::vector<cuda::Function> steps;  // for each cuda::OffloadStep
};

/// To combine, the workspace begins with a line of sums for each slot.
std::size_t sum_bytes(const Problem& problem, std::int64_t tokens);

/// Queues all its work in the station's stream of kernels.
class GpuPart {
 public:
  /// `experts` are the GPU's, in rising order. `cpu` is null if they are all.
  GpuPart(Station& station, const GpuCode& code, const Problem& problem, const qj_matmul_args& whole, Routes routes,
          std::span<const int> experts, const CpuPart* cpu);

  /// Sends the CPU its inputs.
  void gather() const;
  /// Makes the slots' results ready to be added to, as they must be unless one batch writes them all.
  void blank();
  void multiply(const Batch& batch) const;
  /// Takes in the CPU's results.
  void merge() const;
  void combine() const;

 private:
  void send_notes(Routes routes, std::span<const int> experts);
  void launch(int step, std::int64_t jobs, const void* arguments) const;

  Station& station_;
  const GpuCode& code_;
  const Problem& problem_;
  const qj_matmul_args& whole_;
  const CpuPart* cpu_;
  int slots_;
  /// Its y has a row for each slot, and its biases and multipliers are those of the GPU's experts alone.
  qj_matmul_args args_;
  // These are on the GPU.
  gpu::Placement placement_{};
  int* batch_ids_;
  const gpu::RowMove* inputs_ = nullptr;
  const gpu::RowMove* results_ = nullptr;
};

}  // namespace qj::offload
