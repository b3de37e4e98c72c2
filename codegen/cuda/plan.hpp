// What a family of matmul kernels gives the planner. A new family is one template, and one file that implements this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cuda/decoder.hpp"
#include "codegen/cuda/program.hpp"
#include "codegen/cuda/target.hpp"
#include "codegen/problem.hpp"
#include "templates/schedule.cuh"

namespace qj::cuda {

/// A matmul on an architecture. It outlives its plans.
struct Workload {
  Problem problem;
  const Architecture& architecture;
  Decoder decoder;

  [[nodiscard]] int row_tiles() const { return static_cast<int>(ceil_div(problem.n, gpu::kTileRows)); }
  [[nodiscard]] int k_tiles() const { return static_cast<int>(ceil_div(problem.k, decoder.tile.k())); }
  /// The clocks in which these multiprocessors' share of the memory system delivers all the weights.
  [[nodiscard]] double memory_clocks(int processors) const {
    return static_cast<double>(problem.n * problem.row_bytes()) / (architecture.memory_bytes_per_clock * processors);
  }
};

struct Launch {
  int blocks;
  gpu::Schedule schedule;
};

/// What a plan's kernel needs around it.
struct Needs {
  int staged_tokens = 0;  // it reads f16 activations in boxes of this many tokens; with 0, it reads x as it is
  // For each block, in a launch that splits k:
  int counters = 0;
  std::size_t partial_bytes = 0;
};

/// A family's kernel with its parameters fixed, and a way to share work among its blocks. It serves any token count.
class Plan {
 public:
  virtual ~Plan() = default;

  /// The family's name, then name=value for each parameter.
  [[nodiscard]] virtual std::string text() const = 0;
  /// Equal for plans that differ only in how they launch one program.
  [[nodiscard]] virtual std::string kernel_name() const = 0;
  [[nodiscard]] virtual Program program() const = 0;
  [[nodiscard]] virtual Needs needs() const = 0;
  /// With at most `max_blocks` blocks. It runs for every launch, so it takes nanoseconds.
  [[nodiscard]] virtual Launch launch(int tokens, int processors, int max_blocks) const = 0;
  /// The expected clocks, from one such call's end to the next's.
  [[nodiscard]] virtual double cost(int tokens, int processors) const = 0;
};

using Plans = std::vector<std::unique_ptr<const Plan>>;

struct Family {
  bool (*supports)(const Architecture& architecture);
  Plans (*candidates)(const Workload& workload);
};

extern const Family kDecodeFamily;
extern const Family kWgmmaFamily;

}  // namespace qj::cuda
