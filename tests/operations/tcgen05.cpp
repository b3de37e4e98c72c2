// The tcgen05 family, asked for by name, and the verdict that it needs to be chosen.
#include <limits>

#include "operations/configured.hpp"
#include "operations/harness/errors.hpp"
#include "operations/harness/siblings.hpp"
#include "operations/layers.hpp"
#include "support/scratch.hpp"

namespace qj::test {
namespace {

constexpr const char* kFamily = "tcgen05";

Problem scaled(std::int64_t k, std::int64_t n, qj_type output = QJ_F32, qj_layout layout = QJ_UNPACKED) {
  Problem problem{.format = QJ_FORMAT_MXFP8, .k = k, .n = n, .layout = layout, .input = QJ_MXFP8, .output = output};
  problem.weight_scales = problem.input_scales = problem.output_scales = QJ_SCALES_128X4;
  problem.plan = kFamily;
  return problem;
}

Problem linear(Problem problem) {
  problem.input_scales = problem.output_scales = QJ_SCALES_LINEAR;
  return problem;
}

Problem unnamed(Problem problem) {
  problem.plan.clear();
  return problem;
}

bool has_family() {
  return std::ranges::count(std::array{"sm_100a", "sm_103a", "sm_110a"}, std::string(device().info().target)) > 0;
}

bool is_family(const std::string& plan) { return plan.starts_with(kFamily); }

TEST_CASE("tcgen05: a first matmul", "[tcgen05]") {
  if (!has_family()) return;
  // One pair takes four tiles, in more stages than its ring has.
  for (const Prepared& prepared : prepare({gated(scaled(256, 256))}))
    expect_right(LayerTrial(Layer(prepared), {.tokens = 300, .max_blocks = 2}));
}

TEST_CASE("tcgen05: siblings, one of which it cannot serve", "[tcgen05]") {
  if (!has_family()) return;
  Problem problem = linear(scaled(256, 512));
  problem.siblings = {{format_id("Q8_0"), 40}, {QJ_FORMAT_MXFP8, 256}};
  for (const Prepared& prepared : prepare({problem})) {
    const Siblings siblings(prepared);
    expect_right(SiblingTrial(siblings, with_everything(140)));
  }
}

TEST_CASE("tcgen05: every kernel, kind of weights and launch argument", "[tcgen05]") {
  if (!has_family()) return;
  const std::vector<Problem> problems{scaled(128, 256),
                                      linear(scaled(896, 512, QJ_F16, QJ_PACKED)),
                                      scaled(384, 768, QJ_BF16),
                                      linear(scaled(256, 512, QJ_MXFP8)),
                                      linear(gated(scaled(384, 256), QJ_GEGLU, QJ_FUSED_WEIGHT)),
                                      gated(scaled(128, 512, QJ_F16), QJ_SWIGLU_CLAMPED),
                                      gated(scaled(256, 256, QJ_BF16, QJ_PACKED), QJ_SWIGLU),
                                      gated(scaled(896, 256, QJ_MXFP8, QJ_PACKED), QJ_SWIGLU_CLAMPED, QJ_FUSED_WEIGHT)};
  Random random(base_seed());
  for (std::size_t turn = 0; const Prepared& prepared : prepare(problems)) {
    const Layer layer(prepared, kScales.at(turn % kScales.size()));
    // Within a warp; one block's; just into the second's; an odd number of tiles; whole pairs.
    for (const std::int64_t tokens : {random.between(1, 31), random.between(32, 128), random.between(129, 160),
                                      random.between(257, 384), std::int64_t{512}}) {
      ++turn;
      expect_right(LayerTrial(layer, {.tokens = tokens,
                                      .x = kSpacings.at(turn % 4),
                                      .y = kSpacings.at(turn / 2 % 4),
                                      .biases = static_cast<unsigned>(random.between(0, 3)),
                                      .multipliers = static_cast<unsigned>(random.between(0, 3)),
                                      .accumulate = turn % 3 == 0,
                                      .constant_weights = random.between(0, 1) == 1,
                                      .max_blocks = random.among(std::array{0, 2, 3, 5}),
                                      .clamp = qj_clamp{0.75F, 3, -0.25F}}));
    }
  }
}

TEST_CASE("tcgen05: tiles go in groups of tokens once the weights outgrow L2", "[tcgen05]") {
  if (!has_family()) return;
  constexpr std::int64_t kK = 2048;
  const auto rows = static_cast<std::int64_t>(device().info().cache_bytes / 2 / kK / 256 + 1) * 256;
  for (const Prepared& prepared : prepare({scaled(kK, rows, QJ_BF16)}))
    expect_right(Trial(Weights(prepared), {.tokens = by_effort(260, 8600, 8600), .constant_weights = true}));
}

TEST_CASE("tcgen05: what is not finite stays in its own token", "[tcgen05]") {
  if (!has_family()) return;
  for (const Prepared& prepared : prepare({scaled(256, 256)})) {
    Activations x = sample_activations(prepared.problem, 5);
    x[prepared.problem.k + 40] = std::numeric_limits<float>::quiet_NaN();
    const Weights weights(prepared);
    const Trial trial(weights, {.tokens = 5}, x);
    expect_right(trial);
    CHECK(std::isnan(trial.y().read().values[prepared.problem.n]));
  }
}

TEST_CASE("tcgen05: a short workspace gives parts that start inside tiles of scales", "[tcgen05]") {
  if (!has_family()) return;
  for (const Prepared& prepared : prepare({scaled(256, 256, QJ_MXFP8)})) {
    const Weights weights(prepared);
    for (const int at_once : {8, 32, 130})
      expect_right_within(prepared.kernel.workspace_bytes(at_once), weights, {.tokens = 141, .bias = true});
  }
}

TEST_CASE("tcgen05: it overlaps the kernels that write its input and its weights", "[tcgen05]") {
  if (!has_family()) return;
  for (const bool tiled : {true, false}) {
    std::vector<Problem> problems{gated(scaled(128, 256, QJ_MXFP8)), scaled(256, 256)};
    if (!tiled) std::ranges::transform(problems, problems.begin(), linear);
    const std::vector<Prepared> prepared = prepare(problems);
    REQUIRE(prepared.size() == 2);
    const Layer first_layer(prepared[0]);
    const Layer second_layer(prepared[1]);
    const LayerTrial first(first_layer, {.tokens = 256, .constant_weights = true});
    REQUIRE(expect_right(first));
    const std::vector<float> hidden = first.y().read().values;

    LayerTrial second(second_layer, {.tokens = 256, .constant_weights = true});
    second.reset(hidden);
    quantjit::MatmulArgs args = second.args();
    args.x = first.y().data(), args.x_scales = first.y().scales().data();
    const auto chain = [&] {
      first.y().poison();
      const Stream stream;
      stream.capture([&] { first.launch(stream.get()), prepared[1].kernel.matmul(args, stream.get()); })();
    };
    chain();
    expect_none(second.faults());
    if (!tiled) continue;

    // The first's result is a square matrix of MXFP8, so it can be weights too.
    args.weights = args.x, args.weight_scales = args.x_scales, args.flags = 0;
    chain();
    const std::vector<float> squares = second.y().read().values;
    for (const std::size_t row : {0, 130, 255}) {
      const auto values = std::span(hidden).subspan(row * 256, 256);
      CHECK(std::abs(squares[row * 257] - dot(values, values)) <= 1e-4 * dot(values, values));
    }
  }
}

TEST_CASE("tcgen05: other problems go to the other families", "[tcgen05]") {
  if (!has_family()) return;
  Problem linear_weights = scaled(256, 256);
  linear_weights.weight_scales = QJ_SCALES_LINEAR;
  Problem halves = scaled(256, 256);
  halves.input = QJ_F16;
  const auto served = [](const Problem& problem) {
    return std::ranges::any_of(quantjit::Library().plans(device().info().target, problem, 4096), is_family);
  };
  CHECK(served(scaled(256, 256)));
  for (const Problem& problem : {scaled(288, 256), scaled(256, 384), gated(scaled(256, 128)),
                                 routed(scaled(256, 256), 4, 2), linear_weights, halves})
    CHECK(!served(problem));
}

TEST_CASE("tcgen05: naming it warns without a pass, and the setting cannot name it after a failure", "[tcgen05]") {
  if (!has_family()) return;
  const ScratchFolder folder;
  const auto warnings = [](const Configured& of, const char* words) {
    return std::ranges::count_if(of.watcher.messages,
                                 [&](const std::string& text) { return text.find(words) != std::string::npos; });
  };
  const Problem problem = scaled(128, 256);
  for (const qj_verdict verdict : {QJ_UNCHECKED, QJ_PASSED, QJ_FAILED}) {
    INFO("verdict " << verdict);
    const Configured own{{"QUANTJIT_CACHE_DIR", folder.path()}};
    if (verdict != QJ_UNCHECKED) quantjit::check(qj_record_verdict(own.opened.get(), kFamily, verdict));
    for (const std::int64_t n : {256, 512}) CHECK(is_family(own.prepare(scaled(128, n)).kernel.plan(1)));
    CHECK(warnings(own, "runs it, though it has not passed") == (verdict == QJ_UNCHECKED ? 1 : 0));
    CHECK(warnings(own, "runs it, though it failed") == (verdict == QJ_FAILED ? 1 : 0));

    const Configured set{{"QUANTJIT_CACHE_DIR", folder.path()}, {"QUANTJIT_PLAN", kFamily}};
    CHECK(is_family(set.prepare(unnamed(problem)).kernel.plan(1)) == (verdict != QJ_FAILED));
    CHECK(warnings(set, "runs it, though") == (verdict == QJ_UNCHECKED ? 1 : 0));
    CHECK(warnings(set, "QUANTJIT_PLAN names tcgen05, which failed") == (verdict == QJ_FAILED ? 1 : 0));
  }
}

TEST_CASE("tcgen05: it is chosen only while the latest verdict is a pass", "[tcgen05]") {
  if (!has_family()) return;
  const ScratchFolder folder;
  const Configured own{{"QUANTJIT_CACHE_DIR", folder.path()}};
  const auto verdict = [&](const char* family) {
    qj_verdict found{};
    quantjit::check(qj_family_verdict(own.opened.get(), family, &found));
    return found;
  };
  const auto is_best = [&] { return is_family(own.opened.plans(scaled(4096, 4096), 4096).front()); };
  CHECK(verdict("mma") == QJ_NO_CHECK);
  CHECK(qj_record_verdict(own.opened.get(), "mma", QJ_PASSED) == QJ_INVALID_ARGUMENT);
  CHECK(qj_record_verdict(own.opened.get(), kFamily, QJ_UNCHECKED) == QJ_INVALID_ARGUMENT);
  CHECK(verdict(kFamily) == QJ_UNCHECKED);
  CHECK(!is_best());
  for (const qj_verdict latest : {QJ_PASSED, QJ_FAILED, QJ_PASSED}) {
    quantjit::check(qj_record_verdict(own.opened.get(), kFamily, latest));
    CHECK(verdict(kFamily) == latest);
    CHECK(is_best() == (latest == QJ_PASSED));
  }

  // It cannot do with less than a pair of blocks, so another family takes that cap.
  const Configured traced{{"QUANTJIT_CACHE_DIR", folder.path()}, {"QUANTJIT_TRACE", "1"}};
  const Prepared prepared = traced.prepare(unnamed(scaled(1024, 256)));
  const Weights weights(prepared);
  for (const int cap : {2, 1}) {
    expect_right(Trial(weights, {.tokens = 130, .max_blocks = cap}));
    CHECK_THAT(traced.watcher.messages.back(), says(cap == 1 ? ": decode " : ": tcgen05 "));
  }
}

}  // namespace
}  // namespace qj::test
