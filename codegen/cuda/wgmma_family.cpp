// Plans for templates/wgmma.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/cuda/plan.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * gpu::kWarpSize;
constexpr int kStream = 0;

struct Parameters {
  int tokens;  // in a tile
  int groups;  // of consumer warps
  int slabs;   // tiles of rows to a warp
  int stages;  // of activations
  int depth;   // of each warp's ring of weights
  int split;   // the most parts that a tile of the last, partial wave is cut into; or kStream, to balance exactly

  [[nodiscard]] int warps() const { return groups * kGroupWarps; }
  [[nodiscard]] int row_tiles() const { return warps() * slabs; }
  /// Only wide tiles are ever repeated along the tokens, and so have a last one to narrow.
  [[nodiscard]] int narrow_tokens() const { return tokens >= 128 ? tokens / 2 : tokens; }
  /// Narrow tiles put several chunks behind one barrier.
  [[nodiscard]] int stage_chunks(const Tile& tile) const {
    return std::min(tile.k() / gpu::kChunkK, tokens <= 32 ? 4 : tokens <= 64 ? 2 : 1);
  }
  /// A consumer's sums, its decoders' state, and all else.
  [[nodiscard]] int registers() const { return round_up(slabs * (tokens / 2 + 16) + 68, 8); }
};

/// The registers that each thread gets if `warps` warps are spread over the four quarters of a multiprocessor.
int registers_for(int warps) { return std::min(kRegistersPerProcessor / 4 / gpu::kWarpSize / ceil_div(warps, 4), 255) / 8 * 8; }

constexpr int kProducerRegisters = 32;

/// What consumers can have once a whole group of producers has given up the rest.
int most_registers(int groups) {
  return std::min((registers_for((groups + 1) * kGroupWarps) * (groups + 1) - kProducerRegisters) / groups, 255) / 8 * 8;
}

std::string define_wgmma(int tokens) {
  const int sums = tokens / 2;
  std::string registers = "%0";
  std::string operands = "QJ_SUMS(0)";
  for (int i = 1; i < sums; ++i) registers += fmt::format(",{}%{}", i % 16 == 0 ? "\"\n    \"" : "", i);
  for (int i = 4; i < sums; i += 4) operands += fmt::format(",{}QJ_SUMS({})", i % 32 == 0 ? "\n    " : " ", i);
  return fmt::format("QJ_DEFINE_WGMMA({},\n    \"{{{}}}, {{%{},%{},%{},%{}}}, %{}\",\n    {})\n\n", tokens, registers, sums,
                     sums + 1, sums + 2, sums + 3, sums + 4, operands);
}

