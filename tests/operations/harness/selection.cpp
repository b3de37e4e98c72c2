#include "operations/harness/selection.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>
#include <tuple>

namespace qj::test {
namespace {

/// Which levels have met.
class Meetings {
 public:
  explicit Meetings(const std::vector<Choice>& choices) : factors_(choices.front().size()) {
    for (const Choice& choice : choices) levels_ = std::max<std::size_t>(levels_, std::ranges::max(choice) + 1);
    met_.resize(factors_ * levels_ * factors_ * levels_);
  }

  [[nodiscard]] std::size_t pairs() const { return factors_ * (factors_ - 1) / 2; }

  [[nodiscard]] std::size_t count_new(const Choice& choice) const {
    std::size_t count = 0;
    for_each_pair(choice, [&](std::size_t pair) { count += 1 - met_[pair]; });
    return count;
  }

  void add(const Choice& choice) {
    for_each_pair(choice, [&](std::size_t pair) { met_[pair] = 1; });
  }

 private:
  template <class Visit>
  void for_each_pair(const Choice& choice, const Visit& visit) const {
    for (std::size_t a = 0; a < factors_; ++a)
      for (std::size_t b = 0; b < a; ++b) visit(((a * levels_ + choice[a]) * factors_ + b) * levels_ + choice[b]);
  }

