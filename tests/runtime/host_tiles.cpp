// The AMX level. Any x86 machine plans and compiles it; only one with AMX runs it.
#ifdef __x86_64__

#include <algorithm>
#include <bit>
#include <cmath>

#include "codegen/reference.hpp"
#include "codegen/sample.hpp"
#include "host_levels.hpp"
#include "support/catch.hpp"

namespace qj::host {
namespace {

constexpr std::string_view kTiles = "host-tiles rows=64 tokens=32 with=rounded-bf16";

/// One whole step and a tail, where the format allows one. Every other problem has experts.
std::vector<Problem> every_quantized_format() {
  std::vector<Problem> problems;
  for (const Format& format : formats()) {
    if (std::holds_alternative<Float>(format.code)) continue;
    const int experts = static_cast<int>(problems.size() % 2);
    problems.push_back(
        {.format = &format, .k = 256 + format.block_weights, .n = 70, .experts = experts, .top_k = experts});
  }
  return problems;
}

}  // namespace

TEST_CASE("Tiles compile for every quantized format", "[host][tiles]") {
  const auto toolchain = open_toolchain(library_for("cpu"), "amx");
  const Target target = find_target("amx").value_or(Target{});
  for (const Problem& problem : every_quantized_format()) {
    INFO(describe(problem));
    const Plan plan = choose_plan(problem, *target.isa, 512, {}, "");
    REQUIRE(plan.text() == kTiles);
    const Recipe recipe = make_recipe(target, multiply_program(problem, *target.isa, plan));
    const std::string object = recipe.compile(recipe.source);
    // The encodings of tilerelease, and of sttilecfg and ldtilecfg on the stack, which keep the caller's configuration.
    for (const char* code : {"\xC4\xE2\x78\x49\xC0", "\xC4\xE2\x79\x49\x84\x24", "\xC4\xE2\x78\x49\x84\x24"})
      CHECK(object.find(code) != std::string::npos);
  }
  // Prewarming covers the plans of every token count.
  std::vector<std::string> names;
  for (const Recipe& recipe : toolchain->recipes({{Operation::matmul, find_format("Q4_K"), 256, 64}}))
    names.push_back(recipe.name.substr(0, recipe.name.find('_')));
  CHECK(names == std::vector<std::string>{"epilogue", "activations", "stream", "panel", "activations", "tiles"});
}

TEST_CASE("Tiles are chosen for many tokens of a quantized format, if rounding is allowed", "[host][tiles]") {
  const auto toolchain = open_toolchain(library_for("cpu"), "amx");
  const auto rank = [&](const Request& request, std::int64_t tokens) {
    const std::vector<std::string> plans = toolchain->plans(request, tokens);
    const auto found = std::ranges::find(plans, kTiles);
    return found == plans.end() ? -1 : found - plans.begin();
  };
  const Problem problem{Operation::matmul, find_format("Q4_K"), 256, 64};
  CHECK(rank({problem}, 64) == 0);
  CHECK(rank({problem}, 16) == 2);
  CHECK(rank({{Operation::matmul, problem.format, 256, 8}}, 512) == 2);
  CHECK(rank({{.format = problem.format, .k = 256, .n = 64, .experts = 64, .top_k = 2}}, 512) == 2);
  CHECK(rank({{Operation::matmul, find_format("BF16"), 256, 64}}, 512) == -1);
  Request exact{problem};
  exact.preferences.int8 = false;
  CHECK(rank(exact, 512) == -1);
}

// Token t has a one at place t, so the results are the weights.
TEST_CASE("Tiles round each weight to a neighbour in bf16, without bias", "[host][tiles]") {
  const auto device = every_level().back();
  if (!has_tiles(*device)) return;
  double errors = 0;
  double sizes = 0;
  for (const Problem& problem : every_quantized_format()) {
    INFO(describe(problem));
    const auto [k, n] = std::pair{problem.k, problem.n};
    Bytes weights(problem.weight_bytes());
    sample_weights(*problem.format, 1, k * n, weights.data());
    std::vector<float> exact(k * n);
    reference_decode(*problem.format, weights.data(), k * n, exact.data());
    std::vector<float> x(k * k);
    for (std::int64_t t = 0; t < k; ++t) x[t * k + t] = 1;
    const std::vector<std::int32_t> ids(k);
    std::vector<float> y(k * n, NAN);
    run_matmul(*prepare(*device, {problem}), {.weights = weights.data(),
                                              .x = x.data(),
                                              .y = y.data(),
                                              .tokens = k,
                                              .x_stride = k,
                                              .y_stride = n,
                                              .ids = ids.data()});
    int wrong = 0;
    for (std::int64_t i = 0; i < k * n; ++i) {
      const float got = y[i % k * n + i / k];
      const bool is_held = (std::bit_cast<std::uint32_t>(exact[i]) & 0xFFFF) == 0;
      const double allowed = is_held && !problem.format->minimum ? 0 : weight_rounding(kTiles) * std::abs(exact[i]);
      // A minimum may cancel most of a weight, but not the error of f32.
      wrong += !(std::abs(got - exact[i]) <= allowed + (problem.format->minimum ? 0x1p-22 : 0));
      errors += std::abs(got) - std::abs(exact[i]);
      sizes += std::abs(exact[i]);
    }
    CHECK(wrong == 0);
  }
  CHECK(std::abs(errors / sizes) < 0x1p-12);  // cutting alone would lose 11 times this
}

}  // namespace qj::host

#endif
