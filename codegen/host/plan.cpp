#include "codegen/host/plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace qj::host {
namespace {

constexpr int kTileTokens = 4;
constexpr Plan kTilesPlan{Family::tiles, 64, 32, Rounding::bf16};
/// Measured: with fewer tokens, rounding a panel to bf16 costs more than tiles save.
constexpr int kLeastTilesTokens = 40;

bool is_float(const Format& format) { return std::holds_alternative<Float>(format.code); }

bool has_only_floats(const Problem& problem) {
  return is_float(*problem.format) && (!problem.gated() || is_float(*problem.up_format));
}

// Measured. Floats cost nothing to decode again, or little if they have scales, and four times as much to transpose.
int few_tokens(const Problem& problem) {
  if (!has_only_floats(problem)) return kTileTokens;
  return problem.format->scales_apart || (problem.gated() && problem.up_format->scales_apart) ? 2 * kTileTokens
                                                                                              : 4 * kTileTokens;
}

}  // namespace

std::string_view name_of(Family family) {
  return std::array{"stream", "panel", "tiles"}.at(static_cast<std::size_t>(family));
}

std::string Plan::text() const {
  return fmt::format("host-{} rows={} tokens={} with={}{}", name_of(family), rows, tokens,
                     rounding == Rounding::bf16 ? "rounded-" : "", name_of(rounding));
}

std::int64_t tokens_per_matrix(const Problem& problem, std::int64_t tokens) {
  return ceil_div(tokens * problem.slots(), problem.matrices());
}

Plan plan_of(Family family, const Format& format, const Isa& isa, const Preferences& preferences) {
  if (family == Family::tiles && !is_float(format)) return kTilesPlan;
  const Rounding rounding = preferences.int8 && !is_float(format) ? Rounding::int8 : Rounding::none;
  // Sums take half of the registers. Floats need none for decoding, and gain more from sharing activations.
  const int vectors = isa.registers / 8;
  // NEON must also hold the activations that x86 multiplies where they lie in memory.
  const int decoded_rows = isa.is_neon() ? vectors / 2 : vectors;
  if (family == Family::stream) return {family, is_float(format) ? 4 : decoded_rows, kTileTokens, rounding};
  return {Family::panel, vectors * isa.lanes(), kTileTokens, rounding};
}

Variants<int> least_tokens(const Problem& problem) {
  const int beyond_stream = few_tokens(problem) + 1;
  return {1, beyond_stream, std::max(beyond_stream, kLeastTilesTokens)};
}

std::vector<Plan> candidates(const Problem& problem, const Isa& isa, std::int64_t tokens,
                             const Preferences& preferences) {
  Plan stream = plan_of(Family::stream, *problem.format, isa, preferences);
  Plan panel = plan_of(Family::panel, *problem.format, isa, preferences);
  const auto has_floats = [](const Sibling& sibling) { return is_float(*sibling.format); };
  const bool rounds =
      preferences.int8 && !(has_only_floats(problem) && std::ranges::all_of(problem.siblings, has_floats));
  stream.rounding = panel.rounding = rounds ? Rounding::int8 : Rounding::none;
  // A panel costs the same however few of its rows exist.
  const bool streams = tokens <= few_tokens(problem) || problem.n < panel.rows / 2;
  std::vector<Plan> plans = streams ? std::vector{stream, panel} : std::vector{panel, stream};
  if (!isa.has_tiles || !rounds) return plans;
  const bool wins = !streams && tokens >= kLeastTilesTokens && !has_only_floats(problem);
  plans.insert(wins ? plans.begin() : plans.end(), kTilesPlan);
  return plans;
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

Plan plan_of_output(const Problem& own, const Problem& whole, const Isa& isa, std::int64_t tokens,
                    const Preferences& preferences, std::string_view wanted) {
  const std::vector<Plan> lines = candidates(whole, isa, tokens, preferences);
  for (const Plan& plan : candidates(own, isa, tokens, preferences))
    if (plan_matches(std::ranges::find(lines, plan.family, &Plan::family)->text(), wanted)) return plan;
  return plan_of(Family::tiles, *own.format, isa, preferences);  // of floats, whose siblings are forced to tiles
}

}  // namespace qj::host
