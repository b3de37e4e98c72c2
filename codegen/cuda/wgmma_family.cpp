// Plans for templates/wgmma.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/cuda/persistent.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {
namespace {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * gpu::kWarpSize;
constexpr int kProducerRegisters = 32;

/// All of a multiprocessor's, less what a few blocks that stage and reduce take beside it.
int block_shared_bytes(const Architecture& architecture) {
  constexpr int kHelperBytes = 1024 + 128;  // what the system keeps for a block, and the least that one can ask for
  return architecture.shared_bytes - 4 * kHelperBytes;
}

struct Parameters {
  int tokens;      // in a tile
  int groups;      // of consumer warps
  bool floats;     // the weights are floats, which take much of L2's time
  bool experts;    // whose tiles are found through memory
  int blocks = 1;  // that share each tile of activations

  [[nodiscard]] int warps() const { return groups * kGroupWarps; }
  /// Only wide tiles are often repeated along the tokens, and so have a last one to narrow. With 144, three groups
  /// have no registers for a second loop.
  [[nodiscard]] int narrow_tokens() const { return tokens >= 128 && tokens != 144 ? tokens / 2 : tokens; }
  [[nodiscard]] int most_blocks() const { return floats ? tokens / narrow_tokens() : 1; }
  /// Narrow tiles put several chunks behind one barrier.
  [[nodiscard]] int stage_chunks(const Tile& tile) const {
    return std::min(tile.k() / gpu::kChunkK, std::clamp(128 / tokens, 1, 4));
  }
  /// Of the last k tile, in whole stages. Leaving out its padding takes registers that the widest tiles lack.
  [[nodiscard]] int last_chunks(const Workload& workload) const {
    const int tile_k = workload.tile.k();
    const int k =
        wanted_registers() > most_registers() ? tile_k : static_cast<int>(workload.problem.k - 1) % tile_k + 1;
    return round_up(ceil_div(k, gpu::kChunkK), stage_chunks(workload.tile));
  }
  /// Whether a warp decodes while its own MMAs run. With enough other warps, the registers are better saved.
  [[nodiscard]] bool overlap() const { return groups <= 2 || (groups == 3 && tokens > 64); }
  /// A consumer's sums, its decoder's state, and all else, with some to spare.
  [[nodiscard]] int wanted_registers() const {
    const int others = tokens > 32 ? 80 : 72;
    return round_up(tokens / 2 + (overlap() ? 112 : others), 8);
  }
  /// What consumers can have once a whole group of producers has given up the rest.
  [[nodiscard]] int most_registers() const {
    return std::min((registers_for(warps() + kGroupWarps) * (groups + 1) - kProducerRegisters) / groups, 255) / 8 * 8;
  }
  [[nodiscard]] int launch_registers() const {
    return std::min(wanted_registers() + (experts ? 8 : 0), registers_for(warps() + 1));
  }
};

/// How shared memory is divided between the two rings.
struct Rings {
  int depth;   // of each warp's weights
  int stages;  // of activations

  Rings(const Workload& workload, const Decoder& decoder, const Parameters& p) {
    constexpr int kBarrierBytes = 2048;
    constexpr int kMostWeightBytes = 176 << 10;
    const int bytes = block_shared_bytes(workload.architecture) - decoder.codebook_bytes - kBarrierBytes -
                      epilogue_bytes(workload.problem, p.warps(), 1);
    const int weight_bytes = p.warps() * decoder.tile_bytes;
    // Few tokens are bound by memory, and fetch what they can while the activations are staged. For more, early
    // weights would only hold up the staging. Activations get the rest.
    const int wanted = std::max((64 << 10) / weight_bytes, p.tokens <= 32 ? 4 : 2);
    depth = std::clamp(std::min(wanted, kMostWeightBytes / weight_bytes), 2, 6);
    stages =
        std::min((bytes - depth * weight_bytes) / (p.stage_chunks(workload.tile) * p.tokens * gpu::kChunkK * 2), 8);
  }
};

std::string define_wgmma(int tokens, Arithmetic with) {
  const int sums = tokens / 2;
  std::string registers = "%0";
  std::string operands = "QJ_SUMS(0)";
  for (int i = 1; i < sums; ++i) registers += fmt::format(",{}%{}", i % 16 == 0 ? "\"\n    \"" : "", i);
  for (int i = 4; i < sums; i += 4) operands += fmt::format(",{}QJ_SUMS({})", i % 32 == 0 ? "\n    " : " ", i);
  return fmt::format("QJ_DEFINE_WGMMA({}, {},\n    \"{{{}}}, {{%{},%{},%{},%{}}}, %{}\",\n    {})\n\n", tokens,
                     name_of(with), registers, sums, sums + 1, sums + 2, sums + 3, sums + 4, operands);
}

/// For a block to take in one k tile, decode it and multiply it by `width` tokens. Decoding and the tensor cores share
/// the register file, and overlap poorly. Fitted to an H100, like the constants below.
double unit_clocks(const Workload& workload, const Decoder& decoder, const Parameters& p, int width) {
  constexpr double kPerInstruction = 2.25;
  constexpr double kPerInstructionAlone = 3.5;  // with no other warp to fill the gaps
  constexpr double kPerTensorClock = 1.07;
  const int tile_k = workload.tile.k();
  const double mma = kPerTensorClock * kGroupWarps * gpu::kTileRows * width * tile_k / workload.card.products.f16;
  const double together = p.groups * overlapped(mma, kPerInstruction * decoder.instructions, 1.27);
  const double feed =
      (2.0 * width * tile_k / p.blocks + p.warps() * decoder.tile_bytes) / workload.card.l2_bytes_per_clock;
  return overlapped(overlapped(together, kPerInstructionAlone * decoder.instructions, 4), feed, 4);
}

/// Whether a quarter of a multiprocessor lacks the registers for its warps of this kernel and of the staging kernel.
bool crowded(const Workload& workload, const Parameters& p) {
  const StagingBlock staging(workload.problem, {});
  const int registers =
      (p.groups + 1) * p.launch_registers() + ceil_div(staging.threads, kGroupThreads) * staging.registers;
  return staging.threads > kGroupThreads && registers > kRegistersPerProcessor / kGroupThreads;
}

Timing timing(const Workload& workload, const Decoder& decoder, const Parameters& p) {
  constexpr double kCrowded = 1200;    // blocks start late if they do not fit beside a staging block
  constexpr double kLoneGroup = 1.03;  // one group alone stalls its fetches whenever it waits
  const double last = static_cast<double>(p.last_chunks(workload)) * gpu::kChunkK / workload.tile.k();
  const double done = (workload.k_tiles() - 1 + last) / workload.k_tiles();
  return {.start = 4900 + (crowded(workload, p) ? kCrowded : 0),
          .unit = done * unit_clocks(workload, decoder, p, p.tokens),
          .narrow_unit = done * unit_clocks(workload, decoder, p, p.narrow_tokens()),
          .memory_share = p.groups == 1 ? kLoneGroup : 1,
          .reduce_launch = 2300};
}

class WgmmaPlan final : public PersistentPlan {
 public:
  WgmmaPlan(const Workload& workload, const std::shared_ptr<const Decoder>& decoder, Arithmetic with, Parameters p,
            int split)
      : PersistentPlan(workload, decoder, {.with = with, .run = decoder->run},
                       {p.warps(), p.tokens, p.narrow_tokens(), split, p.blocks == 2}, timing(workload, *decoder, p)),
        p_(p) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("wgmma tokens={} groups={} blocks={} {}", p_.tokens, p_.groups, p_.blocks,
                       split_and_arithmetic());
  }

