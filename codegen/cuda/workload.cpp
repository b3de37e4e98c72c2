#include "codegen/cuda/workload.hpp"

#include "codegen/cuda/source.hpp"

namespace qj::cuda {

bool Workload::allows(Arithmetic with) const {
  const auto* const real = std::get_if<Float>(&problem.format->code);
  const bool bfloat = real != nullptr && real->type == FloatType::bf16;
  // Without bf16 MMA, such weights are widened to f32, which keeps each at its exact value.
  const bool halves = card.products.f16 > 0 && (!bfloat || architecture.has().wide_mma);
  switch (with) {
    case Arithmetic::f16: return halves;
    // They leave fewer binades for small weights, of which the wider floats may have any number.
    case Arithmetic::f16_sums:
      if (real != nullptr && (bfloat || real->type == FloatType::f32))
        return halves && preferences.accumulate == Accumulate::f16;
      return halves && preferences.accumulate != Accumulate::f32;
    case Arithmetic::bf16: return halves && bfloat && problem.input == FloatType::bf16;
    case Arithmetic::int8: return real == nullptr && preferences.int8 && card.products.int8 + card.products.dp4a > 0;
    default: return !halves;
  }
}

std::vector<Arithmetic> Workload::arithmetics_for_many_tokens() const {
  if (preferences.accumulate == Accumulate::f16 && allows(Arithmetic::f16_sums)) return {Arithmetic::f16_sums};
  if (allows(Arithmetic::bf16)) return {Arithmetic::bf16};  // which is exact, and needs no decoding
  std::vector<Arithmetic> all{Arithmetic::f16, Arithmetic::f16_sums, Arithmetic::int8, Arithmetic::f32};
  std::erase_if(all, [&](Arithmetic with) { return !allows(with); });
  return all;
}

std::string why_not_fused(const Problem& problem) {
  if (problem.up_format != problem.format) return "gate and up have different formats";
  if (!problem.fused_weight) return "";
  if (problem.packed && problem.n % gpu::kTileRows != 0)
    return "n is not a multiple of 16, so gate and up share a tile of the packed weight";
  return matrix_bytes(problem, problem.n) % 16 == 0 ? "" : "up's rows do not start on a multiple of 16 bytes";
}

std::int64_t matrix_bytes(const Problem& problem, std::int64_t n) {
  if (!problem.packed) return n * problem.row_bytes();
  return round_up(n, gpu::kTileRows) * problem.format->bytes(round_up(problem.k, Tile(*problem.format, problem.k).k()));
}

std::int64_t expert_bytes(const Problem& problem) {
  return problem.joined ? problem.joined_bytes() : matrix_bytes(problem, problem.matrix_rows());
}

Problem as_stored(Problem problem, const Architecture& architecture) {
  if (problem.packed && packs_joined(*problem.format, architecture)) {
    problem.packed = false;
    problem.joined = problem.tiled_weight_scales = true;
  }
  return problem;
}

std::string variant_constants(const Problem& problem) {
  return constants({{"kGated", problem.gated() ? 1 : 0}, {"kExperts", problem.experts > 0 ? 1 : 0}});
}

std::string variant_suffix(const Problem& problem) {
  return std::string(problem.gated() ? "_gated" : "") + (problem.experts > 0 ? "_experts" : "");
}

Decoder decoder_for(const Workload& workload, Arithmetic with) {
  DecoderLimits limits = workload.decoder_limits(with);
  limits.subnormal_bytes = workload.architecture.wgmma;  // where that form was measured to be 1 to 3% faster
  switch (with) {
    case Arithmetic::bf16: return stored_decoder(workload.problem);
    case Arithmetic::f32: return exact_decoder(workload.problem);
    case Arithmetic::int8: return byte_decoder(workload.problem, limits);
    case Arithmetic::f16_sums: limits.weight_exponent = kNarrowWeightExponent; [[fallthrough]];
    default: return scaled_decoder(workload.problem, limits);
  }
}

}  // namespace qj::cuda
