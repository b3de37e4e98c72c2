// Chooses which of the very many cases to run.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "operations/harness/rig.hpp"

namespace qj::test {

inline constexpr std::array kLayouts{QJ_PACKED, QJ_UNPACKED};

/// One level of each factor.
using Choice = std::vector<int>;

/// Few choices in which each level of any factor meets each level of every other. `levels` counts those of each factor.
std::vector<Choice> pairwise(const std::vector<int>& levels);
std::vector<Choice> every_choice(const std::vector<int>& levels);

/// For each kernel family, every plan that the planner weighs at some token count.
std::vector<std::vector<std::string>> plans_by_family(const Problem& problem);

/// The problem in both layouts, forced to each family's best plan for `tokens` tokens or the nearest count it serves.
/// A forced plan also costs fewer kernels than a whole problem does.
std::vector<Problem> on_every_path(Problem problem, std::int64_t tokens);
/// The same for f32 matmuls of these formats, at one token count for all, so that test cases share their kernels.
std::vector<Problem> on_every_path(const std::vector<qj_format>& formats, std::int64_t k, std::int64_t n);

std::vector<qj_format> all_formats();
/// All formats, or one for each way of decoding where kernels are dear.
std::vector<qj_format> some_formats();

}  // namespace qj::test
