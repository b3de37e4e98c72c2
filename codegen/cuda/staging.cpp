#include "codegen/cuda/staging.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "codegen/cuda/source.hpp"
#include "templates/types.cuh"

namespace qj::cuda {

int Staging::chunk_bytes() const {
  if (with == Arithmetic::int8) return gpu::kChunkK + gpu::kChunkK / part_k * 2 * static_cast<int>(sizeof(float));
  return gpu::kChunkK * (with == Arithmetic::f32 ? 4 : 2);
}

std::int64_t Staging::token_bytes(std::int64_t k) const {
  return round_up(k, std::max(tile_k, gpu::kChunkK)) / gpu::kChunkK * chunk_bytes();
}

std::string Staging::operands() const {
  if (with == Arithmetic::int8) return fmt::format("ByteOperands<{}, {}, {}>", run, interleaved, part_k);
  if (with == Arithmetic::f32) return fmt::format("FloatOperands<{}>", run);
  return fmt::format("{}<{}, {}>", rows() ? "OperandRows" : "HalfOperands",
                     with == Arithmetic::bf16 ? "AsStored" : fmt::format("ToHalves<{}>", exponent()), run);
}

StagingBlock::StagingBlock(const Problem& problem, const Staging& staging)
    : padded_k(static_cast<int>(round_up(problem.k, std::max(staging.tile_k, 1)))) {
  // Rounding to int8 takes long, and no card that wants it runs this kernel beside another.
  const int usual_held = staging.rows() ? 8 : 2;
  const int most_held = staging.rows() ? 20 : 8;
  const int most_threads = staging.rows() ? 256 : 512;
  const int vectors = ceil_div(padded_k, 4);
  threads = std::min(round_up(ceil_div(vectors, usual_held), gpu::kWarpSize), most_threads);
  held = std::min(ceil_div(vectors, threads), most_held);
  const int other_registers =
      (staging.rows() ? 16 : 48) + (problem.experts > 0 ? 2 * held + 16 : 0) + (problem.scaled_input() ? 16 : 0);
  constexpr int kLeastRegisters = 56;  // what reading a row that is not aligned takes
  registers = std::max(round_up(held * 4 + other_registers, 8), kLeastRegisters);
}

Program stage_program(const Problem& problem, const Staging& staging) {
  const auto [padded_k, threads, held, registers] = StagingBlock(problem, staging);
  const int k = static_cast<int>(problem.k);
  return assemble(
      {.name = identifier(fmt::format("stage_{}_k{}_{}", name_of(problem.input), k, name_of(staging.with))),
       .header = "stage.cuh",
       .definitions = "",
       .plan =
           element_alias("In", problem.input) + alias("Operands", staging.operands()) +
           constants({{"kK", k}, {"kPaddedK", padded_k}, {"kExperts", problem.experts > 0 ? 1 : 0}, {"kHeld", held}}),
       .function = "stage<Plan>",
       .arguments = "StageArguments",
       .threads = threads,
       .registers = registers,
       .shared_bytes = threads / gpu::kWarpSize * 4});
}

}  // namespace qj::cuda
