#include "codegen/cuda/offload.hpp"

#include <fmt/format.h>

#include <utility>

#include "codegen/cuda/composition.hpp"
#include "codegen/cuda/source.hpp"

namespace qj::cuda {

std::string_view why_not_offloaded(const Problem& problem) {
  if (problem.operation != Operation::matmul || problem.experts == 0) return "it is not a matmul with experts";
  if (problem.packed) return "its weights are packed, and the CPU reads only GGUF bytes";
  if (problem.format->scales_apart || (problem.gated() && problem.up_format->scales_apart) || problem.scaled_input() ||
      problem.scaled_output())
    return "it has MXFP8 weights, input or output";
  return {};
}

Problem batch_problem(const Problem& problem) { return problem.combine ? parts_of(problem).front() : problem; }

std::vector<Program> offload_programs(const Problem& problem) {
  const auto helper = [](std::string name, std::string function, std::string_view arguments, std::string plan = "") {
    return assemble({.name = std::move(name),
                     .header = "offload.cuh",
                     .definitions = "",
                     .plan = std::move(plan),
                     .function = std::move(function),
                     .arguments = arguments,
                     .threads = 128,
                     .registers = 32,
                     .shared_bytes = 0});
  };
  const FloatType merged = batch_problem(problem).output;
  std::vector<Program> programs{
      helper("select_slots", "select_batch<Plan>", "SelectArguments"),
      helper("blank_slots", "blank<Plan>", "BlankArguments"), helper("gather_rows", "gather<Plan>", "GatherArguments"),
      helper(fmt::format("merge_{}", name_of(merged)), "merge<Plan>", "MergeArguments", element_alias("Out", merged))};
  if (problem.combine) programs.push_back(elementwise_program(problem));
  return programs;
}

}  // namespace qj::cuda
