#include "operations/harness/selection.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace qj::test {
namespace {

using Pair = std::array<int, 4>;  // factor, level, later factor, level

std::vector<Pair> pairs_of(const Choice& choice) {
  std::vector<Pair> pairs;
  for (int a = 0; a < std::ssize(choice); ++a)
    for (int b = a + 1; b < std::ssize(choice); ++b) pairs.push_back({a, choice[a], b, choice[b]});
  return pairs;
}

/// Plans by family, each list led by the best for the count nearest to `tokens`.
std::map<std::string, std::vector<std::string>> gather_plans(const Problem& problem, std::int64_t tokens) {
  std::vector<std::int64_t> counts{tokens, 1, 2, 4, 8, 16, 32, 64, 128, 256, 2048};
  std::ranges::stable_sort(counts, {}, [&](std::int64_t count) { return std::abs(count - tokens); });
  std::map<std::string, std::vector<std::string>> families;
  for (const std::int64_t count : counts) {
    for (const std::string& plan : device().plans(problem, count)) {
      std::vector<std::string>& family = families[plan.substr(0, plan.find(' '))];
      if (std::ranges::count(family, plan) == 0) family.push_back(plan);
    }
  }
  return families;
}

}  // namespace

std::vector<Choice> every_choice(const std::vector<int>& levels) {
  std::vector<Choice> choices{{}};
  for (const int count : levels) {
    std::vector<Choice> longer;
    for (const Choice& choice : choices)
      for (int level = 0; level < count; ++level) longer.emplace_back(choice).push_back(level);
    choices = longer;
  }
  return choices;
}

std::vector<Choice> pairwise(const std::vector<int>& levels) {
  std::vector<Choice> candidates = every_choice(levels);
  Random random(base_seed());
  for (std::int64_t i = 1; i < std::ssize(candidates); ++i) std::swap(candidates[i], candidates[random.between(0, i)]);

  std::vector<Choice> chosen;
  std::set<Pair> met;
  // Greedy: first those that are new in every pair, then in all but one, and so on.
  for (std::int64_t wanted = std::ssize(pairs_of(levels)); wanted > 0; --wanted) {
    for (const Choice& choice : candidates) {
      const std::vector<Pair> pairs = pairs_of(choice);
      if (std::ranges::count_if(pairs, [&](const Pair& pair) { return !met.contains(pair); }) < wanted) continue;
      met.insert(pairs.begin(), pairs.end());
      chosen.push_back(choice);
    }
  }
  return chosen;
}

std::vector<std::vector<std::string>> plans_by_family(const Problem& problem) {
  std::vector<std::vector<std::string>> families;
  for (const auto& [family, plans] : gather_plans(problem, 1)) families.push_back(plans);
  return families;
}

std::vector<Problem> on_every_path(Problem problem, std::int64_t tokens) {
  std::vector<Problem> problems;
  for (const qj_layout layout : kLayouts) {
    problem.layout = layout;
    for (const auto& [family, plans] : gather_plans(problem, tokens)) problems.emplace_back(problem).plan = plans[0];
  }
  return problems;
}

std::vector<Problem> on_every_path(const std::vector<qj_format>& formats, std::int64_t k, std::int64_t n) {
  std::vector<Problem> problems;
  for (const qj_format format : formats)
    for (const Problem& problem : on_every_path({.format = format, .k = k, .n = n}, 64)) problems.push_back(problem);
  return problems;
}

std::vector<qj_format> all_formats() {
  std::vector<qj_format> all;
  for (const qj_format_info& format : quantjit::formats()) all.push_back(format.id);
  return all;
}

std::vector<qj_format> some_formats() {
  if (on_gpu() && !is_full()) {
    if (is_emulated()) return {format_id("Q4_K"), format_id("F16")};
    return {format_id("Q4_K"), format_id("Q8_0"), format_id("IQ4_XS"), format_id("F16")};
  }
  return all_formats();
}

}  // namespace qj::test
