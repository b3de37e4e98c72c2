// Chooses a kernel family and its register tile.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/host/isa.hpp"
#include "codegen/problem.hpp"

namespace qj::host {

enum class Family : std::uint8_t {
  stream,  // lanes run along K, and each weight is used as it is decoded
  panel,   // lanes run across rows, and a decoded panel of weights serves many tokens
};

/// The tokens that share a decoded panel. Their sums take 64 KiB at most.
inline constexpr int kPanelTokens = 256;

/// Every plan is right for any token count.
struct Plan {
  Family family;
  int rows;
  int tokens;
  bool int8;  // activations are rounded to it, for one weight at least

  [[nodiscard]] std::string_view arithmetic() const { return int8 ? "int8" : "f32"; }
  /// "host-panel rows=64 tokens=4 with=int8"
  [[nodiscard]] std::string text() const;
  bool operator==(const Plan&) const = default;
};

std::string_view name_of(Family family);
/// In all that follows, tokens are those that meet one matrix. With experts, each has a plan for its own count, and
/// this is the count under even routing.
std::int64_t tokens_per_matrix(const Problem& problem, std::int64_t tokens);
/// Gate and up use one family, each with the plan for its own format.
Plan plan_of(Family family, const Format& format, const Isa& isa, const Preferences& preferences);
/// The planner's choice changes once: it is one plan up to this many tokens, and one plan above. Like the choice
/// itself, it is that of the first weight: each sibling has its own.
int few_tokens(const Problem& problem);
/// Best first.
std::vector<Plan> candidates(const Problem& problem, const Isa& isa, std::int64_t tokens,
                             const Preferences& preferences);
/// The best candidate that has all the words of `wanted`. Throws std::invalid_argument, listing them, if none does.
Plan choose_plan(const Problem& problem, const Isa& isa, std::int64_t tokens, const Preferences& preferences,
                 std::string_view wanted);

}  // namespace qj::host
