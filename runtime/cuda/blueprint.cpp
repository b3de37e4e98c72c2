#include "runtime/cuda/blueprint.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <span>

#include "codegen/cuda/composition.hpp"
#include "codegen/cuda/programs.hpp"
#include "codegen/cuda/sibling_planner.hpp"
#include "codegen/cuda/tcgen05_family.hpp"
#include "runtime/cuda/cublas.hpp"
#include "runtime/cuda/verdict.hpp"
#include "runtime/cuda/weights.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::cuda {

Request as_checked(Request request) {
  request.preferences.checked = true;
  return request;
}

Blueprint::Blueprint(const Request& request, Target target) : problem(request.problem) {
  if (problem.operation != Operation::matmul) {
    programs = {problem.operation == Operation::quantize ? quantize_program(problem)
                : problem.operation == Operation::dequantize
                    ? dequantize_program(as_stored(problem, target.architecture))
                : packs_joined(*problem.format, target.architecture) ? join_program(problem)
                                                                     : convert_program(problem)};
    return;
  }
  if (!Routing::names_cublas(request))
    programs = product.emplace(problem, target, request.preferences, request.plan).programs;
  if (routing.emplace(request, target, product ? product->planner.get() : nullptr).uses_cublas())
    std::ranges::move(routing->plan().programs(), std::back_inserter(programs));
}

bool Blueprint::uses_tcgen05() const {
  return std::ranges::any_of(programs, [](const Program& program) { return program.name.starts_with(kTcgen05Name); });
}

const Program& Blueprint::main_program(std::int64_t tokens) const {
  if (!routing) return programs.front();
  if (routing->is_demanded() && tokens >= routing->first_tokens())
    return std::span(programs).last(CublasPlan::kSteps)[CublasPlan::kExpand];
  return programs[product.value().main_program(tokens)];
}

Blueprint Gate::blueprint(const Request& request) {
  Blueprint best(as_checked(request), gpu_.target());
  if (!best.uses_tcgen05()) return best;
  if (!verdict_) verdict_ = read_verdict(gpu_, kTcgen05Name);
  if (verdict_ == QJ_PASSED) return best;
  if (plan_matches(request.plan, kTcgen05Name)) {
    warn_of_named_family(gpu_, kTcgen05Name, *verdict_);
    return best;
  }
  warn_of_withheld_family(gpu_, kTcgen05Name, *verdict_);
  return {request, gpu_.target()};
}

const Cublas* open_cublas(const Gpu& gpu, const Routing& routing) try {
  return &Cublas::of(gpu);
} catch (const Error& error) {
  if (routing.is_demanded()) throw;
  gpu.library().log().warn_once(
      fmt::format("long prompts on {} would run faster with cuBLAS, but there is {}", gpu.info().name, error.what()));
  return nullptr;
}

std::vector<std::string> plans(Target target, const Gpu* gpu, const Request& request, std::int64_t tokens) {
  const int processors = gpu != nullptr ? gpu->processors() : target.card.typical_processors;
  if (!request.problem.siblings.empty())
    return SiblingPlanner(request.problem, target, request.preferences).ranked(tokens, processors);
  require_aligned_experts(request.problem);
  Preferences preferences = request.preferences;
  preferences.checked =
      gpu == nullptr || (request.problem.scaled_input() && read_verdict(*gpu, kTcgen05Name) == QJ_PASSED);
  const Planner planner(first_part_of(request.problem), target, preferences);
  std::vector<std::string> texts;
  Request any_plan = request;
  any_plan.plan.clear();
  const Routing routing(any_plan, target, &planner);
  if (tokens >= routing.first_tokens() && (gpu == nullptr || open_cublas(*gpu, routing) != nullptr))
    texts.push_back(routing.plan().text());
  for (const Plan* plan : planner.ranked(tokens, processors)) texts.push_back(plan->text());
  return texts;
}

}  // namespace qj::cuda
