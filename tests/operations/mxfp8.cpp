// MXFP8 as the input and the output of matmuls. References start from the quantized input, and an output must be what
// quantizing a value within the usual bounds would give.
#include <limits>

#include "operations/configured.hpp"
#include "operations/layers.hpp"

namespace qj::test {
namespace {

Problem reading(Problem problem, qj_scale_layout layout) {
  problem.input = QJ_MXFP8, problem.input_scales = layout;
  return problem;
}

Problem writing(Problem problem, qj_scale_layout layout) {
  problem.output = QJ_MXFP8, problem.output_scales = layout;
  return problem;
}

Problem both(const Problem& problem, qj_scale_layout layout) { return reading(writing(problem, layout), layout); }

/// Neither its 11 scales to a row of x nor its 5 to a row of y fill their last tile.
Problem small(const char* format = "Q8_0") { return packed(format, 352, 160); }

Problem mixed(const Problem& plain, const char* up_format) {
  Problem problem = gated(plain, QJ_GEGLU, QJ_MIXED_WEIGHTS);
  problem.up_format = format_id(up_format);
  return problem;
}

void sweep(const std::vector<Prepared>& all) {
  Random random(base_seed());
  LayerSweep walk;
  for (const Prepared& prepared : all)
    walk.run(prepared, {random.between(1, 3), random.between(4, 8), random.between(33, 70), random.between(129, 170)});
}

TEST_CASE("The judge of MXFP8 output refuses a neighbouring code or scale", "[mxfp8]") {
  const auto explains = [](const ScaledBlock& block, double wanted) { return block.nearest(0, wanted) == wanted; };
  CHECK(explains({127, {0x78}}, 260));
  CHECK(!explains({127, {0x77}}, 260));
  CHECK(!explains({127, {0x79}}, 260));
  CHECK(!explains({127, {0xF8}}, 260));
  CHECK(!explains({128, {0x70}}, 260));
  CHECK(explains({128, {0x76}}, 450));
  CHECK(!explains({127, {0x7E}}, 450));
  CHECK(explains({127, {0x7E}}, 446));
  CHECK(!explains({128, {0x76}}, 446));
  CHECK(explains({0, {}}, 0));
  CHECK(!explains({1, {}}, 0));
}

TEST_CASE("MXFP8 input on every path", "[mxfp8][input]") {
  std::vector<Problem> problems{reading(small(), QJ_SCALES_128X4)};
  if (!is_thinned())
    problems.insert(problems.end(), {reading(packed("Q4_K", 1280, 37), QJ_SCALES_LINEAR),
                                     reading(packed("BF16", 96, 70), QJ_SCALES_LINEAR)});
  for (const Prepared& prepared : prepare_paths(problems)) {
    sweep({prepared});
    const Weights weights(prepared);
    const std::int64_t k = prepared.problem.k;

    // A lone value is stored as a code of any binade, subnormals too, and nothing larger hides an error in it.
    Random random(base_seed());
    Activations lone(61 * k);
    for (std::int64_t token = 0; token < 61; ++token)
      lone[token * k + random.between(0, k - 1)] =
          std::ldexp(static_cast<float>(random.between(-7, 7)), static_cast<int>(random.between(-80, 80)));
    expect_right(Trial(weights, {.tokens = 61}, lone));

    // One token has a code that is not finite, and another such a scale.
    Activations x = sample_activations(prepared.problem, 5);
    x[k + 40] = x[3 * k] = std::numeric_limits<float>::quiet_NaN();
    const Trial trial(weights, {.tokens = 5}, x);
    constexpr std::uint8_t kOne = 0x38;
    device().copy(trial.x().data() + 3 * k, &kOne, 1);
    device().copy(trial.x().scales().data() + scale_offset(prepared.problem.input_scales, k / kBlock, 3, 0), &kPoison,
                  1);
    expect_right(trial);
    const std::vector<float> y = trial.y().read().values;
    for (const int token : {1, 3})
      CHECK(std::ranges::none_of(std::span(y).subspan(token * prepared.problem.n, prepared.problem.n),
                                 [](float value) { return std::isfinite(value); }));
  }
}

TEST_CASE("MXFP8 output on every path", "[mxfp8][output]") {
  std::vector<Problem> problems{writing(small(), QJ_SCALES_LINEAR), writing(gated(small()), QJ_SCALES_128X4)};
  if (!is_thinned())
    problems.insert(problems.end(),
                    {writing(packed("Q4_K", 256, on_gpu() && !is_emulated() ? 5024 : 544), QJ_SCALES_128X4),
                     writing(gated(packed("F16", 100, 32), QJ_SWIGLU_CLAMPED, QJ_FUSED_WEIGHT), QJ_SCALES_LINEAR)});
  sweep(prepare_paths(problems));
}

TEST_CASE("MXFP8 in and out with experts, on every path", "[mxfp8][experts]") {
  std::vector<Problem> problems{both(routed(gated(small()), 5, 3), QJ_SCALES_128X4)};
  if (!is_thinned()) problems.push_back(both(routed(small(), 4, 2), QJ_SCALES_LINEAR));
  for (const Prepared& prepared : prepare_paths(problems)) {
    sweep({prepared});
    const Layer layer(prepared);
    expect_right(LayerTrial(layer, {.tokens = 7, .y = Spacing::odd, .biases = 3, .routing = Routing::strays}));
    const LayerTrial nowhere(layer, {.tokens = 3, .biases = 3, .routing = Routing::nowhere});
    expect_right(nowhere);
    const std::vector<ScaledBlock> blocks = nowhere.y().read().blocks;
    CHECK((blocks == std::vector<ScaledBlock>(blocks.size())));
  }
}

TEST_CASE("MXFP8 through unfused gates and sums over slots", "[mxfp8][experts][output]") {
  std::vector<Problem> problems =
      my_share({both(routed(small(), 5, 3, true), QJ_SCALES_128X4), both(mixed(small(), "Q4_0"), QJ_SCALES_LINEAR),
                writing(routed(mixed(small(), "Q4_0"), 4, 2), QJ_SCALES_128X4),
                writing(routed(gated(small()), 4, 2, true), QJ_SCALES_LINEAR)});
  if (is_thinned())
    for (Problem& problem : problems) problem = planned(problem, 9);
  sweep(prepare(problems));
}

TEST_CASE("MXFP8 output of tiles that are split along K", "[mxfp8][output][plans]") {
  const Problem deep = packed("Q4_K", 2304, 96);
  std::vector<Problem> kinds{both(gated(deep), QJ_SCALES_128X4)};
  if (!is_thinned()) kinds.push_back(writing(deep, QJ_SCALES_LINEAR));
  Random random(base_seed());
  std::vector<Problem> problems;
  for (const Problem& problem : kinds) {
    for (const std::string& path : paths_of(my_card(), problem.format, problem.input)) {
      std::vector<std::string> plans = plans_of(problem, path);
      std::erase_if(plans, [](const std::string& plan) {
        return plan.find(" split=") == std::string::npos || plan.find(" split=1 ") != std::string::npos;
      });
      for (int i = 0; !plans.empty() && i < by_effort(1, 3, 12); ++i)
        if (const std::string plan = random.among(plans); falls_to_me(problem, path, i))
          problems.emplace_back(problem).plan = plan;
    }
  }
  sweep(prepare(problems));
}

TEST_CASE("A NaN in a token spoils only its own MXFP8", "[mxfp8][output][range]") {
  for (const Prepared& prepared : prepare_paths({writing(small(), QJ_SCALES_LINEAR)})) {
    const Weights weights(prepared);
    Activations x = sample_activations(prepared.problem, 5);
    for (std::int64_t i = 0; i < std::ssize(x); ++i)
      x[i] *= std::array{1e30F, 1.0F, 1e-25F, 1e9F, 0.0F}.at(i / prepared.problem.k);
    x[prepared.problem.k] = std::numeric_limits<float>::quiet_NaN();
    const Trial trial(weights, {.tokens = 5}, x);
    expect_right(trial);
    ScaledBlock nans;
    nans.codes.fill(0x7F);
    CHECK(trial.y().read().blocks[prepared.problem.n / kBlock] == nans);
  }
}

TEST_CASE("Gated MXFP8 to MXFP8 in buffers with nothing to spare", "[mxfp8][sanitizer]") {
  const Problem problem = both(gated(packed("MXFP8", 96, 96)), QJ_SCALES_LINEAR);
  for (const Prepared& prepared : prepare({planned(problem, 64)})) {
    const Layer layer(prepared);
    for (const int tokens : {1, 16, 67}) expect_right(LayerTrial(layer, {.tokens = tokens, .biases = 3}));
  }
}

TEST_CASE("The down projection reads the gated matmul's MXFP8 as it is", "[mxfp8][order]") {
  const Problem up = both(gated(small("MXFP8")), QJ_SCALES_128X4);
  const Problem down = reading(packed("MXFP8", up.n, 70), QJ_SCALES_128X4);
  for (const bool experts : {false, true}) {
    std::vector<Problem> problems{experts ? routed(up, 5, 3) : up, experts ? routed(down, 5, 3, true) : down};
    if (my_share({problems[0]}).empty()) continue;
    if (is_thinned())
      for (Problem& problem : problems) problem = planned(problem, 9);
    const std::vector<Prepared> prepared = prepare(problems);
    if (prepared.size() != 2) continue;
    const Layer first_layer(prepared[0]);
    const Layer second_layer(prepared[1]);
    for (const int tokens : {1, 9, 131}) {
      const LayerTrial first(first_layer, {.tokens = tokens, .biases = 3});
      if (!expect_right(first)) break;
      LayerTrial second(second_layer, {.tokens = tokens, .per_slot = experts});
      second.reset(first.y().read().values);
      quantjit::MatmulArgs args = second.args();
      args.x = first.y().data(), args.x_scales = first.y().scales().data();

      first.y().poison();
      const Stream stream;
      stream.capture([&] { first.launch(stream.get()), prepared[1].kernel.matmul(args, stream.get()); })();
      INFO(second.describe());
      expect_none(second.faults());
    }
  }
}

TEST_CASE("A short workspace takes scales along with their rows", "[mxfp8][budget]") {
  const Problem plain = packed("Q8_0", 160, 160);
  std::vector<Problem> problems;
  for (const Problem& problem :
       my_share({both(plain, QJ_SCALES_128X4), both(routed(plain, 4, 3), QJ_SCALES_LINEAR),
                 both(routed(plain, 4, 2), QJ_SCALES_128X4), both(routed(plain, 4, 6), QJ_SCALES_128X4)}))
    problems.push_back(planned(problem, 512));
  for (const Prepared& prepared : prepare(problems)) {
    const Layer layer(prepared);
    // Six rows to a token are the first to end on a tile at 64 tokens.
    const bool needs_tiles = prepared.problem.top_k == 6;
    for (const int fitting : {1, 13, 70, 130}) {
      const std::size_t bytes = prepared.kernel.workspace_bytes(fitting);
      const LayerTrial trial(layer, {.tokens = 141, .x = Spacing::odd, .routing = Routing::strays, .per_slot = true});
      INFO(trial.describe() << "\nin " << bytes << " bytes of workspace");
      if (needs_tiles && bytes < prepared.kernel.workspace_bytes(64)) {
        CHECK_THROWS_WITH(
            launch_within(bytes, layer, trial),
            says("at least " + std::to_string(prepared.kernel.workspace_bytes(64)) + " to keep its tiles"));
        continue;
      }
      launch_within(bytes, layer, trial);
      expect_none(trial.faults());
    }
  }
}

}  // namespace
}  // namespace qj::test
