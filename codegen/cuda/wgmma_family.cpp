// Plans for templates/wgmma.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/cuda/decoder/decoder.hpp"
#include "codegen/cuda/plan.hpp"
#include "codegen/cuda/programs.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * gpu::kWarpSize;
constexpr int kProducerRegisters = 32;
constexpr int kStream = 0;

/// The registers that each thread gets if `warps` warps are spread over the four quarters of a multiprocessor.
int registers_for(int warps) {
  return std::min(kRegistersPerProcessor / 4 / gpu::kWarpSize / ceil_div(warps, 4), 255) / 8 * 8;
}

/// All of a multiprocessor's, less what a few blocks that stage and reduce take beside it.
int block_shared_bytes(const Architecture& architecture) {
  return architecture.shared_bytes - kReservedSharedBytes - 4 * (kReservedSharedBytes + 128);
}

struct Parameters {
  int tokens;  // in a tile
  int groups;  // of consumer warps
  int slabs;   // tiles of rows to a warp
  int split;   // the most parts that a tile of the last, partial wave is cut into; or kStream, for equal shares

  [[nodiscard]] int warps() const { return groups * kGroupWarps; }
  [[nodiscard]] int row_tiles() const { return warps() * slabs; }
  /// Only wide tiles are often repeated along the tokens, and so have a last one to narrow.
  [[nodiscard]] int narrow_tokens() const { return tokens >= 128 ? tokens / 2 : tokens; }
  /// Narrow tiles put several chunks behind one barrier.
  [[nodiscard]] int stage_chunks(const Tile& tile) const {
    return std::min(tile.k() / gpu::kChunkK, std::clamp(128 / tokens, 1, 4));
  }
  /// Whether a warp decodes while its own MMAs run. With enough other warps, the registers are better saved.
  [[nodiscard]] bool overlap() const { return groups <= 2 || (groups == 3 && tokens > 64); }
  /// A consumer's sums, its decoders' state, and all else, with some to spare.
  [[nodiscard]] int wanted_registers() const {
    const int others = tokens > 32 ? 64 : 56;
    return round_up(slabs * (tokens / 2 + 16) + (overlap() ? 96 : others), 8);
  }
  /// What consumers can have once a whole group of producers has given up the rest.
  [[nodiscard]] int most_registers() const {
    return std::min((registers_for(warps() + kGroupWarps) * (groups + 1) - kProducerRegisters) / groups, 255) / 8 * 8;
  }
  [[nodiscard]] int launch_registers() const { return std::min(wanted_registers(), registers_for(warps() + 1)); }
};

/// How shared memory is divided between the two rings.
struct Rings {
  int depth;   // of each warp's weights
  int stages;  // of activations

  Rings(const Workload& workload, const Decoder& decoder, const Parameters& p) {
    constexpr int kBarrierBytes = 2048;
    const int bytes = block_shared_bytes(workload.architecture) - decoder.codebook_bytes - kBarrierBytes;
    const int weight_bytes = p.row_tiles() * decoder.tile_bytes;
    // Few tokens are bound by memory, and fetch what they can while the activations are staged. For more, early
    // weights would only hold up the staging. Activations get the rest.
    depth = std::clamp(((p.tokens <= 32 ? 112 : 64) << 10) / weight_bytes, 2, 6);
    stages =
        std::min((bytes - depth * weight_bytes) / (p.stage_chunks(workload.tile) * p.tokens * gpu::kChunkK * 2), 8);
  }
};

std::string define_wgmma(int tokens) {
  const int sums = tokens / 2;
  std::string registers = "%0";
  std::string operands = "QJ_SUMS(0)";
  for (int i = 1; i < sums; ++i) registers += fmt::format(",{}%{}", i % 16 == 0 ? "\"\n    \"" : "", i);
  for (int i = 4; i < sums; i += 4) operands += fmt::format(",{}QJ_SUMS({})", i % 32 == 0 ? "\n    " : " ", i);
  return fmt::format("QJ_DEFINE_WGMMA({},\n    \"{{{}}}, {{%{},%{},%{},%{}}}, %{}\",\n    {})\n\n", tokens, registers,
                     sums, sums + 1, sums + 2, sums + 3, sums + 4, operands);
}

