#include "codegen/cuda/programs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "codegen/cuda/decoder/decoder.hpp"
#include "codegen/cuda/packing.hpp"
#include "codegen/cuda/source.hpp"
#include "codegen/cuda/workload.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

Program reduce_program(const Problem& problem) {
  return assemble({.name = fmt::format("reduce_{}{}", name_of(problem.output), variant_suffix(problem)),
                   .header = "reduce.cuh",
                   .definitions = "",
                   .plan = element_alias("Out", problem.output) + variant_constants(problem),
                   .function = "reduce<Plan>",
                   .arguments = "ReduceArguments",
                   .threads = 256,
                   .registers = 32 * gpu::reduced_per_thread(problem.gated(), problem.scaled_output()) +
                                (problem.scaled_output() ? 16 : 0),
                   .shared_bytes = 0});
}

Program route_program(const Problem& problem) {
  const int experts = round_up(problem.experts, 1024);
  return assemble({.name = "route_slots",
                   .header = "route.cuh",
                   .definitions = "",
                   .plan = constants({{"kMostExperts", experts}}),
                   .function = "route<Plan>",
                   .arguments = "RouteArguments",
                   .threads = 1024,
                   .registers = 48,
                   .shared_bytes = (experts + 2) * static_cast<int>(sizeof(int))});
}

Program convert_program(const Problem& problem) {
  const Tile tile(*problem.format, problem.k);
  const Packing packing(tile);
  const bool pack = problem.operation == Operation::pack;

  // A pair of rows' packed words are numbered in the order of their places in the tile.
  const auto for_each_bit = [&](auto visit) {
    for (const auto& [bit, packed] : packing.places()) {
      const int owners = packed.group.shared ? 1 : 4;
      for (int t = 0; t < owners; ++t) {
        const int place = 8 * (packed.group.offset + t * packed.group.bytes) + packed.bit;
        visit(std::pair{place / 32 * 4, owners * packed.group.bytes}, place % 32,
              bit.parity * tile.span() * 8 + bit.position + t * bit.stride);
      }
    }
  };
  std::map<std::pair<int, int>, int> word_at;
  for_each_bit([&](std::pair<int, int> place, int, int) { word_at[place] = 0; });
  std::vector<std::uint32_t> offsets;
  std::vector<std::uint32_t> strides;
  for (auto& [place, word] : word_at) {
    word = static_cast<int>(offsets.size());
    offsets.push_back(place.first);
    strides.push_back(place.second);
  }
  std::vector<std::uint32_t> sources(32 * word_at.size());
  for_each_bit([&](std::pair<int, int> place, int bit, int unpacked) {
    const int packed = 32 * word_at[place] + bit;
    sources[pack ? packed : unpacked] = pack ? unpacked : packed;
  });

  return assemble(
      {.name = fmt::format("{}_{}", name_of(problem.operation), problem.format->name),
       .header = "convert.cuh",
       .definitions =
           table("u16", "kOffsets", offsets) + table("u16", "kStrides", strides) + table("u16", "kSources", sources),
       .plan = constants({{"kPack", pack ? 1 : 0}, {"kSpan", tile.span()}, {"kScales", tile.scales_apart()}}) +
               "  QJ_DEVICE static Permutation permutation() { return {kOffsets, kStrides, kSources}; }\n",
       .function = "convert<Plan>",
       .arguments = "ConvertArguments",
       .threads = round_up(static_cast<int>(word_at.size()), gpu::kWarpSize),
       .registers = tile.scales_apart() > 0 ? 168 : 128,  // each byte may have either of two addresses
       .shared_bytes = gpu::kTileRows * tile.span()});
}

Program join_program(const Problem& problem) {
  return assemble({.name = fmt::format("{}_{}_joined", name_of(problem.operation), problem.format->name),
                   .header = "join.cuh",
                   .definitions = "",
                   .plan = constants({{"kPack", problem.operation == Operation::pack ? 1 : 0}}),
                   .function = "join<Plan>",
                   .arguments = "ConvertArguments",
                   .threads = 256,
                   .registers = 64,
                   .shared_bytes = 0});
}

Program quantize_program(const Problem& problem) {
  return assemble({.name = fmt::format("quantize_{}_k{}", name_of(problem.input), problem.k),
                   .header = "quantize_rows.cuh",
                   .definitions = "",
                   .plan = element_alias("In", problem.input) + constants({{"kK", static_cast<int>(problem.k)}}),
                   .function = "quantize_rows<Plan>",
                   .arguments = "QuantizeArguments",
                   .threads = 128,
                   .registers = 64,
                   .shared_bytes = 0});
}

Program dequantize_program(const Problem& problem) {
  constexpr int kWarps = 4;
  const Decoder decoder = exact_decoder(problem);
  return assemble({.name = fmt::format("dequantize_{}_{}", decoder.name, name_of(problem.output)),
                   .header = "dequantize.cuh",
                   .definitions = decoder.source,
                   .plan = element_alias("Out", problem.output) + constants({{"kWarps", kWarps}}),
                   .function = "dequantize<Weights, Plan>",
                   .arguments = "DequantizeArguments",
                   .threads = kWarps * gpu::kWarpSize,
                   .registers = 128,
                   .shared_bytes = kWarps * decoder.tile_bytes + decoder.codebook_bytes});
}

}  // namespace qj::cuda
