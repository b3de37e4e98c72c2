// The GPU's part of a call. Each batch is the ordinary matmul on all tokens, with ids in which only its own experts are
// not strays, and adds its slots' results to the rest. So a slot has the bits that it would with resident weights.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "codegen/cuda/offload.hpp"
#include "runtime/offload/cpu_part.hpp"
#include "runtime/offload/feed.hpp"

namespace qj::offload {

/// Queues all its work in the station's stream of kernels.
class GpuPart {
 public:
  /// `experts` are the GPU's, in rising order. `cpu` is null if they are all.
  GpuPart(Station& station, Steps steps, Routes routes, std::span<const int> experts, const CpuPart* cpu);

  /// Sends the CPU its inputs.
  void gather() const;
  void multiply(const Batch& batch) const;
  /// Makes a step's results ready to be added to, as they must be unless one batch writes them all.
  void blank(std::size_t step) const;
  /// Takes in the CPU's results.
  void merge() const;
  void combine() const;

 private:
  void send_notes(Routes routes, std::span<const int> experts);
  void launch(const Step& step, cuda::OffloadHelper helper, std::int64_t jobs, const void* arguments) const;

  Station& station_;
  Steps steps_;
  const CpuPart* cpu_;
  int slots_;
  int experts_;
  /// Of each step. Their y has a row for each slot, and their biases and multipliers are of the GPU's experts alone.
  std::vector<qj_matmul_args> args_;
  // These are on the GPU.
  gpu::Placement placement_{};
  int* batch_ids_;
  const gpu::RowMove* inputs_ = nullptr;
  const gpu::RowMove* results_ = nullptr;
};

}  // namespace qj::offload
