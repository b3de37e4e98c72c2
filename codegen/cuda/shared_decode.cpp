#include "codegen/cuda/shared_decode.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

namespace qj::cuda {

std::optional<SharedDecode> SharedDecode::fit(std::span<const Workload> weights, Arithmetic with, int tokens) {
  // All have as many warps as the one that can have fewest.
  int warps = kMostDecodeWarps;
  std::vector<std::unique_ptr<const DecodeLoop>> plans;
  while (plans.size() < weights.size()) {
    const Workload& weight = weights[plans.size()];
    std::unique_ptr<const DecodeLoop> plan = decode_loop(weight, with, tokens, warps);
    for (const Arithmetic finer : {Arithmetic::f16, Arithmetic::f32})
      if (!plan && !plans.empty()) plan = decode_loop(weight, finer, tokens, warps);
    if (!plan) return std::nullopt;
    const int own = plan->kernel_text().threads / gpu::kWarpSize;
    if (std::exchange(warps, own) == own || plans.empty())
      plans.push_back(std::move(plan));
    else
      plans.clear();
  }
  return SharedDecode(weights, std::move(plans));
}

// Loops are in the order of their formats, so that weights in any order and number share a kernel.
SharedDecode::SharedDecode(std::span<const Workload> weights, std::vector<std::unique_ptr<const DecodeLoop>> plans)
    : weights_(weights), plans_(std::move(plans)) {
  std::set<int> formats;
  for (const Workload& weight : weights) formats.insert(weight.problem.format->id);
  for (std::size_t i = 0; i < weights.size(); ++i)
    loops_.at(i) = static_cast<int>(std::distance(formats.begin(), formats.find(weights[i].problem.format->id)));
}

Program SharedDecode::program() const {
  KernelText all = plans_.front()->kernel_text();
  std::string name = "siblings";
  std::string definitions;
  std::string loops;
  for (int loop = 0; loop <= std::ranges::max(loops_); ++loop) {
    const auto weight = static_cast<std::size_t>(std::ranges::find(loops_, loop) - loops_.begin());
    KernelText own = plans_[weight]->kernel_text();
    const std::string space = "of_" + weights_[weight].problem.format->name;
    own.plan +=
        fmt::format("  QJ_DEVICE static void run(const DealtPart& part) {{ {}(part, part.crew); }}\n", own.function);
    definitions +=
        fmt::format("namespace {0} {{\n\n{1}{2}}}  // namespace {0}\n\n", space, own.definitions, plan_struct(own));
    name += "_" + own.name;
    loops += fmt::format(", {}::Plan", space);
    all.shared_bytes = std::max(all.shared_bytes, own.shared_bytes);
  }
  return assemble({.name = name,
                   .header = "decode_siblings.cuh",
                   .definitions = definitions,
                   .plan = "",
                   .function = fmt::format("decode_siblings<Plan{}>", loops),
                   .arguments = "SiblingArguments",
                   .threads = all.threads,
                   .registers = all.registers,
                   .shared_bytes = all.shared_bytes});
}

SharedDecode::Deal SharedDecode::deal(std::span<const std::size_t> chosen, int tokens, int processors) const {
  double weight_clocks = 0;  // memory serves all, whatever their shares
  for (const std::size_t weight : chosen) weight_clocks += weights_[weight].weight_clocks(processors);
  Shares shares{};
  std::array<double, gpu::kMostParts> costs{};
  const auto give = [&](std::size_t weight) {
    costs.at(weight) = plans_[weight]->cost_among(tokens, ++shares.at(weight), weight_clocks);
  };
  std::ranges::for_each(chosen, give);
  for (auto given = std::ssize(chosen); given < processors; ++given)
    give(std::ranges::max_element(costs) - costs.begin());
  return {shares, std::ranges::max(costs)};
}

}  // namespace qj::cuda
