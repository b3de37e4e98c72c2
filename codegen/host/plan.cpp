#include "codegen/host/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace qj::host {
namespace {

constexpr int kTileTokens = 4;

bool is_float(const Format& format) { return std::holds_alternative<Float>(format.code); }

bool has_only_floats(const Problem& problem) {
  return is_float(*problem.format) && (!problem.gated() || is_float(*problem.up_format));
}

}  // namespace

std::string_view name_of(Family family) { return family == Family::stream ? "stream" : "panel"; }

std::string Plan::text() const {
  return fmt::format("host-{} rows={} tokens={} with={}", name_of(family), rows, tokens, arithmetic());
}

std::int64_t tokens_per_matrix(const Problem& problem, std::int64_t tokens) {
  return ceil_div(tokens * problem.slots(), problem.matrices());
}

Plan plan_of(Family family, const Format& format, const Isa& isa, const Preferences& preferences) {
  // Sums take half of the registers. Floats need none for decoding, and gain more from sharing activations.
  const int vectors = isa.registers / 8;
  const int streams = is_float(format) ? 4 : vectors;
  return {family, family == Family::panel ? vectors * isa.lanes() : streams, kTileTokens,
          preferences.int8 && !is_float(format)};
}

// Measured. Floats cost nothing to decode again, or little if they have scales, and four times as much to transpose.
int few_tokens(const Problem& problem) {
  if (!has_only_floats(problem)) return kTileTokens;
  return problem.format->scales_apart || (problem.gated() && problem.up_format->scales_apart) ? 2 * kTileTokens
                                                                                              : 4 * kTileTokens;
}

std::vector<Plan> candidates(const Problem& problem, const Isa& isa, std::int64_t tokens,
                             const Preferences& preferences) {
  Plan stream = plan_of(Family::stream, *problem.format, isa, preferences);
  Plan panel = plan_of(Family::panel, *problem.format, isa, preferences);
  const auto has_floats = [](const Sibling& sibling) { return is_float(*sibling.format); };
  stream.int8 = panel.int8 =
      preferences.int8 && !(has_only_floats(problem) && std::ranges::all_of(problem.siblings, has_floats));
  // A panel costs the same however few of its rows exist.
  if (tokens <= few_tokens(problem) || problem.n < panel.rows / 2) return {stream, panel};
  return {panel, stream};
}

Plan choose_plan(const Problem& problem, const Isa& isa, std::int64_t tokens, const Preferences& preferences,
                 std::string_view wanted) {
  std::string known;
  for (const Plan& plan : candidates(problem, isa, tokens, preferences)) {
    if (plan_matches(plan.text(), wanted)) return plan;
    known += fmt::format("{}'{}'", known.empty() ? "" : ", ", plan.text());
  }
  throw std::invalid_argument(fmt::format("'{}' is not a plan for {}, which has {}", wanted, isa.name, known));
}

}  // namespace qj::host
