#include "codegen/host/plan.hpp"

#include <fmt/format.h>

#include <stdexcept>

namespace qj::host {

std::string_view name_of(Family family) { return family == Family::stream ? "stream" : "panel"; }

std::string Plan::text() const { return fmt::format("host-{} rows={} tokens={}", name_of(family), rows, tokens); }

std::vector<Plan> candidates(const Problem& problem, const Isa& isa, std::int64_t tokens) {
  const Plan stream{Family::stream, 1, kFewTokens};
  // Sums take half of the registers.
  const Plan panel{Family::panel, isa.registers / 8 * isa.lanes(), 4};
  // A panel costs the same however few of its rows exist.
  if (tokens <= kFewTokens || problem.n < panel.rows / 2) return {stream, panel};
  return {panel, stream};
}

Plan parse_plan(const Problem& problem, const Isa& isa, std::string_view text) {
  std::string known;
  for (const Plan& plan : candidates(problem, isa, 1)) {
    if (plan.text() == text) return plan;
    known += fmt::format("{}'{}'", known.empty() ? "" : ", ", plan.text());
  }
  throw std::invalid_argument(fmt::format("'{}' is not a plan for {}, which has {}", text, isa.name, known));
}

}  // namespace qj::host