class WgmmaPlan final : public Plan {
 public:
  WgmmaPlan(const Workload& workload, Parameters parameters)
      : workload_(workload),
        p_(parameters),
        panels_(ceil_div(workload.row_tiles(), p_.row_tiles())),
        k_tiles_(workload.k_tiles()) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("wgmma tokens={} groups={} slabs={} stages={} depth={} split={}", p_.tokens, p_.groups, p_.slabs,
                       p_.stages, p_.depth, p_.split == kStream ? "stream" : std::to_string(p_.split));
  }

  [[nodiscard]] std::string kernel_name() const override {
    return fmt::format("wgmma_{}_t{}g{}s{}x{}d{}", workload_.decoder.name, p_.tokens, p_.groups, p_.slabs, p_.stages, p_.depth);
  }

  [[nodiscard]] Program program() const override {
    // One producer warp is enough, unless the consumers need the registers of a whole group of them.
    const int even_registers = registers_for(p_.warps() + 1);
    const bool uneven = p_.registers() > even_registers;
    std::string definitions = workload_.decoder.source + define_wgmma(p_.tokens);
    if (p_.narrow_tokens() != p_.tokens) definitions += define_wgmma(p_.narrow_tokens());
    return assemble({.name = kernel_name(),
                     .header = "wgmma.cuh",
                     .definitions = definitions,
                     .plan = element_alias("Out", workload_.problem.output) +
                             constants({{"kTokens", p_.tokens},
                                        {"kNarrowTokens", p_.narrow_tokens()},
                                        {"kGroups", p_.groups},
                                        {"kSlabs", p_.slabs},
                                        {"kStages", p_.stages},
                                        {"kStageChunks", p_.stage_chunks(workload_.decoder.tile)},
                                        {"kDepth", p_.depth},
                                        {"kConsumerRegisters", uneven ? most_registers(p_.groups) : 0},
                                        {"kProducerRegisters", kProducerRegisters}}),
                     .function = "Wgmma<Weights, Plan>::run",
                     .arguments = "MatmulArguments",
                     .threads = p_.groups * kGroupThreads + (uneven ? kGroupThreads : gpu::kWarpSize),
                     .registers = std::min(p_.registers(), even_registers),
                     .shared_bytes = block_shared_bytes(workload_.architecture)});
  }

  [[nodiscard]] Needs needs() const override {
    if (p_.split == 1) return {.staged_tokens = p_.tokens};
    return {.staged_tokens = p_.tokens,
            .counters = p_.warps(),
            .partial_bytes = 2 * sizeof(float) * p_.row_tiles() * gpu::kTileRows * p_.tokens};
  }

  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const override {
    gpu::Schedule schedule{};
    schedule.panels = panels_;
    schedule.token_tiles = ceil_div(tokens, p_.tokens);
    const bool narrow = p_.narrow_tokens() < p_.tokens && (tokens - 1) % p_.tokens < p_.narrow_tokens();
    schedule.wide_token_tiles = schedule.token_tiles - (narrow ? 1 : 0);
    schedule.k_tiles = k_tiles_;

    const int blocks = std::min(processors, max_blocks);
    const int tiles = schedule.tiles();
    const int left_over = tiles % blocks;
    const int parts = left_over == 0 ? 1 : std::min({p_.split == kStream ? blocks : p_.split, blocks / left_over, k_tiles_});
    const bool stream = p_.split == kStream && left_over > 0;
    // Streaming the last full wave too leaves each block a whole tile's worth, and so each tile at most two parts.
    schedule.whole_tiles = stream ? std::max(tiles - left_over - blocks, 0) : parts > 1 ? tiles - left_over : tiles;
    const int cost = schedule.cost_before(schedule.units());
    schedule.share = std::max(ceil_div(cost, stream ? blocks : std::max(left_over * parts, 1)), gpu::Schedule::kWideCost);
    return {std::max(std::min(schedule.whole_tiles, blocks), ceil_div(cost, schedule.share)), schedule};
  }

  [[nodiscard]] double cost(int tokens, int processors) const override {
    const auto [blocks, schedule] = launch(tokens, processors, processors);
    const Architecture& architecture = workload_.architecture;
    const int steps = workload_.decoder.tile.k() / gpu::kStepK;
    const double mma = p_.tokens * steps * 1024 / architecture.tensor_products_per_clock;
    const double decode = workload_.decoder.instructions + 4.0 * steps + 60;
    const double unit = p_.slabs * std::max({p_.groups * (mma + 0.1 * decode), p_.groups * decode * 1.2, mma + 2 * decode});
    const int waves = ceil_div(schedule.whole_tiles, blocks);
    const bool split = schedule.units() > 0;
    const double shared_units = split ? std::ceil(static_cast<double>(schedule.share) / gpu::Schedule::kWideCost) : 0;
    const double tile_bytes = 4.0 * p_.row_tiles() * gpu::kTileRows * p_.tokens;
    const double parts = split ? std::max(2.0, k_tiles_ / shared_units) : 0;
    const double compute = (waves * k_tiles_ + shared_units) * unit + (waves + (split ? 1 : 0)) * tile_bytes / 48 +
                           (split ? 2500 + parts * tile_bytes / 48 : 0);
    return 7000 + std::pow(std::pow(compute, 4) + std::pow(std::max(workload_.memory_clocks(processors) - 5000, 0.0), 4), 0.25);
  }

  /// All of a multiprocessor's, less what two staging blocks take beside it.
  static int block_shared_bytes(const Architecture& architecture) {
    return architecture.shared_bytes - kReservedSharedBytes - 2 * (kReservedSharedBytes + 512);
  }

 private:
  const Workload& workload_;
  Parameters p_;
  int panels_;
  int k_tiles_;
};

/// Shares out shared memory between the two rings. False if they do not fit.
bool size_rings(const Workload& workload, Parameters& p) {
  constexpr int kBarrierBytes = 2048;
  constexpr int kDeepest = 16;
  const int bytes = WgmmaPlan::block_shared_bytes(workload.architecture) - workload.decoder.codebook_bytes - kBarrierBytes;
  const int stage_bytes = p.stage_chunks(workload.decoder.tile) * p.tokens * gpu::kChunkK * 2;
  const int weight_bytes = p.row_tiles() * workload.decoder.tile_bytes;
  // Activations come from L2, and need a few stages to cover its latency. Weights get the rest, and return the change.
  const int wanted_stages = p.tokens >= 96 ? 5 : 4;
  p.depth = std::clamp((bytes - wanted_stages * stage_bytes) / weight_bytes, 2, kDeepest);
  p.stages = std::min((bytes - p.depth * weight_bytes) / stage_bytes, 8);
  return p.stages >= 3;
}

Plans candidates(const Workload& workload) {
  Plans plans;
  for (const int tokens : {8, 16, 32, 48, 64, 96, 128, 192, 256})
    for (const int slabs : {1, 2})
      for (const int groups : {1, 2, 3, 4}) {
        Parameters p{.tokens = tokens, .groups = groups, .slabs = slabs, .stages = 0, .depth = 0, .split = 1};
        if (slabs == 2 && (groups == 1 || tokens < 64)) continue;
        if (p.registers() > most_registers(groups) + 24 || !size_rings(workload, p)) continue;
        for (const int split : {1, 2, 3, 4, 8, kStream}) {
          p.split = split;
          plans.push_back(std::make_unique<WgmmaPlan>(workload, p));
        }
      }
  return plans;
}

}  // namespace

const Family kWgmmaFamily{[](const Architecture& architecture) { return architecture.wgmma; }, candidates};

}  // namespace qj::cuda
