// What a family of matmul kernels gives the planner. A new family is one template, and one file that implements this.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/cuda/program.hpp"
#include "codegen/cuda/workload.hpp"
#include "templates/schedule.cuh"

namespace qj::cuda {

/// The time of two things that go on at once. The higher the `sharpness`, the better the shorter hides.
inline double overlapped(double a, double b, double sharpness) {
  return std::pow(std::pow(a, sharpness) + std::pow(b, sharpness), 1 / sharpness);
}

/// A cost is raised by this much, so that a coarser arithmetic is chosen only where it is clearly faster.
inline double error_price(Arithmetic with) {
  return with == Arithmetic::int8 ? 1.06 : with == Arithmetic::f16_sums ? 1.02 : 1;
}

/// The registers that each thread gets if `warps` warps are spread over the four quarters of a multiprocessor.
inline int registers_for(int warps) {
  return std::min(kRegistersPerProcessor / 4 / gpu::kWarpSize / ceil_div(warps, 4) / 8 * 8, 255);
}

/// What a gpu::WeightRing takes of shared memory.
inline int ring_bytes(const Decoder& decoder, int depth, int height = 1) {
  return round_up(depth * (height * decoder.tile_bytes + (depth > 1 ? static_cast<int>(sizeof(gpu::Barrier)) : 0)), 16);
}

struct Launch {
  int blocks;
  bool paired = false;  // in clusters of two
  int pace = 0;         // see gpu::Pace
  gpu::EvenPanels panels{};
  gpu::Schedule schedule{};
};

/// What a plan's kernel needs around it.
struct Needs {
  int tile_tokens = 0;      // it reads staged activations in tiles of this many tokens; with 0, it reads x as it is
  int box_tokens = 0;       // and copies them in boxes of this many
  int split_row_tiles = 0;  // it may leave partial sums, of tiles that have this many tiles of rows
  Staging staging{};
  bool block_scaled = false;  // in place of all staging, it multiplies MXFP8 as it is stored: see tcgen05_family.hpp

  /// For each block.
  [[nodiscard]] std::size_t partial_bytes() const {
    return 2 * sizeof(float) * split_row_tiles * gpu::kTileRows * tile_tokens;
  }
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
  bool (*supports)(const Workload& workload);
  Plans (*candidates)(const Workload& workload);
};

extern const Family kDecodeFamily;
extern const Family kTiledFamily;
extern const Family kWgmmaFamily;

}  // namespace qj::cuda
