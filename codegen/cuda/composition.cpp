#include "codegen/cuda/composition.hpp"

#include <fmt/format.h>

#include <stdexcept>

#include "codegen/cuda/source.hpp"
#include "codegen/cuda/workload.hpp"

namespace qj::cuda {

void require_aligned_experts(const Problem& problem) {
  constexpr int kCopyBytes = 16;
  if (problem.experts == 0 || problem.packed) return;
  for (const Format* format : {problem.format, problem.mixed() ? problem.up_format : problem.format})
    if (const std::int64_t bytes = problem.matrix_rows() * format->bytes_in_line(problem.k); bytes % kCopyBytes != 0)
      throw std::invalid_argument(
          fmt::format("an unpacked {} expert of {} has {} bytes, and a GPU needs a multiple of {}: pack the weights",
                      format->name, describe(problem), bytes, kCopyBytes));
}

std::vector<Problem> parts_of(const Problem& problem) {
  Problem part = problem;
  part.output = FloatType::f32;
  part.combine = false;
  if (problem.combine) return {part};
  if (!problem.gated() || why_not_fused(problem).empty()) return {};

  part.n = problem.matrix_rows();
  part.activation = Activation::none;
  part.up_format = nullptr;
  part.fused_weight = false;
  if (problem.fused_weight) return {part};
  Problem up = part;
  up.format = problem.up_format;
  return {part, up};
}

Problem first_part_of(const Problem& problem) {
  const std::vector<Problem> parts = parts_of(problem);
  return parts.empty() ? problem : first_part_of(parts.front());
}

Program elementwise_program(const Problem& problem) {
  const std::string_view output = name_of(problem.output);
  const bool combine = problem.combine;
  return assemble(
      {.name = combine ? fmt::format("combine_{}_{}", problem.top_k, output) : fmt::format("activate_{}", output),
       .header = "elementwise.cuh",
       .definitions = "",
       .plan = element_alias("Out", problem.output) + (combine ? constants({{"kTopK", problem.top_k}}) : ""),
       .function = combine ? "combine<Plan>" : "activate_lines<Plan>",
       .arguments = combine ? "CombineArguments" : "ActivateArguments",
       .threads = 128,
       .registers = 64,
       .shared_bytes = 0});
}

}  // namespace qj::cuda
