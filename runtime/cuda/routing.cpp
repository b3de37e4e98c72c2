#include "runtime/cuda/routing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace qj::cuda {
namespace {

/// The route costs memory and a slow start, and both costs are estimates, so it must win clearly.
constexpr double kWorthwhileGain = 1.1;
constexpr const char* kPlainOnly = "cuBLAS serves no gated matmul, experts, siblings, or MXFP8 input or output";

}  // namespace

Routing::Routing(const Request& request, Target target, const Planner* planner)
    : plan_(request.problem, target),
      rules_(request.prefill),
      is_named_(names_cublas(request)),
      serves_(!request.problem.gated() && request.problem.experts == 0 && request.problem.siblings.empty() &&
              !request.problem.scaled_input() && !request.problem.scaled_output()),
      cap_bytes_(static_cast<std::size_t>(rules_.max_scratch_mib) << 20) {
  if (!serves_) {
    if (is_named_)
      throw std::invalid_argument(
          fmt::format(R"(no plan for {} matches "{}": {})", describe(request.problem), request.plan, kPlainOnly));
  } else if (!plan_matches(plan_.text(), request.plan)) {
    if (is_named_)
      throw std::invalid_argument(fmt::format(R"(no plan for {} on {} matches "{}"; cuBLAS's is "{}")",
                                              describe(request.problem), target.architecture.name, request.plan,
                                              plan_.text()));
    why_not_ = "the plan names it";
  } else if (plan_.least_bytes() > cap_bytes_) {
    if (is_demanded())
      throw std::invalid_argument(
          fmt::format("QUANTJIT_PREFILL_MAX_SCRATCH_MIB is {}, and the cuBLAS route needs at least {} for {}",
                      rules_.max_scratch_mib, ceil_div(plan_.least_bytes(), 1 << 20), describe(request.problem)));
    why_not_ = "one row exceeds QUANTJIT_PREFILL_MAX_SCRATCH_MIB";
  } else if (is_demanded()) {
    first_tokens_ = is_named_ ? 1 : rules_.min_batch;
  } else if (rules_.prefill_mode == PrefillMode::automatic) {
    compare_costs(*planner);
  }
}

// The route decodes each weight once, however many tokens there are, so it wins from some count on, or never.
void Routing::compare_costs(const Planner& planner) {
  constexpr std::int64_t kStep = 256;  // a whole number of every plan's tiles
  const int processors = planner.workload().card.typical_processors;
  const auto fused_clocks_per_token = [&](std::int64_t tokens) {
    const int planned = static_cast<int>(std::min(tokens, kMostPlannedTokens));
    return planner.options()[planner.best_option(planned, processors)].plan->cost(planned, processors) / planned;
  };
  fused_clocks_per_token_ = fused_clocks_per_token(kMostPlannedTokens);
  for (std::int64_t tokens = std::max<std::int64_t>(kMostPlannedTokens, rules_.min_batch);;) {
    const double fused = fused_clocks_per_token(tokens) * static_cast<double>(tokens);
    if (kWorthwhileGain * plan_.cost(tokens, workspace_bytes(tokens)) > fused) return;
    first_tokens_ = tokens;
    if (tokens == rules_.min_batch) return;
    tokens = std::max<std::int64_t>(tokens * 3 / 4 / kStep * kStep, rules_.min_batch);
  }
}

void Routing::do_without_cublas() {
  first_tokens_ = kNever;
  why_not_ = "there is no usable cuBLAS";
}

std::size_t Routing::workspace_bytes(std::int64_t tokens) const {
  return std::min(plan_.most_bytes(tokens), cap_bytes_);
}

Panels Routing::panels(const qj_matmul_args& args) const {
  return plan_.panels(args.tokens, std::min(args.workspace_bytes, workspace_bytes(args.tokens)));
}

Routing::Choice Routing::choose(const qj_matmul_args& args) const {
  if (!serves_) return {false, kPlainOnly};
  if (!is_named_) {
    if (rules_.prefill_mode == PrefillMode::mmq) return {false, "QUANTJIT_PREFILL_MODE is mmq"};
    if (args.tokens < rules_.min_batch) return {false, "there are fewer tokens than QUANTJIT_PREFILL_MIN_BATCH"};
    if (args.tokens < first_tokens_) return {false, why_not_};
  }
  if (args.workspace_bytes < plan_.least_bytes()) return {false, "the workspace is too small for cuBLAS"};
  if (is_demanded()) return {true, is_named_ ? "the plan names it" : "QUANTJIT_PREFILL_MODE is cublas"};
  if (args.max_blocks > 0) return {false, "cuBLAS's grids cannot be capped"};
  if (args.workspace_bytes < workspace_bytes(args.tokens) &&
      plan_.cost(args.tokens, args.workspace_bytes) > fused_clocks_per_token_ * static_cast<double>(args.tokens))
    return {false, "the cost model finds it faster in this workspace"};
  return {true, "the cost model finds it faster"};
}

}  // namespace qj::cuda
