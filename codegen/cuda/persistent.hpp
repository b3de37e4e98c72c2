// What the plans of persistent families share: how tiles are dealt to blocks, and what a whole call then costs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codegen/cuda/experts.hpp"
#include "codegen/cuda/plan.hpp"

namespace qj::cuda {

/// The most parts that a tile of the last, partial wave is cut into; or kStream, for equal shares.
inline constexpr int kStream = 0;
/// The tiles of a mixture of experts are many, and only the device knows how many, so they stay whole.
inline std::vector<int> splits(const Problem& problem) {
  return problem.experts > 0 ? std::vector{1} : std::vector{1, 2, 3, 4, 8, kStream};
}

/// What gpu::Epilogue takes of shared memory.
inline int epilogue_bytes(const Problem& problem, int warps, int height) {
  if (problem.scaled_output()) return warps * height << 10;
  return problem.gated() && height == 1 ? warps << 10 : 16;
}

struct Tiling {
  int row_tiles;
  int tokens;
  int narrow_tokens;  // what the last tile of tokens may shrink to
  int split;
  bool paired = false;  // two blocks take a panel together, each with `row_tiles` of it
};

/// A family's own terms of the cost, in clocks.
struct Timing {
  double start;             // from the last kernel's end, through staging, to the first product
  double unit;              // for a block to take in one k tile, decode it and multiply it
  double narrow_unit;       // the same for a narrow tile
  double memory_share = 1;  // of the time that reading the weights should take
  double reduce_launch;
};

class PersistentPlan : public Plan {
 public:
  [[nodiscard]] Needs needs() const final;
  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const final;
  [[nodiscard]] double cost(int tokens, int processors) const final;

 protected:
  PersistentPlan(const Workload& workload, std::shared_ptr<const Decoder> decoder, Staging staging, Tiling tiling,
                 Timing timing);

  [[nodiscard]] const Workload& workload() const { return workload_; }
  [[nodiscard]] const Decoder& decoder() const { return *decoder_; }
  [[nodiscard]] const Staging& staging() const { return staging_; }
  /// The words that end the plan's text.
  [[nodiscard]] std::string split_and_arithmetic() const;

 private:
  /// A call's work, counted in k tiles of a wide tile.
  struct Load {
    double busiest;  // block's
    double mean;
    double tiles_written;  // by the busiest
  };

  [[nodiscard]] Load dense_load(const gpu::Schedule& schedule, int teams) const;
  [[nodiscard]] Load experts_load(const Slots& slots, int panels, int teams) const;
  [[nodiscard]] int parts_per_share(const gpu::Schedule& schedule) const;
  [[nodiscard]] double reduce_clocks(const gpu::Schedule& schedule, double part_bytes_per_processor) const;

  const Workload& workload_;
  std::shared_ptr<const Decoder> decoder_;
  Staging staging_;
  Tiling tiling_;
  Timing timing_;
  int k_tiles_;
  int pace_;  // two thirds of memory's rate, which leaves it room for the kernels that are finishing
};

}  // namespace qj::cuda
