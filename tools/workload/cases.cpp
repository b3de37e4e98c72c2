#include "tools/workload/cases.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <stdexcept>

#include "tools/floats.hpp"
#include "tools/session.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

/// An empty plan leaves the choice to the planner.
std::vector<std::string> plans_for(const quantjit::Problem& problem, std::int64_t tokens, const Selection& selection,
                                   const Ranking& ranking) {
  std::vector<std::string> plans = selection.plans;
  if (selection.candidates == 0 && !selection.families) return or_default(plans, {""});
  std::set<std::pair<std::string, std::string>> families;  // each with its arithmetic
  int rank = 0;
  for (const std::string& plan : ranking(problem, tokens)) {
    const bool leads_family = families.emplace(plan.substr(0, plan.find(' ')), arithmetic_of(plan)).second;
    if (rank++ < selection.candidates || (selection.families && leads_family)) plans.push_back(plan);
  }
  return plans;
}

/// Host memory is promised before it is found, so a case that cannot fit would be killed with no message.
void require_room(const Projection& projection, const Case& one, std::string_view device, std::uint64_t free) {
  const quantjit::Problem& problem = one.problem;
  if (one.tokens > projection.max_tokens())
    throw std::runtime_error(
        fmt::format("{} takes at most {} tokens", projection.shape_text(), projection.max_tokens()));
  std::size_t needed =
      projection.bytes() * (one.needs_packing() ? 2 : 1) + projection.input(problem, one.tokens).bytes();
  for (const Projection& own : projection.each_alone()) needed += own.output(problem, one.tokens).bytes();
  if (needed > free)
    throw std::runtime_error(fmt::format(
        "{} at {} needs {} of memory, and {} has {} free; use fewer tokens or a "
        "smaller shape, or stop other programs there",
        projection.shape_text(), count_text(one.tokens, "token"), size_text(needed), device, size_text(free)));
}

/// The distinct problems of all the cases, and which of them each kernel is to be.
struct Order {
  std::vector<quantjit::Problem> problems;
  std::vector<std::pair<quantjit::Kernel*, std::ptrdiff_t>> kernels;

  explicit Order(std::vector<Group>& groups) {
    for (Group& group : groups) {
      const auto first = std::ssize(problems);  // a search of all would be quadratic, and the library shares kernels
      const auto want = [&](const quantjit::Problem& problem, quantjit::Kernel& kernel) {
        const auto found = std::find(problems.begin() + first, problems.end(), problem);
        kernels.emplace_back(&kernel, found - problems.begin());
        if (found == problems.end()) problems.push_back(problem);
      };
      for (Case& one : group.cases) want(one.problem, one.kernel);
      if (std::ranges::none_of(group.cases, &Case::needs_packing)) continue;
      const std::vector<Matrix> matrices = group.projection.matrices();
      group.packs.resize(matrices.size());
      for (std::size_t i = 0; i < matrices.size(); ++i) want(matrices[i].pack(), group.packs[i]);
    }
    if (problems.empty()) throw std::runtime_error("there is no matrix that has kernels for the operations asked for");
  }
};

}  // namespace

std::string_view arithmetic_of(std::string_view plan) {
  constexpr std::string_view kWord = " with=";
  const std::size_t at = plan.find(kWord);
  if (at == std::string_view::npos) return {};
  plan.remove_prefix(at + kWord.size());
  return plan.substr(0, plan.find(' '));
}

bool Case::needs_packing() const {
  return problem.layout == QJ_PACKED || problem.operation == QJ_PACK || problem.operation == QJ_UNPACK;
}

std::string Case::layout_text() const {
  std::string text;
  if (problem.operation == QJ_MATMUL || problem.operation == QJ_DEQUANTIZE) text = kLayoutNames.at(problem.layout);
  for (const qj_scale_layout scales : {problem.weight_scales, problem.input_scales, problem.output_scales})
    if (scales != QJ_SCALES_LINEAR)
      return fmt::format("{}{}{}", text, text.empty() ? "" : "+", kScaleLayoutNames.at(scales));
  return text;
}

std::string Case::types_text() const {
  if (problem.operation == QJ_PACK || problem.operation == QJ_UNPACK) return "";
  const std::string_view output = kTypeNames.at(problem.output);
  const bool mixed = problem.operation != QJ_DEQUANTIZE && problem.input != problem.output;
  return mixed ? fmt::format("{}:{}", kTypeNames.at(problem.input), output) : std::string(output);
}

std::string Case::plan_text() const { return problem.operation == QJ_MATMUL ? kernel.plan(tokens) : ""; }

std::string Group::operation_text(const Case& one) const {
  return one.problem.operation == QJ_MATMUL ? projection.form_text()
                                            : std::string(kOperationNames.at(one.problem.operation));
}

std::int64_t Group::max_tokens() const {
  std::int64_t most = 0;
  for (const Case& one : cases) most = std::max(most, one.tokens);
  return most;
}

void add_cases(Group& group, qj_operation operation, const Selection& selection, const Ranking& ranking) {
  for (const quantjit::Problem& problem : problems_of(group.projection, operation, selection)) {
    if (operation != QJ_MATMUL && operation != QJ_QUANTIZE) {
      group.cases.push_back({problem});
      continue;
    }
    for (const std::int64_t tokens : selection.tokens) {
      if (operation == QJ_QUANTIZE) {
        group.cases.push_back({problem, tokens});
        continue;
      }
      for (const std::string& plan : plans_for(problem, tokens, selection, ranking)) {
        group.cases.push_back({problem, tokens});
        group.cases.back().problem.plan = plan;
      }
    }
  }
}

void prepare_cases(std::vector<Group>& groups, const quantjit::Device& device) {
  const std::uint64_t free = device.free_bytes();
  for (const Group& group : groups)
    for (const Case& one : group.cases) require_room(group.projection, one, device.info().name, free);
  const Order order(groups);
  const std::vector<quantjit::Kernel> kernels = device.prepare(order.problems);
  for (const auto& [kernel, index] : order.kernels) *kernel = kernels.at(index);
}

void prewarm_cases(const quantjit::Library& library, const std::vector<std::string>& targets,
                   const std::function<std::vector<Group>(const Ranking&)>& make_groups) {
  require_targets(library, targets);
  for (const std::string& target : targets) {
    std::vector<Group> groups = make_groups(
        [&](const quantjit::Problem& problem, std::int64_t tokens) { return library.plans(target, problem, tokens); });
    const qj_prewarm_report report = library.prewarm(target, Order(groups).problems);
    fmt::print("{}: {} compiled, {} cached\n", target, report.compiled, report.cached);
  }
}

}  // namespace qj::tools
