// Plans for templates/tiled.cuh: the mma, dp4a and fma families, which differ in their engine.
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "codegen/cuda/persistent.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {
namespace {

/// A way to multiply, with the format's decoder for it.
struct Engine {
  std::string_view family;
  std::string_view header;
  std::string type;
  std::shared_ptr<const Decoder> decoder;
  Staging staging;
  double products;  // per multiprocessor and clock
  int shared_bytes;

  [[nodiscard]] bool tensor_cores() const { return family == "mma"; }
  [[nodiscard]] bool bytes() const { return staging.with == Arithmetic::int8; }
};

Engine make_engine(const Workload& workload, Arithmetic with) {
  const Products& rates = workload.card.products;
  const bool dp4a = with == Arithmetic::int8 && rates.int8 == 0;
  const int shared_bytes = workload.shared_bytes(with);
  auto decoder = std::make_shared<const Decoder>(decoder_for(workload, with));
  const Staging staging{
      with, workload.tile.k(), decoder->run, decoder->interleaved, decoder->part_k, decoder->spare_binades};
  if (with == Arithmetic::f32)
    return {"fma", "float_engine.cuh", "FloatEngine<Weights, Plan>", decoder, staging, rates.f32, shared_bytes};
  if (with == Arithmetic::int8)
    return {dp4a ? "dp4a" : "mma",
            "byte_engine.cuh",
            fmt::format("ByteEngine<Weights, Plan, {}>", !dp4a),
            decoder,
            staging,
            dp4a ? rates.dp4a : rates.int8,
            shared_bytes};
  return {"mma",
          "half_engine.cuh",
          fmt::format("HalfEngine<Weights, Plan, HalfProducts::{}, {}>", identifier(name_of(with)), staging.exponent()),
          decoder,
          staging,
          with == Arithmetic::f16_sums ? rates.f16_sums : rates.f16,
          shared_bytes};
}

struct Parameters {
  int tokens;  // in a tile
  int warps;
  int height;            // each warp's tiles of rows
  int depth = 1;         // of each warp's weights
  int stages = 2;        // of activations
  int stage_chunks = 1;  // behind one barrier

