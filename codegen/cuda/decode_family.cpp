// Plans for templates/decode.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/cuda/plan.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {
namespace {

struct Parameters {
  int tokens;  // to a block
  int warps;
  int panel;  // the most tiles of rows that a block takes at once
  int depth;  // of each warp's ring
};

/// Exactly two blocks fit a multiprocessor: one of this kernel, and one of the next.
int block_shared_bytes(const Architecture& architecture) { return architecture.shared_bytes / 2 - kReservedSharedBytes; }

class DecodePlan final : public Plan {
 public:
  DecodePlan(const Workload& workload, Parameters parameters) : workload_(workload), p_(parameters) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("decode tokens={} warps={} panel={} depth={}", p_.tokens, p_.warps, p_.panel, p_.depth);
  }

  [[nodiscard]] std::string kernel_name() const override {
    return fmt::format("decode_{}_k{}_t{}w{}p{}d{}", workload_.decoder.name, workload_.problem.k, p_.tokens, p_.warps,
                       p_.panel, p_.depth);
  }

  [[nodiscard]] Program program() const override {
    const Problem& problem = workload_.problem;
    const int threads = p_.warps * gpu::kWarpSize;
    return assemble({.name = kernel_name(),
                     .header = "decode.cuh",
                     .definitions = workload_.decoder.source,
                     .plan = element_alias("In", problem.input) + element_alias("Out", problem.output) +
                             constants({{"kK", static_cast<int>(problem.k)},
                                        {"kTokens", p_.tokens},
                                        {"kWarps", p_.warps},
                                        {"kPanelTiles", p_.panel},
                                        {"kDepth", p_.depth}}),
                     .function = "decode<Weights, Plan>",
                     .arguments = "MatmulArguments",
                     .threads = threads,
                     .registers = kRegistersPerProcessor / 2 / threads / 8 * 8,
                     .shared_bytes = block_shared_bytes(workload_.architecture)});
  }

  [[nodiscard]] Needs needs() const override { return {}; }

  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const override {
    // The fewest panels that fit a block, then as many more as still leave the same number of waves.
    const std::int64_t token_tiles = ceil_div(tokens, p_.tokens);
    const std::int64_t jobs = round_up(ceil_div(workload_.row_tiles(), p_.panel) * token_tiles, processors);
    const int panels = static_cast<int>(std::min<std::int64_t>(jobs / token_tiles, workload_.row_tiles()));
    gpu::Schedule schedule{};
    schedule.panels = panels;
    schedule.token_tiles = static_cast<int>(token_tiles);
    return {static_cast<int>(std::min<std::int64_t>(panels * token_tiles, max_blocks)), schedule};
  }

  [[nodiscard]] double cost(int tokens, int processors) const override {
    const gpu::Schedule schedule = launch(tokens, processors, 1).schedule;
    const double waves = std::ceil(static_cast<double>(schedule.panels) * schedule.token_tiles / processors);
    const int rows = ceil_div(workload_.row_tiles(), schedule.panels);
    const int tiles = ceil_div(rows * workload_.k_tiles(), p_.warps);
    const int steps = workload_.decoder.tile.k() / gpu::kStepK;
    const double conversions = static_cast<double>(tiles - 1) / rows + 1;
    const double instructions = tiles * (workload_.decoder.instructions + steps + 90.0) + conversions * (40 + 2.0 * steps * p_.tokens);
    const double compute = 3000 + waves * (instructions * (p_.warps / 4.0 + 1.5) + 500);
    return std::pow(std::pow(compute, 4) + std::pow(workload_.memory_clocks(processors), 4), 0.25);
  }

 private:
  const Workload& workload_;
  Parameters p_;
};

Plans candidates(const Workload& workload) {
  constexpr int kTallestPanel = 10;
  constexpr int kDeepest = 8;
  const int even_share = ceil_div(workload.row_tiles(), workload.architecture.typical.processors);
  Plans plans;
  for (const int tokens : {1, 2, 4}) {
    if (workload.decoder.tile.k() * tokens < 2 * gpu::kChunkK) continue;  // a section is at least two steps
    for (const int warps : {8, 12, 16}) {
      if (tokens == 4 && warps > 8) continue;
      // Beyond its own tokens, a kernel has several blocks to a panel, and so taller panels.
      const int panel = std::min(even_share * (tokens == 4 && even_share <= 2 ? 4 : 1), kTallestPanel);
      const int sums_bytes = panel * gpu::kTileRows * tokens * 4;
      const int warp_bytes = (block_shared_bytes(workload.architecture) - workload.decoder.codebook_bytes - 32) / warps;
      const int depth = std::min((warp_bytes - sums_bytes - 16) / (workload.decoder.tile_bytes + 8), kDeepest);
      if (depth >= 2) plans.push_back(std::make_unique<DecodePlan>(workload, Parameters{tokens, warps, panel, depth}));
    }
  }
  return plans;
}

}  // namespace

const Family kDecodeFamily{[](const Architecture& architecture) { return architecture.bulk_copies; }, candidates};

}  // namespace qj::cuda
