#include "tools/workload/cases.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "tools/floats.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

/// An empty plan leaves the choice to the planner.
std::vector<std::string> plans_for(const quantjit::Problem& problem, std::int64_t tokens, const Selection& selection,
                                   const quantjit::Device& device) {
  std::vector<std::string> plans = selection.plans;
  if (selection.candidates == 0 && !selection.families) return or_default(plans, {""});
  std::set<std::string> families;
  int rank = 0;
  for (const std::string& plan : device.plans(problem, tokens)) {
    const bool leads_family = families.insert(plan.substr(0, plan.find(' '))).second;
    if (rank++ < selection.candidates || (selection.families && leads_family)) plans.push_back(plan);
  }
  return plans;
}

/// Host memory is promised before it is found, so a case that cannot fit would be killed with no message.
void require_room(const Matrix& matrix, const Case& one, const qj_device_info& device) {
  const quantjit::Problem& problem = one.problem;
  const std::size_t needed = matrix.bytes() * (one.needs_packing() ? 2 : 1) +
                             one.tokens * (problem.k * bytes_of(problem.input) + problem.n * bytes_of(problem.output));
  if (needed > device.memory_bytes)
    throw std::runtime_error(fmt::format("{} at {} needs {}, and {} has {} of memory", matrix.shape_text(),
                                         count_text(one.tokens, "token"), size_text(needed), device.name,
                                         size_text(device.memory_bytes)));
}

}  // namespace

bool Case::needs_packing() const {
  return problem.layout == QJ_PACKED || problem.operation == QJ_PACK || problem.operation == QJ_UNPACK;
}

std::string Case::layout_text() const {
  const bool converts = problem.operation == QJ_PACK || problem.operation == QJ_UNPACK;
  return converts ? "" : std::string(kLayoutNames.at(problem.layout));
}

std::string Case::types_text() const {
  if (problem.operation == QJ_PACK || problem.operation == QJ_UNPACK) return "";
  const std::string_view output = kTypeNames.at(problem.output);
  const bool mixed = problem.operation == QJ_MATMUL && problem.input != problem.output;
  return mixed ? fmt::format("{}:{}", kTypeNames.at(problem.input), output) : std::string(output);
}

std::string Case::plan_text() const { return problem.operation == QJ_MATMUL ? kernel.plan(tokens) : ""; }

std::int64_t MatrixCases::max_tokens() const {
  std::int64_t most = 0;
  for (const Case& one : cases) most = std::max(most, one.tokens);
  return most;
}

void add_cases(MatrixCases& group, qj_operation operation, const Selection& selection, const quantjit::Device& device) {
  for (const quantjit::Problem& problem : problems_of(group.matrix, operation, selection)) {
    if (operation != QJ_MATMUL) {
      group.cases.push_back({problem});
      continue;
    }
    for (const std::int64_t tokens : selection.tokens) {
      for (const std::string& plan : plans_for(problem, tokens, selection, device)) {
        group.cases.push_back({problem, tokens});
        group.cases.back().problem.plan = plan;
      }
    }
  }
}

void prepare_cases(std::vector<MatrixCases>& groups, const quantjit::Device& device) {
  std::vector<quantjit::Problem> problems;
  std::vector<std::pair<quantjit::Kernel*, std::ptrdiff_t>> wanted;
  for (MatrixCases& group : groups) {
    const auto first = std::ssize(problems);  // matrices differ, so only this one's problems can repeat
    const auto want = [&](const quantjit::Problem& problem, quantjit::Kernel& kernel) {
      const auto found = std::find(problems.begin() + first, problems.end(), problem);
      wanted.emplace_back(&kernel, found - problems.begin());
      if (found == problems.end()) problems.push_back(problem);
    };
    for (Case& one : group.cases) {
      require_room(group.matrix, one, device.info());
      want(one.problem, one.kernel);
    }
    if (std::ranges::any_of(group.cases, &Case::needs_packing)) want(group.matrix.problem(QJ_PACK), group.pack);
  }
  if (problems.empty()) throw std::runtime_error("the model has no matrix that there are kernels for");
  const std::vector<quantjit::Kernel> kernels = device.prepare(problems);
  for (const auto& [kernel, index] : wanted) *kernel = kernels.at(index);
}

}  // namespace qj::tools