  [[nodiscard]] int row_tiles() const { return warps * height; }
};

int shared_bytes(const Workload& workload, const Engine& engine, const Parameters& p) {
  return p.stages * p.stage_chunks * p.tokens * engine.staging.chunk_bytes() +
         p.warps * ring_bytes(*engine.decoder, p.depth, p.height) + engine.decoder->codebook_bytes +
         epilogue_bytes(workload.problem, p.warps, p.height);
}

/// Whether they need no table, and no more than one mask or move each.
bool has_plain_codes(const Format& format, Arithmetic with) {
  if (const auto* real = std::get_if<Float>(&format.code))
    return real->type == FloatType::f16 || with == Arithmetic::bf16;
  return std::holds_alternative<Int>(format.code) && format.field(code_field(format)).width() % 4 == 0;
}

/// What a thread holds for one tile of rows besides its sums: a decoded chunk, and its decoder's state.
int decoding_registers(const Workload& workload, const Engine& engine) {
  const Format& format = *workload.problem.format;
  const int unpacking = has_plain_codes(format, engine.staging.with) ? 0
                        : format.bytes(8) == 8 * sizeof(float)       ? 12
                                                                     : 4;
  if (engine.bytes()) return (engine.tensor_cores() ? 38 : 66) + (engine.staging.part_k == 16 ? 6 : 0) + unpacking;
  if (!engine.tensor_cores()) return 64;
  // Every float factor of a tile is read at once, to find the gain.
  const int floats = format.scale ? workload.tile.k() / format.run(format.scale->real.field) : 0;
  return (engine.staging.with == Arithmetic::f16_sums ? 44 : 36) + unpacking + floats * (format.minimum ? 2 : 1);
}

/// What a thread needs if it is not to spill, fitted to the assembler's reports.
int wanted_registers(const Workload& workload, const Engine& engine, const Parameters& p) {
  // Cursors, addresses and the schedule. Held to fewer than 255 registers, the assembler is less thrifty.
  const int loops = (workload.problem.packed ? 48 : 68) + (p.warps > 8 ? 16 : 0) + (workload.problem.gated() ? 2 : 0) +
                    (workload.problem.experts > 0 ? 4 : 0);
  const auto in_registers = [](int bytes, int threads) { return 4 * ceil_div(bytes, 16 * threads); };
  const int next_tile = p.depth == 1 ? in_registers(engine.decoder->tile_bytes, gpu::kWarpSize) : 0;
  const int next_chunk = workload.architecture.has().async_copies
                             ? 0
                             : in_registers(p.tokens * engine.staging.chunk_bytes(), p.warps * gpu::kWarpSize);
  return loops + p.height * (p.tokens / 2 + decoding_registers(workload, engine) + next_tile) +
         p.stage_chunks * next_chunk;
}

/// Sizes the two rings, growing each in turn for as long as they fit.
std::optional<Parameters> fit_block(const Workload& workload, const Engine& engine, Parameters p) {
  const bool asynchronous = workload.architecture.has().async_copies;
  const auto fits = [&](const Parameters& shape) {
    return shared_bytes(workload, engine, shape) <= engine.shared_bytes &&
           wanted_registers(workload, engine, shape) <= registers_for(shape.warps);
  };
  const auto grow = [&](int Parameters::* size, int most) {
    for (int value = most; value > p.*size; value = size == &Parameters::stage_chunks ? value / 2 : value - 1) {
      Parameters larger = p;
      larger.*size = value;
      if (fits(larger)) p = larger;
    }
  };
  if (asynchronous) grow(&Parameters::depth, 2);
  if (!fits(p)) return std::nullopt;
  grow(&Parameters::stage_chunks, std::min(workload.tile.k() / gpu::kChunkK, p.tokens <= 32 ? 4 : 2));
  if (!asynchronous) return p;
  // Copies complete in order, so weights stay in flight only for as long as the activations behind them.
  constexpr int kInFlightBytes = 80 << 10;
  for (int depth = 3; depth <= 6; ++depth) {
    grow(&Parameters::stages, std::min(depth, 4 + (p.tokens <= 32 ? 2 : 0)));
    if (p.depth > 1 && p.tokens <= 32 && depth * p.row_tiles() * engine.decoder->tile_bytes <= kInFlightBytes)
      grow(&Parameters::depth, depth);
  }
  return p;
}

/// For a block to take in one k tile, decode it and multiply it. Fitted to an H100, and scaled by the card's rates.
double unit_clocks(const Workload& workload, const Engine& engine, const Parameters& p) {
  constexpr double kPerInstruction = 1.8;  // integer ones issue every other clock, and so do most with three operands
  constexpr double kPerTile = 100;
  constexpr double kAlone = 1.4;  // a warp with no other to fill its gaps
  constexpr double kPerBarrier = 100;
  constexpr double kSharedBytesPerClock = 128;
  const Card& card = workload.card;
  const double chunks = static_cast<double>(workload.tile.k()) / gpu::kChunkK;
  const double sums = p.height * p.tokens / 2.0;  // of a thread

  // Of one warp, on its quarter of a multiprocessor.
  const double products = sums * gpu::kWarpSize * workload.tile.k() / (engine.products / 4);
  double per_sum = engine.staging.with == Arithmetic::f16_sums ? 2 : 0;  // f32 instructions in a chunk
  if (engine.bytes()) per_sum = (workload.problem.format->minimum ? 3.3 : 2.3) * gpu::kChunkK / engine.staging.part_k;
  const double loads = chunks * p.tokens * (engine.tensor_cores() ? 0.3 : 1.3);
  const double others = sums * chunks * per_sum * std::max(kPerInstruction, 4 * gpu::kWarpSize / card.products.f32) +
                        kPerInstruction * (p.height * engine.decoder->instructions + loads) + kPerTile;
  const double warp = overlapped(products, others, engine.tensor_cores() ? 1.1 : 1.2);

  const double activations = chunks * p.tokens * engine.staging.chunk_bytes();
  const double weights = p.row_tiles() * engine.decoder->tile_bytes;
  const double reads = (engine.tensor_cores() ? 1 : 4) * p.warps * activations + 2 * weights + activations;
  const double busy =
      overlapped(std::max<double>(ceil_div(p.warps, 4), kAlone) * warp, reads / kSharedBytesPerClock, 4);
  return overlapped(busy, (activations + weights) / card.l2_bytes_per_clock, 4) + kPerBarrier * chunks / p.stage_chunks;
}

Timing timing(const Workload& workload, const Engine& engine, const Parameters& p) {
  constexpr double kMemoryLatency = 1400;
  const bool overlap = workload.architecture.has().overlapped_launches;
  const double unit = unit_clocks(workload, engine, p);
  const double in_flight = std::max(p.depth - 1, 1) * p.row_tiles() * engine.decoder->tile_bytes;
  return {.start = overlap ? 4900.0 : 8000.0,
          .unit = unit,
          .narrow_unit = unit,
          .memory_share = overlapped(1, kMemoryLatency * workload.card.memory_bytes_per_clock / in_flight, 3),
          .reduce_launch = overlap ? 2300.0 : 4000.0};
}

class TiledPlan final : public PersistentPlan {
 public:
  TiledPlan(const Workload& workload, const Engine& engine, const Parameters& p, int split)
      : PersistentPlan(workload, engine.decoder, engine.staging, {p.row_tiles(), p.tokens, p.tokens, split},
                       timing(workload, engine, p)),
        engine_(engine),
        p_(p) {}