class WgmmaPlan final : public Plan {
 public:
  WgmmaPlan(const Workload& workload, std::shared_ptr<const Decoder> decoder, Parameters parameters)
      : workload_(workload),
        decoder_(std::move(decoder)),
        p_(parameters),
        panels_(ceil_div(workload.row_tiles(), p_.row_tiles())),
        k_tiles_(workload.k_tiles()),
        pace_(static_cast<int>(2 * p_.slabs * decoder_->tile_bytes / workload.architecture.memory_bytes_per_clock)) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("wgmma tokens={} groups={} slabs={} split={}", p_.tokens, p_.groups, p_.slabs,
                       p_.split == kStream ? "stream" : std::to_string(p_.split));
  }

  [[nodiscard]] std::string kernel_name() const override {
    return fmt::format("wgmma_{}_t{}g{}s{}", decoder_->name, p_.tokens, p_.groups, p_.slabs);
  }

  [[nodiscard]] Program program() const override {
    // One producer warp is enough, unless the consumers need the registers of a whole group of them.
    const bool uneven = p_.wanted_registers() > p_.launch_registers();
    const Rings rings(workload_, *decoder_, p_);
    std::string definitions = decoder_->source + define_wgmma(p_.tokens);
    if (p_.narrow_tokens() != p_.tokens) definitions += define_wgmma(p_.narrow_tokens());
    return assemble({.name = kernel_name(),
                     .header = "wgmma.cuh",
                     .definitions = definitions,
                     .plan = element_alias("Out", workload_.problem.output) +
                             constants({{"kTokens", p_.tokens},
                                        {"kNarrowTokens", p_.narrow_tokens()},
                                        {"kGroups", p_.groups},
                                        {"kSlabs", p_.slabs},
                                        {"kOverlap", p_.overlap() ? 1 : 0},
                                        {"kStages", rings.stages},
                                        {"kStageChunks", p_.stage_chunks(workload_.tile)},
                                        {"kDepth", rings.depth},
                                        {"kConsumerRegisters", uneven ? p_.most_registers() : 0},
                                        {"kProducerRegisters", kProducerRegisters}}),
                     .function = "Wgmma<Weights, Plan>::run",
                     .arguments = "MatmulArguments",
                     .threads = p_.groups * kGroupThreads + (uneven ? kGroupThreads : gpu::kWarpSize),
                     .registers = p_.launch_registers(),
                     .shared_bytes = block_shared_bytes(workload_.architecture)});
  }

  [[nodiscard]] Needs needs() const override {
    return {.staged_tokens = p_.tokens, .split_row_tiles = p_.split == 1 ? 0 : p_.row_tiles()};
  }

  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const override {
    const int token_tiles = ceil_div(tokens, p_.tokens);
    const bool narrow = p_.narrow_tokens() < p_.tokens && (tokens - 1) % p_.tokens < p_.narrow_tokens();
    const int tiles = panels_ * token_tiles;
    const int blocks = std::min(processors, max_blocks);
    const int left_over = tiles % blocks;
    int shares = 0;
    if (left_over > 0 && p_.split != 1)
      shares = p_.split == kStream ? blocks : left_over * std::min(p_.split, blocks / left_over);
    const gpu::Schedule schedule(panels_, token_tiles, narrow, k_tiles_, shares > left_over ? left_over : 0, shares);
    return {.blocks = std::max(std::min(schedule.whole_tiles(), blocks), schedule.shares()),
            .pace = pace_,
            .schedule = schedule};
  }

  [[nodiscard]] double cost(int tokens, int processors) const override {
    // Fitted to an H100.
    constexpr double kStart = 5200;    // from the last kernel's end, through staging, to the first MMA
    constexpr double kCrowded = 1800;  // blocks that start late, for want of registers beside a staging block
    constexpr double kReduce = 2350;
    constexpr double kBytesReduced = 13;  // to a multiprocessor and clock
    constexpr double kPowerShare = 0.35;  // the clock is held to a power limit, so idle multiprocessors speed the rest
    constexpr double kIdleMemory = 0.3;   // though they fetch nothing
    constexpr double kStagedBytes = 3.6;  // of each activation, as if all came from memory
    constexpr double kUnsharedReads = 0.3;  // activations that blocks at different k no longer find in L2

    const Architecture& architecture = workload_.architecture;
    const gpu::Schedule schedule = launch(tokens, processors, processors).schedule;
    const double activations = static_cast<double>(tokens) * static_cast<double>(workload_.problem.k);
    const double chunk_bytes = 2.0 * p_.tokens * workload_.tile.k();
    const double tile_bytes = 4.0 * p_.row_tiles() * gpu::kTileRows * std::min(p_.tokens, tokens);
    const bool split = schedule.split_tiles() > 0;
    const bool ragged = split && k_tiles_ * gpu::Schedule::kWideCost % schedule.share() != 0;

    // The busiest block's way through its whole tiles and its share, and the average block's.
    const double narrow = unit_clocks(p_.narrow_tokens()) / unit_clocks(p_.tokens);
    const int waves = ceil_div(schedule.whole_tiles(), processors);
    const int wide_waves = ceil_div(std::min(schedule.wide_tiles(), schedule.whole_tiles()), processors);
    const double whole_units = (wide_waves + narrow * (waves - wide_waves)) * k_tiles_;
    const double shared_units =
        split ? std::ceil(schedule.share() /
                          (schedule.wide_tiles() > 0 ? gpu::Schedule::kWideCost : gpu::Schedule::kNarrowCost / narrow))
              : 0;
    const int narrow_tiles = schedule.whole_tiles() + schedule.split_tiles() - schedule.wide_tiles();
    const double mean_units = (schedule.wide_tiles() + narrow * narrow_tiles) * k_tiles_ / processors;

    const double feed = (chunk_bytes + p_.row_tiles() * decoder_->tile_bytes) / architecture.l2_bytes_per_clock;
    const double unshared =
        ragged ? kUnsharedReads * std::min(2 * activations / static_cast<double>(architecture.typical.l2_bytes), 1.0)
               : 0;
    const double unit = overlapped(unit_clocks(p_.tokens), feed, 4);
    const double shared_unit =
        overlapped(unit_clocks(p_.tokens), feed + unshared * chunk_bytes / architecture.memory_bytes_per_clock, 4);
    const int epilogues = waves + (split ? 1 : 0) + (ragged ? 1 : 0);
    const double busiest =
        whole_units * unit + shared_units * shared_unit + epilogues * tile_bytes / architecture.l2_bytes_per_clock;
    const double compute = (1 - kPowerShare) * busiest + kPowerShare * mean_units * unit;
    const double memory =
        workload_.weight_clocks(processors) * (1 + kIdleMemory * (1 - mean_units / (whole_units + shared_units)));

    const int parts = schedule.shares() + (ragged ? schedule.split_tiles() : 0);
    const double reduce = split ? kReduce + parts * tile_bytes / processors / kBytesReduced : 0;
    return kStart + (crowded() ? kCrowded : 0) + workload_.memory_clocks(activations * kStagedBytes, processors) +
           overlapped(compute, memory, 6) + reduce;
  }

 private:
  /// For all of a block's warps to decode and multiply one k tile. The two share the register file, and overlap poorly.
  [[nodiscard]] double unit_clocks(int width) const {
    constexpr double kPerInstruction = 2.25;
    constexpr double kPerInstructionAlone = 3.5;  // with no other warp to fill the gaps
    constexpr double kPerExtraSlab = 0.1;
    const double mma = 1.05 * kGroupWarps * gpu::kTileRows * width * workload_.tile.k() /
                       workload_.architecture.tensor_products_per_clock;
    const double together = p_.groups * overlapped(mma, kPerInstruction * decoder_->instructions, 1.25);
    return p_.slabs * (1 + kPerExtraSlab * (p_.slabs - 1)) *
           overlapped(together, kPerInstructionAlone * decoder_->instructions, 4);
  }

  /// Whether a quarter of a multiprocessor lacks the registers for its warps of this kernel and of the staging kernel.
  [[nodiscard]] bool crowded() const {
    const StagingBlock staging(workload_.problem);
    const int registers =
        (p_.groups + 1) * p_.launch_registers() + ceil_div(staging.threads, kGroupThreads) * staging.registers;
    return staging.threads > kGroupThreads && registers > kRegistersPerProcessor / kGroupThreads;
  }

  const Workload& workload_;
  std::shared_ptr<const Decoder> decoder_;
  Parameters p_;
  int panels_;
  int k_tiles_;
  int pace_;  // half of memory's rate, which leaves it room for the kernels that are finishing
};

Plans candidates(const Workload& workload) {
  constexpr int kSpareRegisters = 24;  // of those wanted, this many can be done without
  const auto decoder = std::make_shared<const Decoder>(scaled_decoder(workload.problem));
  Plans plans;
  for (const int tokens : {8, 16, 32, 48, 64, 96, 128, 192, 256})
    for (const auto& [groups, slabs] : {std::pair{1, 1}, {2, 1}, {3, 1}, {4, 1}, {2, 2}}) {
      const Parameters shape{.tokens = tokens, .groups = groups, .slabs = slabs, .split = 1};
      if (slabs > 1 && tokens < 64) continue;
      if (shape.wanted_registers() - kSpareRegisters > shape.most_registers() ||
          Rings(workload, *decoder, shape).stages < 3)
        continue;
      for (const int split : {1, 2, 3, 4, 8, kStream})
        plans.push_back(std::make_unique<WgmmaPlan>(workload, decoder, Parameters{tokens, groups, slabs, split}));
    }
  return plans;
}

}  // namespace

const Family kWgmmaFamily{[](const Architecture& architecture) { return architecture.wgmma; }, candidates};

}  // namespace qj::cuda
