#include "codegen/cuda/decode_family.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "codegen/cuda/decoder/decoder.hpp"
#include "codegen/cuda/experts.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {
namespace {

struct Parameters {
  int tokens;  // to a block
  Arithmetic with;
  int warps;
  int panel;  // the most tiles of rows that a block takes at once
  int depth;  // of each warp's ring
};

/// The device class that multiplies a tile by a warp's activations, and what it takes beside the decoder.
struct Columns {
  std::string_view name;
  int bytes;         // of shared memory
  int instructions;  // to a tile, where they are not hidden by the decoder's
};

Columns columns_of(const Workload& workload, const Decoder& decoder, Arithmetic with, int tokens) {
  const int k = workload.tile.k();
  if (with == Arithmetic::f32) return {"FloatColumns", tokens * 4 * k, tokens * (k / 2 + k / gpu::kStepK)};
  if (with == Arithmetic::int8) {
    const int parts = k / decoder.part_k;
    const int per_part = workload.problem.format->minimum ? 8 : 6;
    return {"ByteColumns", tokens * (k + 8 * parts), tokens * (k / 8 + per_part * parts)};
  }
  return {"TokenColumns", 2 * tokens * k + 8 * 16, 0};  // eight padded sections
}

class DecodePlan final : public DecodeLoop {
 public:
  DecodePlan(const Workload& workload, Decoder decoder, Parameters parameters)
      : workload_(workload),
        decoder_(std::move(decoder)),
        p_(parameters),
        columns_(columns_of(workload, decoder_, p_.with, p_.tokens)) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("decode tokens={} with={}", p_.tokens, name_of(p_.with));
  }

  [[nodiscard]] std::string kernel_name() const override {
    return fmt::format("decode_{}_k{}_t{}_{}", decoder_.name, workload_.problem.k, p_.tokens, name_of(p_.with));
  }

  [[nodiscard]] KernelText kernel_text() const override {
    const Problem& problem = workload_.problem;
    const int threads = p_.warps * gpu::kWarpSize;
    return {
        .name = kernel_name() + variant_suffix(workload_.problem),
        .header = "decode.cuh",
        .definitions = decoder_.source,
        .plan = variant_constants(workload_.problem) + element_alias("In", problem.input) +
                element_alias("Out", problem.output) +
                constants({{"kK", static_cast<int>(problem.k)},
                           {"kTokens", p_.tokens},
                           {"kWarps", p_.warps},
                           {"kPanelTiles", p_.panel},
                           {"kDepth", p_.depth}}),
        .function = fmt::format("decode<Weights, Plan, {}, {}>", columns_.name, grouped() ? "GroupedJobs" : "EvenJobs"),
        .arguments = "MatmulArguments",
        .threads = threads,
        .registers = registers_for(p_.warps),
        .shared_bytes = workload_.shared_bytes(p_.with)};
  }

  [[nodiscard]] Needs needs() const override { return {}; }

  [[nodiscard]] Launch launch(int tokens, int processors, int max_blocks) const override {
    const Problem& problem = workload_.problem;
    const std::int64_t token_tiles = problem.experts > 0 ? Slots(problem, tokens).count : ceil_div(tokens, p_.tokens);
    if (grouped())
      return {.blocks =
                  static_cast<int>(std::min<std::int64_t>(token_tiles * bands(), std::min(processors, max_blocks)))};
    // The fewest panels that fit a block, then as many more as still leave the same number of waves.
    const std::int64_t jobs = round_up(ceil_div(bands(), p_.panel / band_tiles()) * token_tiles, processors);
    const int panels = static_cast<int>(std::min<std::int64_t>(jobs / token_tiles, bands()));
    const int tiles = static_cast<int>(panels * token_tiles);
    return {.blocks = std::min(tiles, max_blocks),
            .panels = {.tiles = tiles,
                       .token_tiles = gpu::Divisor(static_cast<int>(token_tiles)),
                       .height = bands() / panels,
                       .taller = bands() % panels}};
  }

  [[nodiscard]] double cost(int tokens, int processors) const override {
    return cost_among(tokens, processors, workload_.weight_clocks(processors));
  }

