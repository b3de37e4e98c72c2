// Chooses a kernel family and its register tile.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/host/isa.hpp"
#include "codegen/host/steps.hpp"
#include "codegen/problem.hpp"

namespace qj::host {

enum class Family : std::uint8_t {
  stream,  // lanes run along K, and each weight is used as it is decoded
  panel,   // lanes run across rows, and a decoded panel of weights serves many tokens
  tiles,   // the panel is rounded to bf16, and sums stay in tile registers
};

/// The tokens that share a decoded panel. Their sums take 64 KiB at most.
inline constexpr int kPanelTokens = 256;

/// Every plan is right for any token count.
struct Plan {
  Family family;
  int rows;
  int tokens;
  Rounding rounding;  // for one weight at least

  /// "host-panel rows=64 tokens=4 with=int8"
  [[nodiscard]] std::string text() const;
  bool operator==(const Plan&) const = default;
};

/// The planner's choice changes only at a few token counts. A variant is the run of counts from one to the next.
inline constexpr int kVariants = 3;
template <class Each>
using Variants = std::array<Each, kVariants>;

std::string_view name_of(Family family);
/// In all that follows, tokens are those that meet one matrix. With experts, each has a plan for its own count, and
/// this is the count under even routing.
std::int64_t tokens_per_matrix(const Problem& problem, std::int64_t tokens);
/// Gate and up use one family, each with the plan for its own format. Floats take a panel in place of tiles.
Plan plan_of(Family family, const Format& format, const Isa& isa, const Preferences& preferences);
/// Where each variant starts. Like the choice itself, that is the first weight's: each sibling has its own.
Variants<int> least_tokens(const Problem& problem);
/// Best first.
std::vector<Plan> candidates(const Problem& problem, const Isa& isa, std::int64_t tokens,
                             const Preferences& preferences);
/// The best candidate that has all the words of `wanted`. Throws std::invalid_argument, listing them, if none does.
Plan choose_plan(const Problem& problem, const Isa& isa, std::int64_t tokens, const Preferences& preferences,
                 std::string_view wanted);
/// Of one of the outputs of `whole`: the plan that it would have alone, and so the same bits. A plan's words describe
/// the first weight, so what they ask of the others is its family.
Plan plan_of_output(const Problem& own, const Problem& whole, const Isa& isa, std::int64_t tokens,
                    const Preferences& preferences, std::string_view wanted);

}  // namespace qj::host
