// A matmul keeps within the workspace that it is given, and within what the settings allow.
#include <regex>

#include "operations/configured.hpp"
#include "operations/harness/selection.hpp"
#include "operations/layers.hpp"

namespace qj::test {
namespace {

TEST_CASE("A short workspace is shared out among the tokens, down to the least that the error names", "[budget]") {
  for (const Prepared& prepared : prepare(on_every_path({format_id("Q4_K")}, 256, 20))) {
    const Weights weights(prepared);
    const std::size_t least = least_workspace(weights);
    expect_right_within(least, weights, with_everything(5));
    if (least == 0) continue;
    for (const int fitting : {3, 21, 70})
      expect_right_within(std::max(prepared.kernel.workspace_bytes(fitting) - 1, least), weights, with_everything(70));

    const Trial trial(weights, {.tokens = 5});
    CHECK_THROWS_WITH(launch_within(least - 1, weights, trial), says("at least " + std::to_string(least)));
    CHECK((trial.y().memory().read() == Bytes(trial.y().memory().size(), kPoison)));
  }
}

TEST_CASE("Any budget serves the planner's own choices, and the trace says how", "[budget]") {
  if (!has_turn()) return;
  Configured traced{{"QUANTJIT_TRACE", "1"}};
  const Weights weights(traced.prepare(
      {.format = format_id("Q8_0"), .k = 96, .n = 35, .layout = QJ_PACKED, .input = QJ_BF16, .output = QJ_F16}));
  const auto least = static_cast<std::int64_t>(least_workspace(weights));
  Random random(base_seed());
  for (int round = 0; round < by_effort(4, 20, 200); ++round) {
    const std::int64_t tokens = random.between(2, 300);
    const auto wanted = static_cast<std::int64_t>(weights.prepared().kernel.workspace_bytes(tokens));
    if (wanted == least) continue;
    const std::int64_t bytes = random.between(least, wanted - 1);
    expect_right_within(bytes, weights, with_everything(tokens, kSpacings.at(round % kSpacings.size())));
    const std::string& line = traced.watcher.messages.back();
    CHECK_THAT(line, says("tokens=" + std::to_string(tokens) + ", "));
    CHECK_THAT(line, says(" at a time to fit a workspace of " + std::to_string(bytes) + " bytes") || says("split=1 "));
  }
}

TEST_CASE("A short workspace takes ids, slot weights and the rows of slots along with their tokens", "[budget]") {
  if (!has_turn()) return;
  constexpr int kTokens = 11;
  Problem mixed = gated(packed("Q8_0", 96, 21), QJ_SWIGLU_CLAMPED, QJ_MIXED_WEIGHTS);
  mixed.up_format = format_id("Q4_0");
  Configured traced{{"QUANTJIT_TRACE", "1"}, {"QUANTJIT_PREFILL_MODE", "cublas"}};
  for (const Problem& problem :
       {routed(packed("Q8_0", 96, 21), 4, 3), mixed, routed(mixed, 4, 3), routed(mixed, 4, 3, true)}) {
    const Layer layer(traced.prepare(on_one_kernel(problem, 512)));
    const std::size_t for_four = layer.prepared().kernel.workspace_bytes(4);
    const std::size_t least = least_workspace<LayerTrial>(layer);
    REQUIRE(least > 0);
    for (const std::size_t bytes : {least, for_four}) {
      const bool is_least = bytes == least;
      const LayerTrial trial(layer, {.tokens = kTokens,
                                     .x = Spacing::odd,
                                     .y = Spacing::odd,
                                     .biases = 3,
                                     .multipliers = 3,
                                     .accumulate = is_least,
                                     .routing = Routing::strays,
                                     .per_slot = is_least});
      INFO(trial.describe() << "\nin " << bytes << " bytes of workspace");
      launch_within(bytes, layer, trial);
      expect_none(trial.faults());
      if (!is_least) continue;
      const std::string& line = traced.watcher.messages.back();
      CHECK_THAT(line, says(" at a time to fit"));
      if (!on_gpu()) continue;
      CHECK_THAT(line, says("route mmq, since cuBLAS serves no gated matmul, experts"));
      CHECK((line.find(" and for up ") != std::string::npos) == (problem.activation != QJ_NOT_GATED));
      CHECK(line.ends_with("; then combine") == problem.combine);
    }
  }
}

TEST_CASE("Partial sums are given up before tokens are split", "[budget]") {
  if (!on_gpu()) QJ_SKIP("only GPUs leave partial sums");
  if (!has_turn()) return;
  constexpr int kTokens = 64;
  Configured traced{{"QUANTJIT_TRACE", "1"}};
  Problem problem{.format = format_id("Q4_K"), .k = 8192, .n = 16, .layout = QJ_PACKED};
  // One kernel, with each of its ways to split so long a row.
  for (const std::string& plan : device().plans(problem, kTokens))
    if (problem.plan.empty() && plan.find(" split=") != std::string::npos)
      problem.plan = std::regex_replace(plan, std::regex(" split=\\w+"), "");
  const Weights weights(traced.prepare(problem));
  const quantjit::Kernel& kernel = weights.prepared().kernel;
  REQUIRE_THAT(kernel.plan(kTokens), !says("split=1 "));
  expect_right_within(kernel.workspace_bytes(kTokens) - 1, weights, with_everything(kTokens));
  CHECK_THAT(traced.watcher.messages.back(), says("split=1 ") && !says("at a time"));
}

TEST_CASE("Slices need the whole workspace", "[budget]") {
  if (on_gpu()) QJ_SKIP("only the CPU runs slices");
  for (const Prepared& prepared : prepare({{.format = format_id("Q4_K"), .k = 256, .n = 20}})) {
    const Weights weights(prepared);
    const Trial trial(weights, {.tokens = 9});
    quantjit::MatmulArgs args = trial.args();
    const std::string need = "need " + std::to_string(args.workspace_bytes--);
    CHECK_THROWS_WITH(prepared.kernel.matmul_slice(args, 0, 0, 1), says(need));
  }
}

TEST_CASE("QUANTJIT_INT8=0 keeps every plan within the tighter bound", "[budget][settings]") {
  if (!has_turn()) return;
  const Configured exact{{"QUANTJIT_INT8", "0"}};
  const Problem problem{.format = format_id("Q4_K"), .k = 512, .n = 70, .layout = QJ_PACKED};
  const Weights weights(exact.prepare(problem));
  for (const int tokens : {1, 3, 40}) {
    for (const std::string& plan : exact.opened.plans(problem, tokens)) CHECK_THAT(plan, !says("with=int8"));
    const Trial trial(weights, {.tokens = tokens});
    REQUIRE(trial.error_limit() == 2e-6);
    expect_right(trial);
  }
  Problem forced = problem;
  forced.plan = "with=int8";
  CHECK_THROWS_WITH(exact.prepare(forced), says("with=int8"));
}

}  // namespace
}  // namespace qj::test
