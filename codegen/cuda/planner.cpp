#include "codegen/cuda/planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <stdexcept>

#include "codegen/cuda/tcgen05_family.hpp"

namespace qj::cuda {
namespace {

int planned(std::int64_t tokens) { return static_cast<int>(std::clamp<std::int64_t>(tokens, 1, kMostPlannedTokens)); }

/// The index of the cheapest of `items`, and the first of equals.
template <class Items, class Cost>
int cheapest(const Items& items, Cost cost) {
  std::vector<double> costs(items.size());
  std::ranges::transform(items, costs.begin(), cost);
  return static_cast<int>(std::ranges::min_element(costs) - costs.begin());
}

}  // namespace

Planner::Planner(const Problem& problem, Target target, const Preferences& preferences, std::string_view wanted,
                 std::optional<Sharing> sharing)
    : workload_(new Workload{as_stored(problem, target.architecture), target.architecture, target.card, preferences,
                             Tile(*problem.format, problem.k)}),
      first_(sharing ? sharing->first : nullptr) {
  const bool wants_tcgen05 = plan_matches(wanted, kTcgen05Name);  // NOLINT(readability-suspicious-call-argument)
  if (wants_tcgen05 && !kTcgen05Family.supports(*workload_))
    throw std::invalid_argument(fmt::format(R"(no plan for {} on {} matches "{}"; that family needs {})",
                                            describe(problem), target.architecture.name, wanted, kTcgen05Needs));
  std::vector families{&kDecodeFamily, &kTiledFamily, &kWgmmaFamily};
  if (preferences.checked || wants_tcgen05) families.push_back(&kTcgen05Family);
  for (const Family* family : families)
    if (family->supports(*workload_))
      std::ranges::move(family->candidates(*workload_), std::back_inserter(candidates_));

  if (std::ranges::none_of(candidates_, [](const auto& plan) { return plan->needs().tile_tokens > 0; }))
    throw std::logic_error(fmt::format("no kernel for {} fits {}", describe(problem), target.architecture.name));
  if (sharing) std::erase_if(candidates_, [](const auto& plan) { return plan->needs().tile_tokens == 0; });
  if (!wanted.empty()) {
    const std::string example = candidates_.front()->text();
    std::erase_if(candidates_, [&](const auto& plan) { return !plan_matches(plan->text(), wanted); });
    if (candidates_.empty())
      throw std::invalid_argument(fmt::format(R"(no plan for {} on {} matches "{}"; a plan looks like "{}")",
                                              describe(problem), target.architecture.name, wanted, example));
  }
  const auto tile = [](const auto& plan) { return plan->needs().tile_tokens; };
  const int cap = preferences.max_token_tile;
  if (std::ranges::any_of(candidates_, [&](const auto& plan) { return tile(plan) > 0 && tile(plan) <= cap; }))
    std::erase_if(candidates_, [&](const auto& plan) { return tile(plan) > cap; });
  choose_kernels();
}

std::vector<const Plan*> Planner::ranked(std::int64_t tokens, int processors) const {
  std::vector<std::pair<double, const Plan*>> costed;
  for (const auto& plan : candidates_) costed.emplace_back(plan->cost(planned(tokens), processors), plan.get());
  std::ranges::stable_sort(costed, {}, [](const auto& item) { return item.first; });
  std::vector<const Plan*> plans(costed.size());
  std::ranges::transform(costed, plans.begin(), [](const auto& item) { return item.second; });
  return plans;
}

auto Planner::price(int tokens, int processors) const {
  constexpr double kLastResort = 1000;
  std::optional<Arithmetic> shared;
  if (first_ != nullptr)
    if (const Needs needs = first_->options_[first_->best_option(tokens, processors)].plan->needs();
        !needs.block_scaled)
      shared = needs.staging.with;
  return [=](const Plan& plan) {
    const bool departs = shared && !plan.needs().block_scaled && plan.needs().staging.with != *shared;
    return plan.cost(tokens, processors) * (departs ? kLastResort : 1);
  };
}

int Planner::best_option(std::int64_t tokens, int processors) const {
  const auto price_of = price(planned(tokens), processors);
  return cheapest(options_, [&](const Option& option) { return price_of(*option.plan); });
}

void Planner::choose_kernels() {
  // The commonest token counts come first. Each kernel takes a second to compile, so a later count gets its own only
  // if that gains enough over those already chosen.
  constexpr std::array kTokenCounts{1, 2048, 4096, 512, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 48, 96, 192, 384, 768};
  constexpr double kWorthwhileGain = 1.02;
  const int processors = workload_->card.typical_processors;
  for (const int tokens : kTokenCounts) {
    const auto cost = [price_of = price(tokens, processors)](const auto& plan) { return price_of(*plan); };
    const Plan* const best = candidates_[cheapest(candidates_, cost)].get();
    if (!options_.empty() && cost(options_[best_option(tokens, processors)].plan) <= kWorthwhileGain * cost(best))
      continue;
    add_kernel(*best);
  }

  // A pair of blocks cannot keep to a cap of one. A kernel that needs no workspace takes such launches.
  const auto unstaged = [](const Plan* plan) { return plan->needs().tile_tokens == 0; };
  if (std::ranges::any_of(kernels_, [](const Plan* plan) { return plan->needs().block_scaled; }) &&
      std::ranges::none_of(kernels_, unstaged)) {
    const std::vector<const Plan*> plans = ranked(1, processors);
    if (const auto found = std::ranges::find_if(plans, unstaged); found != plans.end()) add_kernel(**found);
  }
}

void Planner::add_kernel(const Plan& chosen) {
  const std::string name = chosen.kernel_name();
  for (const auto& plan : candidates_)
    if (plan->kernel_name() == name) options_.push_back({plan.get(), static_cast<int>(kernels_.size())});
  kernels_.push_back(&chosen);
}

}  // namespace qj::cuda