  [[nodiscard]] double cost_among(int tokens, int processors, double weight_clocks) const override {
    // Fitted to an H100.
    constexpr double kStartAndFinish = 1550;
    constexpr double kPerConversion = 24;  // of any warp's k tile of activations
    constexpr double kPerTokenConverted = 6;
    constexpr double kGrouping = 2800;

    const auto [waves, rows, reads, shared] =
        grouped() ? grouped_load(tokens, processors) : even_load(tokens, processors);
    const int warp_tiles = ceil_div(rows * workload_.k_tiles(), p_.warps);
    const double conversions = p_.warps * (static_cast<double>(warp_tiles - 1) / rows + 1);
    const double work = kStartAndFinish + p_.warps * warp_tiles * tile_clocks() +
                        (kPerConversion + kPerTokenConverted * p_.tokens) * conversions;
    // L2 serves the activations, and the weights if several blocks want them. Those blocks drift apart, and often miss.
    const double per_shared_byte = workload_.problem.packed ? 1.25 : 2;
    const double l2_bytes = conversions * p_.tokens * workload_.tile.k() * bytes_of(workload_.problem.input) +
                            (shared ? per_shared_byte * rows * workload_.k_tiles() * decoder_.tile_bytes : 0);
    const double feed = overlapped(reads * weight_clocks, waves * l2_bytes / workload_.card.l2_bytes_per_clock, 4);
    return error_price(p_.with) * (overlapped(waves * work, kStartAndFinish + feed, 6) + (grouped() ? kGrouping : 0));
  }

 private:
  /// What the busiest block does.
  struct Load {
    double jobs;
    int rows;      // tiles of them, in each job
    double reads;  // of a whole matrix from memory, by all the blocks together
    bool shared;   // several blocks read the same weights
  };

  /// Slots of one expert share a job.
  [[nodiscard]] bool grouped() const { return workload_.problem.experts > 0 && p_.tokens > 1; }
  /// The tiles of rows that one job must have together: gate and up, and all of a block of MXFP8.
  [[nodiscard]] int band_tiles() const { return workload_.halves() * (workload_.problem.scaled_output() ? 2 : 1); }
  [[nodiscard]] int bands() const { return workload_.row_tiles() / band_tiles(); }

  [[nodiscard]] Load even_load(int tokens, int processors) const {
    const gpu::EvenPanels panels = launch(tokens, processors, 1).panels;
    const bool experts = workload_.problem.experts > 0;
    const Slots slots(workload_.problem, tokens);
    return {.jobs = static_cast<double>(ceil_div(panels.tiles, processors)),
            .rows = panels.row_tiles(0) * band_tiles(),
            .reads = experts ? (slots.experts_above(0) + static_cast<double>(slots.count)) / 2
                             : 1,  // L2 serves some repeats
            .shared = panels.token_tiles.value() > 1 && !experts};
  }

  [[nodiscard]] Load grouped_load(int tokens, int processors) const {
    Slots batch(workload_.problem, tokens);
    const auto batches = static_cast<double>(ceil_div(batch.count, gpu::kGroupedSlots));
    batch.count = std::lround(static_cast<double>(batch.count) / batches);
    const double groups = batch.tiles_above(0, p_.tokens);
    const double share = std::ceil(groups * bands() / processors);
    // A share seldom starts where a group does.
    const double jobs = std::max(std::ceil(share / bands()) + 1, std::ceil(share * band_tiles() / p_.panel));
    return {.jobs = batches * jobs,
            .rows = static_cast<int>(std::ceil(share / jobs)) * band_tiles(),
            .reads = batches * groups,
            .shared = false};
  }

  /// What one warp's tile takes of the multiprocessor's time. Fitted to an H100.
  [[nodiscard]] double tile_clocks() const {
    constexpr double kPerInstruction = 0.29;
    constexpr double kPerColumnsInstruction = 0.5;  // most cards run those at half rate
    constexpr int kLoopInstructions = 210;          // the ring, the sums, and the waits between them
    constexpr int kMmaColumns = 8;
    const double issue =
        kPerInstruction * (decoder_.instructions + kLoopInstructions) + kPerColumnsInstruction * columns_.instructions;
    const double mma = p_.with == Arithmetic::f16
                           ? gpu::kTileRows * kMmaColumns * workload_.tile.k() / workload_.card.products.f16
                           : 0;
    // Fewer warps leave more gaps.
    return overlapped(issue * std::sqrt(static_cast<double>(kMostDecodeWarps) / p_.warps), mma, 3);
  }