  [[nodiscard]] std::string kernel_name() const override {
    return fmt::format("wgmma_{}_t{}g{}_{}", decoder().name, p_.tokens, p_.groups, name_of(staging().with));
  }

  [[nodiscard]] Program program() const override {
    // One producer warp is enough, unless the consumers need the registers of a whole group of them.
    const bool uneven = p_.wanted_registers() > p_.launch_registers();
    const Rings rings(workload(), decoder(), p_);
    std::string definitions = decoder().source + define_wgmma(p_.tokens, staging().with);
    if (p_.narrow_tokens() != p_.tokens) definitions += define_wgmma(p_.narrow_tokens(), staging().with);
    return assemble({.name = kernel_name() + variant_suffix(workload().problem),
                     .header = "wgmma.cuh",
                     .definitions = definitions,
                     .plan = variant_constants(workload().problem) + element_alias("Out", workload().problem.output) +
                             constants({{"kTokens", p_.tokens},
                                        {"kNarrowTokens", p_.narrow_tokens()},
                                        {"kMayPair", p_.most_blocks() - 1},
                                        {"kBlockTiles", p_.warps()},
                                        {"kGroups", p_.groups},
                                        {"kOverlap", p_.overlap() ? 1 : 0},
                                        {"kStages", rings.stages},
                                        {"kStageChunks", p_.stage_chunks(workload().tile)},
                                        {"kLastChunks", p_.last_chunks(workload())},
                                        {"kDepth", rings.depth},
                                        {"kConsumerRegisters", uneven ? p_.most_registers() : 0},
                                        {"kProducerRegisters", kProducerRegisters}}),
                     .function = "Wgmma<Weights, Plan>::run",
                     .arguments = "MatmulArguments",
                     .threads = p_.groups * kGroupThreads + (uneven ? kGroupThreads : gpu::kWarpSize),
                     .registers = p_.launch_registers(),
                     .shared_bytes = block_shared_bytes(workload().architecture)});
  }

 private:
  Parameters p_;
};

Plans candidates(const Workload& workload) {
  const Arithmetic with = workload.arithmetics_for_many_tokens().front();
  const auto decoder = std::make_shared<const Decoder>(decoder_for(workload, with));
  const bool floats = std::holds_alternative<Float>(workload.problem.format->code);
  // Of those wanted, this many can be done without. Weights of under 5 bits hold fewer.
  const int spare_registers = decoder->tile_bytes * 8 < 5 * gpu::kTileRows * workload.tile.k() ? 24 : 16;
  Plans plans;
  for (const int tokens : {8, 16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256})
    for (const int groups : {1, 2, 3, 4}) {
      // These suit counts that scatter about a power of two.
      if ((tokens == 80 || tokens == 144 || tokens == 160) && workload.problem.experts == 0) continue;
      Parameters shape{.tokens = tokens, .groups = groups, .floats = floats, .experts = workload.problem.experts > 0};
      if (shape.wanted_registers() - spare_registers > shape.most_registers() ||
          Rings(workload, *decoder, shape).stages < 3)
        continue;
      for (; shape.blocks <= shape.most_blocks(); ++shape.blocks)
        for (const int split : splits(workload.problem))
          plans.push_back(std::make_unique<WgmmaPlan>(workload, decoder, with, shape, split));
    }
  return plans;
}

bool supports(const Workload& workload) {
  return workload.architecture.wgmma && workload.preferences.accumulate != Accumulate::f16;
}

}  // namespace

const Family kWgmmaFamily{supports, candidates};

}  // namespace qj::cuda
