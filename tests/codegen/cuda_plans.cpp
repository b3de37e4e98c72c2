// The arithmetic that shares GPU work between blocks, and the planner's choices.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "codegen/cuda/experts.hpp"
#include "codegen/cuda/planner.hpp"
#include "support/catch.hpp"

namespace qj::cuda {
namespace {

int draw(std::mt19937& random, int low, int high) { return std::uniform_int_distribution(low, high)(random); }

Target hopper() { return Target(*find_architecture("sm_90a")); }

Problem matmul(std::string_view format, std::int64_t k, std::int64_t n) {
  return {.format = find_format(format), .k = k, .n = n, .packed = true};
}

std::string best_plan(const Planner& planner, int tokens, int processors) {
  return planner.options().at(planner.best_option(tokens, processors)).plan->text();
}

Target card(std::string_view architecture, std::string_view model) {
  const Architecture& found = *find_architecture(architecture);
  return {found, found.card_for(model)};
}

std::string best_plan(const Planner& planner, int tokens) {
  return best_plan(planner, tokens, planner.workload().card.typical_processors);
}

/// "mma with=int8": the family and the arithmetic.
std::string path_of(const std::string& plan) {
  return plan.substr(0, plan.find(' ')) + plan.substr(plan.find(" with="));
}

using Texts = std::set<std::string>;

Texts all_paths(const Planner& planner) {
  Texts paths;
  for (const Plan* plan : planner.ranked(1, 1)) paths.insert(path_of(plan->text()));
  return paths;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets;
  for (const Architecture& architecture : architectures())
    for (const Card& kind : architecture.cards) targets.emplace_back(architecture, kind);
  return targets;
}

/// Walks every block's segments as the kernel does. True if each k tile is taken once, by the block that the reduction
/// will look to, and no block needs one of its two slots twice.
bool covers_once(const gpu::Schedule& schedule, int blocks) {
  std::map<std::pair<int, int>, int> taken;
  bool right = true;
  for (int block = 0; block < blocks; ++block) {
    std::set<bool> slots;
    for (auto part = schedule.first(block, blocks); !part.empty(); part = schedule.after(part, block, blocks)) {
      if (part.k_end - part.k < schedule.k_tiles()) right &= slots.insert(part.k == 0).second;
      for (int k = part.k; k < part.k_end; ++k) {
        right &= ++taken[{part.tile, k}] == 1;
        right &= part.tile < schedule.whole_tiles() || schedule.owner(part.tile, k) == block;
      }
    }
  }
  const int tiles = schedule.whole_tiles() + schedule.split_tiles();
  return right && std::ssize(taken) == std::int64_t{tiles} * schedule.k_tiles() &&
         taken.rbegin()->first.first == tiles - 1;
}

TEST_CASE("A divisor agrees with division", "[cuda][schedule]") {
  std::mt19937 random(1);
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (int i = 0; i < 2000; ++i) {
    const int value = draw(random, 1, kLargest >> draw(random, 0, 30));
    const gpu::Divisor divisor(value);
    const int multiple = kLargest / value * value;
    for (const int count : {0, value - 1, value, multiple - 1, multiple, kLargest, draw(random, 0, kLargest)})
      if (divisor.quotient(count) != count / value || divisor.remainder(count) != count % value)
        FAIL(count << " / " << value);
  }
  SUCCEED();
}

TEST_CASE("A schedule covers every tile once, in even shares", "[cuda][schedule]") {
  std::mt19937 random(2);
  for (int i = 0; i < 300; ++i) {
    const int panels = draw(random, 1, 12);
    const int token_tiles = draw(random, 1, 70);
    const bool narrow = draw(random, 0, 1) == 1;
    const int k_tiles = draw(random, 1, 9);
    const int blocks = draw(random, 1, 140);
    const int split = draw(random, 0, 1) * (panels * token_tiles % blocks);
    INFO(panels << " x " << token_tiles << " tiles, narrow " << narrow << ", " << k_tiles << " deep, " << blocks
                << " blocks");
    gpu::Schedule schedule(panels, token_tiles, narrow, k_tiles, split, blocks);
    if (i % 3 == 0) schedule.flatten();
    REQUIRE(covers_once(schedule, blocks));
    REQUIRE(schedule.share_cost() <= (split * k_tiles / blocks + 1) * gpu::Schedule::kWideCost);

    std::set<std::pair<int, int>> places;
    for (int tile = 0; tile < panels * token_tiles; ++tile) {
      const auto [panel, token_tile] = schedule.place(tile);
      const bool inside = panel >= 0 && panel < panels && token_tile >= 0 && token_tile < token_tiles;
      if (inside && schedule.narrow(tile) == (narrow && token_tile == token_tiles - 1))
        places.emplace(panel, token_tile);
    }
    REQUIRE(std::ssize(places) == std::int64_t{panels} * token_tiles);
  }
}

TEST_CASE("Tiles go rows fastest when flat, and else tokens fastest in groups of 32", "[cuda][schedule]") {
  constexpr int kPanels = 5;
  for (const int token_tiles : {1, 7, 31, 32, 33, 64, 75}) {
    for (const bool flat : {false, true}) {
      gpu::Schedule schedule(kPanels, token_tiles, false, 1, 0, 1);
      if (flat) schedule.flatten();
      const int group = flat ? 1 : 32;
      std::vector<std::pair<int, int>> wanted;
      for (int first = 0; first < token_tiles; first += group)
        for (int panel = 0; panel < kPanels; ++panel)
          for (int tile = first; tile < std::min(first + group, token_tiles); ++tile) wanted.emplace_back(panel, tile);
      std::vector<std::pair<int, int>> places(wanted.size());
      for (int tile = 0; auto& place : places) {
        const auto [panel, token_tile] = schedule.place(tile++);
        place = {panel, token_tile};
      }
      INFO(token_tiles << " tiles of tokens, flat " << flat);
      CHECK(places == wanted);
    }
  }
}

TEST_CASE("No routing needs more tiles or positions than are planned for, and some need all", "[cuda][schedule]") {
  std::mt19937 random(4);
  for (int i = 0; i < 500; ++i) {
    const int tile = 8 * draw(random, 1, 5);
    const Problem problem{.experts = draw(random, 1, 20), .top_k = 1};
    // A slot past a whole number of tiles wastes the most.
    const bool worst = i % 2 == 0;
    int count = 0;
    int tiles = 0;
    int positions = 0;
    for (int expert = 0; expert < problem.experts; ++expert) {
      const int own = worst ? tile * draw(random, 0, 2) + 1 : draw(random, 0, 1) * draw(random, 0, 100);
      count += own, tiles += ceil_div(own, tile), positions += round_up(own, 8);
    }
    const Slots slots(problem, count);
    INFO(count << " slots of " << problem.experts << " experts, in tiles of " << tile);
    REQUIRE(tiles <= slots.most_tiles(tile));
    REQUIRE(positions <= slots.most_positions());
    if (worst) REQUIRE((tiles == slots.most_tiles(tile) && positions == slots.most_positions()));
  }
}

TEST_CASE("Every plan's launch keeps to the cap, and leaves no block idle", "[cuda][planner]") {
  std::mt19937 random(3);
  for (int i = 0; i < 20; ++i) {
    const char* const format = i % 4 == 0 ? "F16" : "Q4_K";  // floats have plans for pairs of blocks
    const Problem problem = matmul(format, std::int64_t{256} * draw(random, 1, 6), draw(random, 1, 2000));
    const Planner planner(problem, i % 2 == 0 ? hopper() : all_targets().at(i - 1));
    const int tokens = draw(random, 1, 300);
    const int processors = draw(random, 1, 132);
    const int cap = draw(random, 1, 200);
    for (const Plan* plan : planner.ranked(tokens, processors)) {
      INFO(describe(planner.workload().problem) << ", " << tokens << " tokens, " << plan->text());
      const auto [blocks, paired, pace, panels, schedule] = plan->launch(tokens, processors, cap);
      REQUIRE(blocks <= cap);
      if (plan->needs().tile_tokens == 0) {
        REQUIRE(blocks <= panels.tiles);
        const int count = panels.tiles / panels.token_tiles.value();
        REQUIRE(panels.first_row_tile(count) == planner.workload().row_tiles());
        REQUIRE(panels.row_tiles(count - 1) > 0);
      } else {
        REQUIRE(blocks <= processors);  // the workspace has slots for no more
        REQUIRE((!paired || blocks % 2 == 0));
        const int teams = paired ? blocks / 2 : blocks;
        REQUIRE(!schedule.first(teams - 1, teams).empty());
        REQUIRE(covers_once(schedule, teams));
      }
    }
  }
}

TEST_CASE("One token decodes, many use the tensor cores, and few tiles split k", "[cuda][planner]") {
  for (const Format& format : formats()) {
    const Planner planner(matmul(format.name, 14336, 4096), hopper());
    INFO(format.name);
    CHECK(best_plan(planner, 1, 132).starts_with("decode"));
    CHECK(best_plan(planner, 4096, 132).starts_with("wgmma"));
    CHECK(!plan_matches(best_plan(planner, 32, 132), "split=1"));
    CHECK(planner.kernels().size() <= 16);
  }
}

TEST_CASE("Some words of a plan choose among those that have them", "[cuda][planner]") {
  const Problem problem = matmul("Q8_0", 4096, 4096);
  const Planner planner(problem, hopper(), {}, "split=2  wgmma tokens=16");
  for (const int tokens : {1, 16, 5000}) {
    CHECK(best_plan(planner, tokens, 132).starts_with("wgmma tokens=16 "));
    CHECK(plan_matches(best_plan(planner, tokens, 132), "split=2"));
  }
  for (const char* wrong : {"wgmma tokens=17", "decode split=2", "tokens", "}; int main() {"})
    CHECK_THROWS_AS(Planner(problem, hopper(), {}, wrong), std::invalid_argument);
}

TEST_CASE("A GeForce avoids f32 sums, unless the alternatives are forbidden", "[cuda][planner]") {
  const Problem problem = matmul("Q4_K", 4096, 12288);
  for (const char* architecture : {"sm_75", "sm_86", "sm_89", "sm_120"}) {
    INFO(architecture);
    const Target geforce = card(architecture, "NVIDIA GeForce RTX");
    const auto chosen = [&](Preferences preferences) {
      return path_of(best_plan(Planner(problem, geforce, preferences), 2048));
    };
    CHECK(Texts{"mma with=int8", "mma with=f16-sums"}.contains(chosen({})));
    CHECK(chosen({.int8 = false}) == "mma with=f16-sums");
    CHECK(chosen({.accumulate = Accumulate::f32}) == "mma with=int8");
    CHECK(path_of(best_plan(Planner(matmul("F16", 4096, 12288), geforce), 2048)) == "mma with=f16-sums");
    CHECK(path_of(best_plan(Planner(matmul("F32", 4096, 12288), geforce), 2048)) == "mma with=f16");
    CHECK(all_paths(Planner(problem, geforce, {.accumulate = Accumulate::f32, .int8 = false})) ==
          Texts{"decode with=f16", "mma with=f16"});
  }
}

TEST_CASE("Other cards take f16 sums only when asked", "[cuda][planner]") {
  const Problem problem = matmul("Q4_K", 4096, 12288);
  for (const Target& target :
       {card("sm_75", "Tesla T4"), card("sm_80", "NVIDIA A100"), card("sm_89", "NVIDIA L40S"), hopper()}) {
    INFO(target.architecture.name);
    CHECK(best_plan(Planner(problem, target, {.int8 = false}), 2048).ends_with(" with=f16"));
    CHECK(best_plan(Planner(problem, target, {.accumulate = Accumulate::f16}), 2048).ends_with(" with=f16-sums"));
  }
}

TEST_CASE("Cards without tensor cores get dp4a, or else plain arithmetic", "[cuda][planner]") {
  const Texts plain{"decode with=f32", "fma with=f32"};
  const Problem problem = matmul("Q4_K", 4096, 12288);
  for (const Target& target :
       {card("sm_61", "Tesla P40"), card("sm_70", "Tesla V100-SXM2-16GB"),
        card("sm_75", "NVIDIA GeForce GTX 1660 SUPER"), card("sm_75", "NVIDIA GeForce GTX 1650 Ti with Max-Q Design"),
        card("sm_75", "NVIDIA T600")}) {
    INFO(target.architecture.name << ' ' << target.card.name);
    const Planner planner(problem, target);
    CHECK(path_of(best_plan(planner, 1)) == "decode with=int8");
    CHECK(path_of(best_plan(planner, 2048)) == "dp4a with=int8");
    for (const std::string& path : all_paths(planner)) CHECK((!path.starts_with("mma") && !path.ends_with("f16")));
    CHECK(all_paths(Planner(problem, target, {.accumulate = Accumulate::f16, .int8 = false})) == plain);
    CHECK(all_paths(Planner(matmul("F16", 4096, 4096), target)) == plain);
  }
  CHECK(all_paths(Planner(problem, card("sm_60", "Tesla P100-PCIE-16GB"))) == plain);
}

TEST_CASE("Below sm_80, bf16 weights never pass through f16", "[cuda][planner]") {
  Problem problem = matmul("BF16", 4096, 4096);
  problem.input = FloatType::bf16;
  for (const Target& target : all_targets()) {
    INFO(target.architecture.name << ' ' << target.card.name);
    const Planner planner(problem, target);
    if (target.architecture.major < 8)
      CHECK(all_paths(planner) == Texts{"decode with=f32", "fma with=f32"});
    else
      CHECK(best_plan(planner, 2048).ends_with(" with=bf16"));
  }
}

TEST_CASE("The token tile keeps to its cap, unless that is 0 or no plan fits it", "[cuda][planner]") {
  const Problem problem = matmul("Q4_K", 4096, 12288);
  const auto widest = [](const Planner& planner) {
    int tokens = 0;
    for (const Planner::Option& option : planner.options()) tokens = std::max(tokens, option.plan->needs().tile_tokens);
    return tokens;
  };
  for (const Target& target : {hopper(), card("sm_86", "GeForce"), card("sm_61", "")}) {
    INFO(target.architecture.name);
    for (const int cap : {32, 64, 96, 128}) {
      const int tokens = widest(Planner(problem, target, {.max_token_tile = cap}));
      CHECK((tokens > 0 && tokens <= cap));
    }
    CHECK(widest(Planner(problem, target, {.max_token_tile = 0})) > 32);
    CHECK(best_plan(Planner(problem, target, {.max_token_tile = 32}, "tokens=64"), 2048) ==
          best_plan(Planner(problem, target, {}, "tokens=64"), 2048));
  }
}

TEST_CASE("Every format has kernels on every class of card, and they fit its shared memory", "[cuda][planner]") {
  // The most for a block, in KiB, from the CUDA programming guide. Volta is held to what dp4a kernels promise.
  const std::map<std::string_view, int> limits{{"sm_60", 48},   {"sm_61", 48},    {"sm_70", 96},    {"sm_75", 64},
                                               {"sm_80", 163},  {"sm_86", 99},    {"sm_87", 163},   {"sm_89", 99},
                                               {"sm_90a", 227}, {"sm_100a", 227}, {"sm_103a", 227}, {"sm_110a", 227},
                                               {"sm_120", 99},  {"sm_121", 99}};
  const char* const full = std::getenv("QUANTJIT_TEST_FULL");
  const int stride = full != nullptr && full == std::string_view("1") ? 1 : 5;  // the formats take turns
  int turn = 0;
  for (const Target& target : all_targets()) {
    for (const Format& format : formats()) {
      if (++turn % stride != 0) continue;
      Problem problem = matmul(format.name, 4096, 4096);
      problem.packed = turn % 3 != 0;
      if (turn % 4 >= 2) problem.activation = Activation::swiglu, problem.up_format = &format;
      if (turn % 7 < 2) problem.experts = 64, problem.top_k = 4;
      INFO(describe(problem) << " on " << target.architecture.name << ' ' << target.card.name);
      const Planner planner(problem, target);
      CHECK(planner.kernels().size() <= 16);
      for (const Plan* plan : planner.kernels()) {
        const std::string path = path_of(plan->text());
        INFO(plan->text());
        const bool dp4a = path.ends_with("int8") && target.card.products.int8 == 0;
        CHECK(plan->program().shared_bytes <= (dp4a ? 48 : limits.at(target.architecture.name)) * 1024);
      }
    }
  }
}

}  // namespace
}  // namespace qj::cuda