  const Workload& workload_;
  Decoder decoder_;
  Parameters p_;
  Columns columns_;
};

/// A block has its multiprocessor to itself, and shares out all its registers and shared memory.
std::optional<Parameters> fit_block(const Workload& workload, const Decoder& decoder, Arithmetic with, int tokens,
                                    int most_warps = kMostDecodeWarps) {
  // Enough to keep memory busy while a warp works on a tile. More makes every other access wait longer.
  const double rings_bytes = std::min(112 << 10, workload.shared_bytes(with) / 2);
  constexpr int kLeastPanel = 4;  // tiles of rows that share each conversion of activations
  const bool asynchronous = workload.architecture.has().async_copies;
  const bool grouped = workload.problem.experts > 0 && tokens > 1;
  for (const int warps : {kMostDecodeWarps, 12, 8, 4}) {
    // Four tokens' activations take more registers than 16 warps can have, and so does a large tile on its way.
    const int registers = (tokens < 4 ? 104 : 136) + (grouped ? 12 : 0) + (asynchronous ? 0 : decoder.tile_bytes / 100);
    if (warps > most_warps || registers * warps * gpu::kWarpSize > kRegistersPerProcessor) continue;
    const int depth =
        asynchronous ? std::max(static_cast<int>(std::lround(rings_bytes / (warps * decoder.tile_bytes))), 2) : 1;
    const int columns_bytes = columns_of(workload, decoder, with, tokens).bytes;
    const int jobs_bytes = grouped ? 7 * gpu::kGroupedSlots : 16;
    const int block_bytes = workload.shared_bytes(with) - decoder.codebook_bytes - jobs_bytes;
    const int sums_bytes = block_bytes / warps - ring_bytes(decoder, depth) - columns_bytes;
    const int panel = sums_bytes / (gpu::kTileRows * tokens * static_cast<int>(sizeof(float)));
    if (panel >= kLeastPanel)
      return Parameters{.tokens = tokens, .with = with, .warps = warps, .panel = panel, .depth = depth};
  }
  return std::nullopt;
}

std::optional<Decoder> few_tokens_decoder(const Workload& workload, Arithmetic with, int tokens) {
  DecoderLimits limits = workload.decoder_limits(with);
  if (!workload.allows(with)) return std::nullopt;
  if (with == Arithmetic::f32) return exact_decoder(workload.problem);
  if (with == Arithmetic::int8) {
    if (workload.card.products.dp4a == 0) return std::nullopt;
    limits.own_scales = true;
    return byte_decoder(workload.problem, limits);
  }
  // A section of a tile is whole MMA steps, and whole runs of a quad.
  const int sections = 8 / tokens;
  if (workload.tile.k() / sections < std::max(gpu::kStepK, 4 * workload.tile.run())) return std::nullopt;
  return factored_decoder(workload.problem, sections, limits);
}

Plans candidates(const Workload& workload) {
  Plans plans;
  for (const Arithmetic with : {Arithmetic::f16, Arithmetic::int8, Arithmetic::f32}) {
    std::optional<Decoder> decoder;
    for (const int tokens : {1, 2, 4}) {
      if (!decoder || with == Arithmetic::f16) decoder = few_tokens_decoder(workload, with, tokens);  // only it differs
      if (!decoder) continue;
      if (const auto parameters = fit_block(workload, *decoder, with, tokens))
        plans.push_back(std::make_unique<DecodePlan>(workload, *decoder, *parameters));
    }
  }
  return plans;
}

}  // namespace

std::unique_ptr<const DecodeLoop> decode_loop(const Workload& workload, Arithmetic with, int tokens, int most_warps) {
  const std::optional<Decoder> decoder = few_tokens_decoder(workload, with, tokens);
  if (!decoder) return nullptr;
  const auto parameters = fit_block(workload, *decoder, with, tokens, most_warps);
  return parameters ? std::make_unique<DecodePlan>(workload, *decoder, *parameters) : nullptr;
}

const Family kDecodeFamily{[](const Workload&) { return true; }, candidates};

}  // namespace qj::cuda
