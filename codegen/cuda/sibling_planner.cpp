#include "codegen/cuda/sibling_planner.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "codegen/cuda/composition.hpp"
#include "codegen/cuda/tcgen05_family.hpp"
#include "codegen/siblings.hpp"

namespace qj::cuda {
namespace {

constexpr std::array kDecodedTokens{1, 2, 4};

}  // namespace

SiblingPlanner::SiblingPlanner(const Problem& problem, Target target, const Preferences& preferences,
                               std::string_view wanted) {
  for (const Problem& alone : each_alone(problem))
    weights_.push_back({as_stored(alone, target.architecture), target.architecture, target.card, preferences,
                        Tile(*alone.format, alone.k)});
  by_size_.resize(weights_.size());
  std::iota(by_size_.begin(), by_size_.end(), 0);
  std::ranges::stable_sort(by_size_, {}, [&](std::size_t i) { return weights_[i].problem.weight_bytes(); });

  for (const Arithmetic with : {Arithmetic::f16, Arithmetic::int8, Arithmetic::f32})
    for (const int tokens : kDecodedTokens)
      if (auto decode = SharedDecode::fit(weights_, with, tokens); decode && plan_matches(decode->text(), wanted))
        candidates_.push_back(std::move(*decode));
  if (!candidates_.empty()) choose_decodes();

  const auto plan = [&](const Workload& weight, std::string_view words, const Planner* first) {
    return std::make_shared<const Planner>(weight.problem, target, preferences, words, Planner::Sharing{first});
  };
  try {
    planners_.push_back(plan(weights_.front(), wanted, nullptr));
  } catch (const std::invalid_argument&) {
    if (candidates_.empty()) throw;
    return;
  }
  for (const Workload& weight : std::span(weights_).subspan(1))
    planners_.push_back(
        nearest_plan(wanted, [&](std::string_view words) { return plan(weight, words, planners_.front().get()); }));
}

void SiblingPlanner::choose_decodes() {
  const int processors = weights_.front().card.typical_processors;
  for (const int tokens : kDecodedTokens) {
    const SharedDecode& best = *std::ranges::min_element(
        candidates_, {}, [&](const SharedDecode& decode) { return decode.deal(by_size_, tokens, processors).cost; });
    if (std::ranges::count(decodes_, &best) == 0) decodes_.push_back(&best);
  }
}

Division SiblingPlanner::choose(int tokens, int processors) const {
  Division best;
  const bool stages = !planners_.empty();
  if (stages && tokens >= kMostChosenTokens) return best;
  tokens = std::min(tokens, kMostChosenTokens);
  double least = stages ? staged_cost({}, tokens, processors) : std::numeric_limits<double>::infinity();
  for (std::size_t count = stages ? 1 : weights_.size(); count <= weights_.size(); ++count)
    for (int index = 0; index < std::ssize(decodes_); ++index) {
      const auto [shares, decoding] = decodes_[index]->deal(std::span(by_size_).first(count), tokens, processors);
      const double cost = decoding + staged_cost(shares, tokens, processors);
      if (cost >= least) continue;
      least = cost;
      best = {index, shares};
    }
  return best;
}

double SiblingPlanner::staged_cost(const Shares& shares, int tokens, int processors, const Plan* first) const {
  // Each plan's cost has a launch that stages. It takes about as long as one that reduces.
  const double stage_clocks = weights_.front().architecture.has().overlapped_launches ? 2300 : 4000;
  std::set<std::string> forms;
  bool is_realigned = false;
  double cost = 0;
  for (std::size_t i = 0; i < planners_.size(); ++i) {
    if (shares.at(i) > 0) continue;
    const Planner& planner = *planners_[i];
    const Plan& plan =
        i == 0 && first != nullptr ? *first : *planner.options()[planner.best_option(tokens, processors)].plan;
    const Problem& problem = weights_[i].problem;
    cost += plan.cost(tokens, processors);
    if (plan.needs().block_scaled) {
      if (std::exchange(is_realigned, true) && !problem.tiled_input_scales) cost -= kRealignClocks;
    } else if (!forms.insert(stage_program(problem, plan.needs().staging).source).second) {
      cost -= stage_clocks;
    }
  }
  return cost;
}

std::vector<std::string> SiblingPlanner::ranked(std::int64_t tokens, int processors) const {
  const int planned = static_cast<int>(std::min(tokens, kMostPlannedTokens));
  std::multimap<double, std::string> costed;
  for (const SharedDecode& decode : candidates_)
    costed.emplace(decode.deal(by_size_, planned, processors).cost, decode.text());
  for (const Plan* plan : planners_.at(0)->ranked(planned, processors))
    costed.emplace(staged_cost({}, planned, processors, plan), plan->text());
  std::vector<std::string> texts(costed.size());
  std::ranges::transform(costed, texts.begin(), [](const auto& item) { return item.second; });
  return texts;
}

}  // namespace qj::cuda