  std::size_t factors_;
  std::size_t levels_ = 0;
  std::vector<std::uint8_t> met_;
};

std::string path_of(const std::string& plan) {
  std::istringstream words(plan);
  std::string path;
  for (std::string word; words >> word;)
    if (path.empty() || word.starts_with("with=")) path += (path.empty() ? "" : " ") + word;
  return path;
}

/// A GPU's planner ranks all its plans at any token count, and the CPU's those that suit the count.
std::vector<std::string> all_plans(const quantjit::Device& card, const Problem& problem, std::int64_t tokens) {
  std::vector<std::int64_t> counts{tokens};
  if (!on_gpu()) counts.insert(counts.end(), {1, 2, 4, 8, 16, 32, 64, 128, 256, 2048});
  std::ranges::stable_sort(counts, {}, [&](std::int64_t count) { return std::abs(count - tokens); });
  std::vector<std::string> plans;
  std::set<std::string> seen;
  for (const std::int64_t count : counts)
    for (const std::string& plan : card.plans(problem, count))
      if (seen.insert(plan).second) plans.push_back(plan);
  return plans;
}

bool has(const std::vector<std::string>& paths, const std::string& path) { return std::ranges::count(paths, path) > 0; }

/// The same in every process of a run.
std::size_t lot_of(const Problem& problem, const std::string& path) {
  return std::hash<std::string>{}(fmt::format("{} {} {}", describe(problem), path, base_seed()));
}

void add_on_path(std::vector<Problem>& problems, Problem problem, const std::string& path, std::int64_t tokens,
                 std::vector<qj_layout> layouts) {
  if (on_gpu() && !is_full() && !is_narrowed()) layouts = {layouts[lot_of(problem, path) / 1000 % layouts.size()]};
  for (const qj_layout layout : layouts) {
    problem.layout = layout;
    if (falls_to_me(problem, path)) problems.emplace_back(problem).plan = plans_of(problem, path, tokens).front();
  }
}

}  // namespace

std::vector<Choice> every_choice(const std::vector<int>& levels) {
  std::vector<Choice> choices{{}};
  for (const int count : levels) {
    std::vector<Choice> longer;
    for (const Choice& choice : choices)
      for (int level = 0; level < count; ++level) longer.emplace_back(choice).push_back(level);
    choices = std::move(longer);
  }
  return choices;
}

std::vector<Choice> pairwise_among(std::vector<Choice> candidates, int leading) {
  Random random(base_seed());
  for (std::int64_t i = 1; i < std::ssize(candidates); ++i) std::swap(candidates[i], candidates[random.between(0, i)]);

  std::vector<Choice> chosen;
  Meetings meetings(candidates);
  std::set<Choice> beginnings;
  for (const Choice& choice : candidates)
    if (leading > 0 && beginnings.emplace(choice.begin(), choice.begin() + leading).second)
      meetings.add(chosen.emplace_back(choice));
  // Greedy: first those that are new in every pair, then in all but one, and so on.
  for (std::size_t wanted = meetings.pairs(); wanted > 0; --wanted)
    for (const Choice& choice : candidates)
      if (meetings.count_new(choice) >= wanted) meetings.add(chosen.emplace_back(choice));
  return chosen;
}

std::vector<Choice> pairwise(const std::vector<int>& levels) { return pairwise_among(every_choice(levels)); }

const std::vector<std::string>& paths_of(std::size_t card, qj_format format, qj_type input) {
  // Every quantized format must have every path that one has, but for MXFP8, whose codes do not fit int8.
  if (quantjit::format_by_id(format).block_weights > 1 && format != QJ_FORMAT_MXFP8) format = format_id("Q4_K");
  static std::map<std::tuple<std::size_t, qj_format, qj_type>, std::vector<std::string>> known;
  std::vector<std::string>& paths = known[{card, format, input}];
  if (paths.empty()) {
    std::set<std::string> distinct;
    for (const std::string& plan : all_plans(cards()[card], {QJ_MATMUL, format, 1024, 256, QJ_PACKED, input}, 1))
      distinct.insert(path_of(plan));
    paths.assign(distinct.begin(), distinct.end());
  }
  return paths;
}

std::vector<std::string> plans_of(const Problem& problem, const std::string& path, std::int64_t tokens) {
  std::vector<std::string> plans = all_plans(device(), problem, tokens);
  std::erase_if(plans, [&](const std::string& plan) { return path_of(plan) != path; });
  if (plans.empty()) throw std::logic_error(fmt::format("{}has no plan on the path '{}'", describe(problem), path));
  return plans;
}

bool falls_to_me(const Problem& problem, const std::string& path, std::size_t variant) {
  std::vector<std::size_t> able;
  for (std::size_t card = 0; card < cards().size(); ++card)
    if (has(paths_of(card, problem.format, problem.input), path)) able.push_back(card);
  return able.at((lot_of(problem, path) + variant) % able.size()) == my_card();
}

std::vector<Problem> my_share(std::vector<Problem> problems) {
  std::erase_if(problems, [](const Problem& problem) { return lot_of(problem, "") % cards().size() != my_card(); });
  return problems;
}

std::vector<Problem> on_every_path(const Problem& problem, std::int64_t tokens, const std::vector<qj_layout>& layouts) {
  std::vector<Problem> problems;
  for (const std::string& path : paths_of(my_card(), problem.format, problem.input))
    add_on_path(problems, problem, path, tokens, layouts);
  return problems;
}

std::vector<Problem> on_every_path(const std::vector<qj_format>& formats, std::int64_t k, std::int64_t n,
                                   const std::vector<qj_layout>& layouts) {
  constexpr std::int64_t kTokens = 64;
  std::vector<Problem> problems;
  for (const qj_format format : formats) {
    const std::vector<std::string>& usual = paths_of(my_card(), format, QJ_F32);
    for (const std::string& path : usual)
      add_on_path(problems, {.format = format, .k = k, .n = n}, path, kTokens, layouts);
    for (const std::string& path : paths_of(my_card(), format, QJ_BF16))
      if (!has(usual, path))
        add_on_path(problems, {.format = format, .k = k, .n = n, .input = QJ_BF16}, path, kTokens, layouts);
  }
  return problems;
}

std::vector<qj_format> all_formats() {
  std::vector<qj_format> all;
  for (const qj_format_info& format : quantjit::formats()) all.push_back(format.id);
  return all;
}

std::vector<qj_format> some_formats() {
  if (!on_gpu() && is_full()) return all_formats();
  constexpr std::array kNames{"Q4_K", "BF16", "Q8_0", "IQ2_XS", "NVFP4", "F16", "MXFP4", "TQ1_0", "Q3_K", "F32"};
  std::vector<qj_format> formats(by_effort<std::size_t>(2, on_gpu() ? 5 : kNames.size(), kNames.size()));
  for (std::size_t i = 0; i < formats.size(); ++i) formats[i] = format_id(kNames.at(i));
  return formats;
}

}  // namespace qj::test