  [[nodiscard]] std::string text() const override {
    return fmt::format("{} tokens={} warps={} height={} {}", engine_.family, p_.tokens, p_.warps, p_.height,
                       split_and_arithmetic());
  }

  [[nodiscard]] std::string kernel_name() const override {
    return identifier(fmt::format("{}_{}_t{}w{}h{}_{}", engine_.family, decoder().name, p_.tokens, p_.warps, p_.height,
                                  name_of(staging().with)));
  }

  [[nodiscard]] Program program() const override {
    return assemble({.name = kernel_name() + variant_suffix(workload().problem),
                     .header = engine_.header,
                     .definitions = decoder().source,
                     .plan = variant_constants(workload().problem) + element_alias("Out", workload().problem.output) +
                             alias("Operands", staging().operands()) +
                             constants({{"kTokens", p_.tokens},
                                        {"kBlockTiles", p_.row_tiles()},
                                        {"kMayPair", 0},
                                        {"kWarps", p_.warps},
                                        {"kHeight", p_.height},
                                        {"kDepth", p_.depth},
                                        {"kStages", p_.stages},
                                        {"kStageChunks", p_.stage_chunks}}),
                     .function = fmt::format("tiled<Weights, Plan, {}>", engine_.type),
                     .arguments = "MatmulArguments",
                     .threads = p_.warps * gpu::kWarpSize,
                     .registers = registers_for(p_.warps),
                     .shared_bytes = shared_bytes(workload(), engine_, p_)});
  }

 private:
  Engine engine_;
  Parameters p_;
};

void add_plans(const Workload& workload, const Engine& engine, Plans& plans) {
  for (const int tokens : {8, 16, 32, 48, 64, 96, 128})
    for (const int warps : {4, 8, 12, 16})
      for (const int height : {1, 2})
        if (const auto p = fit_block(workload, engine, {.tokens = tokens, .warps = warps, .height = height}))
          for (const int split : splits(workload.problem))
            plans.push_back(std::make_unique<TiledPlan>(workload, engine, *p, split));
}

Plans candidates(const Workload& workload) {
  Plans plans;
  for (const Arithmetic with : workload.arithmetics_for_many_tokens())
    add_plans(workload, make_engine(workload, with), plans);
  return plans;
}

}  // namespace

// wgmma is faster than any of these, but has only f32 sums here.
const Family kTiledFamily{[](const Workload& workload) { return !kWgmmaFamily.supports(workload); }, candidates};

}  // namespace qj::cuda
