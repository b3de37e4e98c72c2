// Plans for templates/tcgen05.cuh.
#include "codegen/cuda/tcgen05_family.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "codegen/cuda/source.hpp"
#include "templates/tcgen05_arguments.cuh"

namespace qj::cuda {
namespace {

using Box = gpu::ScaledTile;

constexpr int kPairRows = 2 * Box::kRows;                         // of x, and of the weights
constexpr int kWeightBytes = Box::kBytes + 2 * Box::kScaleBytes;  // that a block fetches for a stage
constexpr int kInputBytes = Box::kBytes + Box::kScaleBytes;

std::string name_for(FloatType output, bool gated) {
  return fmt::format("{}_{}{}", kTcgen05Name, name_of(output), gated ? "_gated" : "");
}

Program program_for(const Architecture& architecture, FloatType output, bool gated) {
  constexpr int kWarps = 6;
  constexpr int kOtherBytes = 18 << 10;  // barriers, and where the writers turn their chunks
  const int stages = (architecture.shared_bytes - kOtherBytes) / (kWeightBytes + kInputBytes);
  return assemble({.name = name_for(output, gated),
                   .header = "tcgen05.cuh",
                   .definitions = "",
                   .plan = element_alias("Out", output) + constants({{"kGated", gated ? 1 : 0}, {"kStages", stages}}),
                   .function = "Tcgen05<Plan>::run",
                   .arguments = "Tcgen05Arguments",
                   .threads = kWarps * gpu::kWarpSize,
                   .registers = 192,  // which leaves room for the small kernel before or after it
                   .shared_bytes = stages * (kWeightBytes + kInputBytes) + kOtherBytes});
}

class Tcgen05Plan final : public Plan {
 public:
  explicit Tcgen05Plan(const Workload& workload) : workload_(workload), problem_(workload.problem) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("{} tokens={} blocks=2 with=mxfp8", kTcgen05Name, Box::kRows);
  }
  [[nodiscard]] std::string kernel_name() const override { return name_for(problem_.output, problem_.gated()); }
  [[nodiscard]] Program program() const override {
    return program_for(workload_.architecture, problem_.output, problem_.gated());
  }
  [[nodiscard]] Needs needs() const override { return {.tile_tokens = Box::kRows, .block_scaled = true}; }

  /// Never fewer blocks than a pair.
  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const override {
    const gpu::Schedule schedule(static_cast<int>(workload_.halves() * problem_.n / kPairRows),
                                 ceil_div(tokens, kPairRows), false, static_cast<int>(problem_.k / Box::kK), 0, 0);
    const int pairs = std::clamp(std::min(processors, max_blocks) / 2, 1, schedule.whole_tiles());
    return {.blocks = 2 * pairs, .paired = true, .schedule = schedule};
  }

  /// No card has timed it. The rates are the published ones, and the latencies estimates from Hopper's.
  [[nodiscard]] double cost(int tokens, int processors) const override {
    constexpr double kStart = 3000;    // from the last kernel's end to the first product
    constexpr double kHandOver = 500;  // from a tile's last MMA, through the shared chunk, to the next tile's first
    constexpr double kWriting = 3000;  // which hides behind the next tile
    const Card& card = workload_.card;
    const Launch grid = launch(tokens, processors, processors);
    const int waves = ceil_div(grid.schedule.whole_tiles(), grid.blocks / 2);
    const double mma = Box::kBytes * kPairRows / card.products.block_scaled;
    const double feed =
        (kWeightBytes + kInputBytes * std::min(tokens, Box::kRows) / double{Box::kRows}) / card.l2_bytes_per_clock;
    const double tile = std::max(grid.schedule.k_tiles() * overlapped(mma, feed, 4) + kHandOver, kWriting);
    const double memory = workload_.memory_clocks(
        static_cast<double>(problem_.format->bytes(problem_.k) * (workload_.halves() * problem_.n + tokens)),
        processors);
    return kStart + (problem_.tiled_input_scales ? 0 : kRealignClocks) + overlapped(waves * tile, memory, 6) + kWriting;
  }

 private:
  const Workload& workload_;
  const Problem& problem_;
};

bool supports(const Workload& workload) {
  const Problem& problem = workload.problem;
  return workload.architecture.tcgen05 && problem.format->scales_apart && problem.tiled_weight_scales &&
         problem.scaled_input() && problem.experts == 0 && problem.n % kPairRows == 0 && problem.k % Box::kK == 0 &&
         workload.preferences.accumulate != Accumulate::f16;
}

Plans candidates(const Workload& workload) {
  Plans plans;
  plans.push_back(std::make_unique<Tcgen05Plan>(workload));
  return plans;
}

}  // namespace

const Family kTcgen05Family{supports, candidates};

Program realign_program() {
  return assemble({.name = "realign_mxfp8",
                   .header = "realign.cuh",
                   .definitions = "",
                   .plan = "",
                   .function = "realign<Plan>",
                   .arguments = "RealignArguments",
                   .threads = 64,
                   .registers = 48,
                   .shared_bytes = 0});
}

std::vector<Program> tcgen05_programs(const Architecture& architecture) {
  std::vector<Program> all{realign_program()};
  for (const FloatType output : {FloatType::f32, FloatType::f16, FloatType::bf16, FloatType::e4m3})
    for (const bool gated : {false, true}) all.push_back(program_for(architecture, output, gated));
  return all;
}

}  // namespace qj::cuda
