// Plans for templates/decode.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "codegen/cuda/decoder/decoder.hpp"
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

/// The sums of a panel take this much of shared memory at most.
constexpr int kSumsBytes = 40 << 10;

class DecodePlan final : public Plan {
 public:
  DecodePlan(const Workload& workload, std::shared_ptr<const Decoder> decoder, Parameters parameters)
      : workload_(workload), decoder_(std::move(decoder)), p_(parameters) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("decode tokens={} warps={} panel={} depth={}", p_.tokens, p_.warps, p_.panel, p_.depth);
  }

  [[nodiscard]] std::string kernel_name() const override {
    return fmt::format("decode_{}_k{}_t{}w{}p{}d{}", decoder_->name, workload_.problem.k, p_.tokens, p_.warps, p_.panel,
                       p_.depth);
  }

  [[nodiscard]] Program program() const override {
    const Problem& problem = workload_.problem;
    const int threads = p_.warps * gpu::kWarpSize;
    return assemble({.name = kernel_name(),
                     .header = "decode.cuh",
                     .definitions = decoder_->source,
                     .plan = element_alias("In", problem.input) + element_alias("Out", problem.output) +
                             constants({{"kK", static_cast<int>(problem.k)},
                                        {"kTokens", p_.tokens},
                                        {"kWarps", p_.warps},
                                        {"kPanelTiles", p_.panel},
                                        {"kDepth", p_.depth}}),
                     .function = "decode<Weights, Plan>",
                     .arguments = "MatmulArguments",
                     .threads = threads,
                     .registers = kRegistersPerProcessor / threads / 8 * 8,
                     .shared_bytes = workload_.architecture.shared_bytes - kReservedSharedBytes});
  }

  [[nodiscard]] Needs needs() const override { return {}; }

  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const override {
    // The fewest panels that fit a block, then as many more as still leave the same number of waves.
    const std::int64_t token_tiles = ceil_div(tokens, p_.tokens);
    const std::int64_t jobs = round_up(ceil_div(workload_.row_tiles(), p_.panel) * token_tiles, processors);
    const int panels = static_cast<int>(std::min<std::int64_t>(jobs / token_tiles, workload_.row_tiles()));
    const int tiles = static_cast<int>(panels * token_tiles);
    return {.blocks = std::min(tiles, max_blocks),
            .panels = {.tiles = tiles,
                       .token_tiles = gpu::Divisor(static_cast<int>(token_tiles)),
                       .height = workload_.row_tiles() / panels,
                       .taller = workload_.row_tiles() % panels}};
  }

  [[nodiscard]] double cost(int tokens, int processors) const override {
    // Fitted to an H100.
    constexpr double kStartAndFinish = 3700;
    constexpr double kPerInstruction = 7;   // four warps take turns, and seldom keep a quarter more than half busy
    constexpr double kPerTokenTile = 1000;  // waiting for one k tile of one token, and converting it

    const gpu::EvenPanels panels = launch(tokens, processors, 1).panels;
    const int waves = ceil_div(panels.tiles, processors);
    const int rows = panels.row_tiles(0);
    const int tiles = ceil_div(rows * workload_.k_tiles(), p_.warps);
    const double token_tiles = (static_cast<double>(tiles - 1) / rows + 1) * p_.tokens;
    const double work = tiles * decoder_->instructions * kPerInstruction + token_tiles * kPerTokenTile;
    // L2 serves the activations, and the weights if several blocks want them.
    const double l2_bytes =
        p_.warps * token_tiles * workload_.tile.k() * bytes_of(workload_.problem.input) +
        (panels.token_tiles.value() > 1 ? 1.0 * rows * workload_.k_tiles() * decoder_->tile_bytes : 0);
    const double feed = overlapped(workload_.weight_clocks(processors),
                                   waves * l2_bytes / workload_.architecture.l2_bytes_per_clock, 4);
    return overlapped(waves * work, kStartAndFinish + feed, 6);
  }

 private:
  const Workload& workload_;
  std::shared_ptr<const Decoder> decoder_;
  Parameters p_;
};

Plans candidates(const Workload& workload) {
  constexpr int kWarps = 16;  // the most that leaves each thread the 128 registers that decoding takes
  // Enough to keep memory busy while a warp works on a tile. More makes every other access wait longer.
  constexpr double kRingsBytes = 112 << 10;
  Plans plans;
  for (const int tokens : {1, 2, 4}) {
    const int sections = 8 / tokens;
    if (workload.tile.k() / sections < std::max(gpu::kStepK, 4 * workload.tile.run())) continue;
    const auto decoder = std::make_shared<const Decoder>(factored_decoder(workload.problem, sections));
    const Parameters parameters{
        .tokens = tokens,
        .warps = kWarps,
        .panel = kSumsBytes / (kWarps * gpu::kTileRows * tokens * static_cast<int>(sizeof(float))),
        .depth = std::max(static_cast<int>(std::lround(kRingsBytes / (kWarps * decoder->tile_bytes))), 2)};
    plans.push_back(std::make_unique<DecodePlan>(workload, decoder, parameters));
  }
  return plans;
}

}  // namespace

const Family kDecodeFamily{[](const Architecture& architecture) { return architecture.bulk_copies; }, candidates};

}  // namespace qj::cuda
