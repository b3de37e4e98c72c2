// What gated matmuls and experts share: every format and plan, in every combination of the two.
#include "operations/layers.hpp"

#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "operations/harness/types.hpp"

namespace qj::test {
namespace {

struct Shape {
  std::int64_t k, n;
};

/// K is rounded up to whole blocks. Only the last fused weight has its up half start on a tile.
constexpr std::array<Shape, 5> kShapes{{{1, 33}, {576, 1}, {1440, 70}, {331, 136}, {704, 48}}};

/// Experts, and top_k.
constexpr std::array<std::pair<int, int>, 5> kMixtures{{{1, 1}, {3, 2}, {8, 1}, {8, 4}, {37, 6}}};

enum Factor : std::uint8_t { kFormat, kPath, kLayout, kWeights, kMixture, kCard, kInput, kOutput, kShape };

/// Paths are numbered as first met. Weights are 0 if not gated; the mixture is 0 without experts, and 2 to combine.
std::vector<Choice> possible_layers(std::vector<std::string>& paths) {
  const std::vector<qj_format> formats = all_formats();
  Random random(base_seed());
  std::vector<Choice> choices;
  for (const Choice& first :
       every_choice({static_cast<int>(formats.size()), static_cast<int>(cards().size()), kMatmulTypes.size()})) {
    for (const std::string& name : paths_of(first[1], formats[first[0]], kMatmulTypes.at(first[2]))) {
      const auto path = static_cast<int>(std::ranges::find(paths, name) - paths.begin());
      if (path == std::ssize(paths)) paths.push_back(name);
      for (const Choice& rest : every_choice({2, 4, 3}))
        if (rest[1] + rest[2] > 0)
          choices.push_back({first[0], path, rest[0], rest[1], rest[2], first[1], first[2],
                             static_cast<int>(random.between(0, kMatmulTypes.size() - 1)),
                             static_cast<int>(random.between(0, kShapes.size() - 1))});
    }
  }
  return choices;
}

/// One for each format, which also has each level of every other factor.
std::vector<Choice> each_level_once(const std::vector<Choice>& choices) {
  std::set<std::pair<std::size_t, int>> seen;
  std::vector<Choice> kept;
  for (std::size_t wanted = choices.front().size(); wanted > 0; --wanted) {
    for (const Choice& choice : choices) {
      std::size_t fresh = 0;
      for (std::size_t i = 0; i < choice.size(); ++i) fresh += 1 - seen.count({i, choice[i]});
      if (fresh < wanted) continue;
      kept.push_back(choice);
      for (std::size_t i = 0; i < choice.size(); ++i) seen.emplace(i, choice[i]);
    }
  }
  return kept;
}

/// A GPU refuses unpacked experts that do not each start on 16 bytes.
bool is_served(const Problem& problem) {
  return !on_gpu() || problem.layout == QJ_PACKED || problem.experts == 0 ||
         std::ranges::all_of(std::array{packing_of(problem), packing_of(problem, true)}, [](const Problem& one) {
           return quantjit::weight_bytes(one.format, one.k * one.n) % QJ_ALIGNMENT == 0;
         });
}

Problem layer_of(const Choice& choice, Random& random) {
  Problem problem{.format = all_formats()[choice[kFormat]],
                  .n = kShapes.at(choice[kShape]).n,
                  .layout = kLayouts[choice[kLayout]],
                  .input = kMatmulTypes.at(choice[kInput]),
                  .output = kMatmulTypes.at(choice[kOutput])};
  if (choice[kWeights] > 0)
    problem = gated(problem, random.among(kActivations), static_cast<qj_gated_weights>(choice[kWeights] - 1));
  if (problem.gated_weights == QJ_MIXED_WEIGHTS) problem.up_format = random.among(all_formats());
  if (choice[kMixture] > 0) {
    const auto [experts, top_k] = random.among(kMixtures);
    problem = routed(problem, experts, top_k, choice[kMixture] == 2);
  }
  const std::int64_t block = std::max(quantjit::format_by_id(problem.format).block_weights,
                                      quantjit::format_by_id(packing_of(problem, true).format).block_weights);
  problem.k = (kShapes.at(choice[kShape]).k + block - 1) / block * block;
  problem = fitted_to_types(problem, random);
  while (!is_served(problem)) ++problem.n;
  return in_some_order(problem);
}

TEST_CASE("Every format, path, layout, card, shape and type, gated or with experts", "[gated][experts][formats]") {
  std::vector<std::string> paths;
  std::vector<Choice> choices = pairwise_among(possible_layers(paths), is_full() ? kCard : 0);
  // The CPU multiplies with the kernels of plain matmuls, whose own tests meet them all.
  if (is_thinned() || (!on_gpu() && !is_full() && !is_narrowed())) choices = each_level_once(choices);
  std::vector<Problem> problems;
  for (const Choice& choice : choices) {
    if (std::cmp_not_equal(choice[kCard], my_card())) continue;
    // From the choice alone, so that a narrowed run has the same problem.
    Random random(std::accumulate(choice.begin(), choice.end(), base_seed(),
                                  [](std::uint64_t seed, int level) { return seed * 31 + level; }));
    Problem problem = layer_of(choice, random);
    // Two formats may have no path in common.
    problem.plan = problem.gated_weights == QJ_MIXED_WEIGHTS ? device().plans(problem, random.between(1, 64)).front()
                                                             : random.among(plans_of(problem, paths[choice[kPath]]));
    problems.push_back(problem);
  }
  Random random(base_seed() << 8 | my_card());
  LayerSweep sweep;
  for (const Prepared& prepared : prepare(problems))
    sweep.run(prepared, {random.between(1, 8), random.between(9, 40), random.between(41, 140)});
}

TEST_CASE("A spread of each path's plans, gated and with experts", "[gated][experts][plans]") {
  // Few tiles make a kernel split K between blocks; many make each block take several.
  const Problem deep = packed("Q4_K", 2304, 100);
  const Problem wide = packed("Q4_K", 512, on_gpu() && !is_emulated() ? 5001 : 530);
  Random random(base_seed());
  std::vector<Problem> problems;
  std::vector<Problem> kinds{gated(deep), gated(routed(wide, 5, 2))};
  if (!is_thinned()) kinds.insert(kinds.end(), {gated(wide), routed(deep, 4, 2)});
  for (const Problem& problem : kinds) {
    for (const std::string& path : paths_of(my_card(), problem.format, problem.input)) {
      const std::vector<std::string> plans = plans_of(problem, path);
      const std::size_t count = std::min(by_effort<std::size_t>(1, 3, 12), plans.size());
      for (std::size_t i = 0; i < count; ++i)
        if (falls_to_me(problem, path, i))
          problems.emplace_back(problem).plan =
              plans[random.between(i * plans.size() / count, (i + 1) * plans.size() / count - 1)];
    }
  }
  LayerSweep sweep;
  for (const Prepared& prepared : prepare(problems))
    sweep.run(prepared, {random.between(1, 8), random.between(9, 64), random.between(65, 300)});
}

TEST_CASE("Pairs of blocks, gated, with splits, narrow tiles and odd caps", "[gated][plans][sanitizer]") {
  if (std::ranges::count(paths_of(my_card(), format_id("F16"), QJ_F32), "wgmma with=f16") == 0) return;
  std::vector<Problem> problems{gated(packed("F16", 1100, 150)),
                                gated(packed("F16", 331, 208), QJ_GEGLU, QJ_FUSED_WEIGHT)};
  problems[0].plan = "blocks=2 split=stream";
  problems[1].plan = "blocks=2 split=1";
  for (Problem& problem : problems) problem = planned(problem, 256);
  for (const Prepared& prepared : prepare(problems)) {
    const Layer layer(prepared);
    for (const auto& [tokens, cap] : {std::pair{3, 0}, {270, 0}, {230, 3}, {129, 1}})
      expect_right(LayerTrial(layer, {.tokens = tokens, .biases = 3, .accumulate = cap > 1, .max_blocks = cap}));
  }
}

TEST_CASE("The feed-forward layers of real models", "[gated][experts][models]") {
  if (is_emulated()) QJ_SKIP("too large to emulate");
  const std::vector<Prepared> all =
      prepare({gated(packed("Q4_K", 4096, 12288)), gated(routed(packed("Q4_K", 2048, 768), 128, 8)),
               routed(packed("Q4_K", 768, 2048), 128, 8, true),
               gated(routed(packed("MXFP4", 2880, 2880), on_gpu() ? 32 : 8, 4), QJ_SWIGLU_CLAMPED, QJ_FUSED_WEIGHT)});
  for (const Prepared& prepared : all) {
    const Layer layer(prepared);
    for (const int tokens : on_gpu() ? std::vector{1, 4, 16, 70, 300} : std::vector{1, 9})
      expect_right(LayerTrial(layer, {.tokens = tokens,
                                      .biases = tokens > 1 ? 3U : 0,
                                      .constant_weights = true,
                                      .routing = tokens == 70 ? Routing::skewed : Routing::spread,
                                      .per_slot = prepared.problem.combine}));
  }
}

}  // namespace
}  // namespace qj::test
