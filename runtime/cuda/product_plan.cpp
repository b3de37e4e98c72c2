#include "runtime/cuda/product_plan.hpp"

#include "codegen/cuda/composition.hpp"
#include "runtime/cuda/matmul.hpp"
#include "runtime/cuda/siblings.hpp"

namespace qj::cuda {

ProductPlan::ProductPlan(Problem whole, Target target, const Preferences& preferences, std::string_view wanted)
    : problem(std::move(whole)) {
  require_aligned_experts(problem);
  if (!problem.siblings.empty()) {
    siblings = std::make_shared<SiblingPlanner>(problem, target, preferences, wanted);
    programs = sibling_programs(*siblings);
    return;
  }
  for (const Problem& part : parts_of(problem)) {
    const auto plan = [&](std::string_view words) { return ProductPlan(part, target, preferences, words); };
    parts.push_back(parts.empty() ? plan(wanted) : nearest_plan(wanted, plan));
    programs.insert(programs.end(), parts.back().programs.begin(), parts.back().programs.end());
  }
  if (parts.empty()) {
    planner = std::make_unique<Planner>(problem, target, preferences, wanted);
    programs = Matmul::programs(*planner);
  } else {
    programs.push_back(elementwise_program(problem));
  }
}

std::size_t ProductPlan::main_program(std::int64_t tokens) const {
  if (siblings) return main_sibling_program(*siblings, tokens);
  if (!planner) return parts.front().main_program(tokens);
  return planner->options()[planner->best_option(tokens, planner->workload().card.typical_processors)].kernel;
}

}  // namespace qj::cuda
