// Matmul against float64, over formats, types, shapes, plans, token counts and launch arguments.
#include <algorithm>
#include <array>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "operations/expect.hpp"
#include "operations/harness/selection.hpp"
#include "operations/harness/types.hpp"

namespace qj::test {
namespace {

using Counts = std::vector<std::int64_t>;

struct Shape {
  std::int64_t k, n;
};

/// All met in real files. K is rounded up to whole blocks; 1440 makes Q8_0 rows of 1530 bytes.
constexpr std::array<Shape, 6> kAwkwardShapes{{{1, 33}, {576, 1}, {704, 48}, {2112, 131}, {1440, 300}, {4303, 70}}};

Problem matmul(qj_format format, Shape shape, qj_layout layout, qj_type input = QJ_F32, qj_type output = QJ_F32) {
  const std::int64_t block = quantjit::format_by_id(format).block_weights;
  return in_some_order({QJ_MATMUL, format, (shape.k + block - 1) / block * block, shape.n, layout, input, output});
}

/// Each side of every tile edge.
Counts edge_counts() {
  Counts counts{1, 2, 3, 4, 5, 6};
  for (const int edge : {8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512})
    counts.insert(counts.end(), {edge - 1, edge, edge + 1});
  return counts;
}

/// `count` edges, one from each stretch of the list, so that small and large ones always appear.
Counts some_edge_counts(std::int64_t count, Random& random) {
  const Counts all = edge_counts();
  count = std::min(count, std::ssize(all));
  Counts counts;
  for (std::int64_t i = 0; i < count; ++i)
    counts.push_back(all[random.between(i * std::ssize(all) / count, (i + 1) * std::ssize(all) / count - 1)]);
  return counts;
}

/// Walks through a pairwise selection of launch arguments and weight scales, going on from problem to problem.
class Sweep {
 public:
  /// Stops at a problem's first failure: the rest would repeat it.
  void run(const Prepared& prepared, const Counts& counts) {
    const Problem& problem = prepared.problem;
    const std::vector<Weights> weights = some_weights(prepared);
    // The plainest launch goes first, since it is the easiest to debug.
    if (!expect_right(Trial(weights[0], {.tokens = counts[0]}))) return;
    for (std::size_t turn = next_scales_; const std::int64_t tokens : counts) {
      const Choice& choice = choices_[next_++ % choices_.size()];
      const Launch launch{.tokens = std::min(tokens, most_tokens(problem)),
                          .x = kSpacings.at(choice[0]),
                          .y = kSpacings.at(choice[1]),
                          .bias = choice[2] == 1,
                          .accumulate = choice[3] == 1,
                          .constant_weights = choice[4] == 1,
                          .max_blocks = std::array{0, 0, 1, 5}.at(choice[5]),
                          .multiplier = choice[6] == 1 ? std::optional(-0.37F) : std::nullopt};
      if (!expect_right(Trial(weights[turn++ % weights.size()], launch))) return;
    }
  }

 private:
  std::vector<Weights> some_weights(const Prepared& prepared) {
    INFO(describe(prepared.problem));
    std::vector<Weights> weights;
    REQUIRE_NOTHROW(weights.emplace_back(prepared));
    for (int i = 0; i < by_effort(2, 2, 3); ++i) {
      const Scales uneven = kScales.at(1 + next_scales_++ % (kScales.size() - 1));
      weights.emplace_back(prepared, sample_rows(prepared.problem, uneven));
    }
    return weights;
  }

  static std::int64_t most_tokens(const Problem& problem) {
    constexpr std::int64_t kEmulatedProducts = 20'000'000;  // a small part of a second
    return is_emulated() ? kEmulatedProducts / (problem.k * problem.n) | 1 : INT64_MAX;
  }

  std::vector<Choice> choices_ = pairwise({4, 4, 2, 2, 2, 4, 2});
  std::size_t next_ = 0;
  std::size_t next_scales_ = 0;
};

void sweep_some_edges(const std::vector<Problem>& problems, std::int64_t counts_each) {
  Random random(base_seed());
  Sweep sweep;
  for (const Prepared& prepared : prepare(problems)) sweep.run(prepared, some_edge_counts(counts_each, random));
}

/// Every format, path, layout, card, shape and pair of types that can go together. Paths are numbered as first met.
std::vector<Choice> possible_matmuls(std::vector<std::string>& paths) {
  const std::vector<qj_format> formats = all_formats();
  std::vector<Choice> choices;
  for (const Choice& choice :
       every_choice({static_cast<int>(formats.size()), static_cast<int>(cards().size()), kMatmulTypes.size()})) {
    const auto [format, card, input] = std::tuple(choice[0], choice[1], choice[2]);
    for (const std::string& name : paths_of(card, formats[format], kMatmulTypes.at(input))) {
      const auto path = static_cast<int>(std::ranges::find(paths, name) - paths.begin());
      if (path == std::ssize(paths)) paths.push_back(name);
      for (const Choice& rest : every_choice({2, kAwkwardShapes.size(), kMatmulTypes.size()}))
        choices.push_back({format, path, rest[0], card, rest[1], input, rest[2]});
    }
  }
  return choices;
}

/// ggml rounds activations to int8 with one scale per block: 256 on the CPU for formats of that block size, else 32.
Activations as_ggml_quantizes(Activations x, const Problem& problem) {
  const std::int64_t block = on_gpu() ? 32 : quantjit::format_by_id(problem.format).block_weights;
  for (auto first = x.begin(); first != x.end(); first += block) {
    const std::span values(first, block);
    const float step = std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); })) / 127;
    const float stored = block == 32 ? rounded(QJ_F16, step) : step;
    for (float& value : values) value = step == 0 ? 0 : std::round(value / step) * stored;
  }
  return x;
}

TEST_CASE("A first matmul on every path", "[matmul][smoke][sanitizer]") {
  Sweep sweep;
  for (const Prepared& prepared : prepare(on_every_path({format_id("Q4_K")}, 1024, 150)))
    sweep.run(prepared, {1, 3, 8, 17, 70});
}

TEST_CASE("Edge tiles stay inside their buffers", "[matmul][sanitizer]") {
  std::vector<Problem> problems = on_every_path(matmul(format_id("Q5_0"), {704, 33}, QJ_PACKED, QJ_F16, QJ_BF16), 64);
  std::ranges::copy(on_every_path(matmul(format_id("F16"), {331, 70}, QJ_PACKED, QJ_BF16, QJ_F16), 4),
                    std::back_inserter(problems));
  sweep_some_edges(problems, 4);
}

TEST_CASE("Every format, path, layout, card, awkward shape and type", "[matmul][formats]") {
  const std::vector<qj_format> formats = all_formats();
  const int complete_factors = is_full() ? (is_emulated() ? 4 : 5) : on_gpu() ? 0 : 3;
  Random random(base_seed());
  std::vector<std::string> paths;
  std::vector<Problem> problems;
  for (const Choice& choice : pairwise_among(possible_matmuls(paths), complete_factors)) {
    if (std::cmp_not_equal(choice[3], my_card())) continue;
    Problem problem = matmul(formats[choice[0]], kAwkwardShapes.at(choice[4]), kLayouts[choice[2]],
                             kMatmulTypes.at(choice[5]), kMatmulTypes.at(choice[6]));
    problem = fitted_to_types(problem, random);
    problem.plan = random.among(plans_of(problem, paths[choice[1]]));
    problems.push_back(problem);
  }
  sweep_some_edges(problems, by_effort(3, 6, 6));
}

TEST_CASE("A spread of each path's plans", "[matmul][plans]") {
  std::vector<Problem> problems;
  for (const char* format : is_full() ? std::vector{"Q4_K", "IQ2_XS", "F16"} : std::vector{"Q4_K"}) {
    // Few tiles make a kernel split K between blocks; many make each block take several.
    for (const Shape shape : {Shape{2304, 100}, Shape{512, is_emulated() ? 530 : 20001}}) {
      Problem problem = matmul(format_id(format), shape, QJ_PACKED);
      for (const std::string& path : paths_of(my_card(), problem.format, problem.input)) {
        const std::vector<std::string> plans = plans_of(problem, path);
        const std::size_t count = by_effort(2, 6, 8);
        for (std::size_t i = 0; i < count; ++i)
          if (falls_to_me(problem, path, i))
            problems.emplace_back(problem).plan = plans[i * (plans.size() - 1) / (count - 1)];
      }
    }
  }
  sweep_some_edges(problems, by_effort(4, 5, 8));
}

TEST_CASE("Pairs of blocks, with splits, narrow tiles and odd caps", "[matmul][plans][sanitizer]") {
  if (std::ranges::count(paths_of(my_card(), format_id("F16"), QJ_F32), "wgmma with=f16") == 0) return;
  // The second block of the last pair has no rows in the first shape, and part of a tile in the others.
  const std::vector<Prepared> all = prepare({
      {QJ_MATMUL, format_id("F16"), 1100, 150, QJ_PACKED, QJ_F32, QJ_F32, "tokens=128 groups=1 blocks=2 split=stream"},
      {QJ_MATMUL, format_id("BF16"), 1096, 131, QJ_UNPACKED, QJ_BF16, QJ_BF16, "tokens=256 groups=2 blocks=2 split=2"},
      {QJ_MATMUL, format_id("F32"), 331, 200, QJ_PACKED, QJ_F16, QJ_F32, "tokens=192 groups=1 blocks=2 split=1"},
  });
  for (const Prepared& prepared : all) {
    const Weights weights(prepared, sample_rows(prepared.problem, Scales::rising_along_rows));
    // For each plan, one of these ends in a narrow tile and one in a wide one.
    for (const auto& [tokens, cap] : {std::pair{3, 0}, {270, 0}, {230, 3}, {129, 1}, {260, 4}})
      expect_right(Trial(weights, {.tokens = tokens, .bias = true, .accumulate = cap > 1, .max_blocks = cap}));
  }
}

TEST_CASE("The planner's own choice at every tile edge", "[matmul][edges]") {
  std::vector<Problem> problems;
  for (const char* format : is_full() ? std::vector{"Q4_K", "IQ2_XS", "F16"} : std::vector{"Q4_K"})
    for (const qj_layout layout : is_emulated() && !is_full() ? std::vector{kLayouts[my_card() % 2]} : kLayouts)
      problems.push_back(matmul(format_id(format), {512, by_effort(70, 150, 150)}, layout));
  sweep_some_edges(problems, std::ssize(edge_counts()));
}

TEST_CASE("The shapes of real models", "[matmul][models]") {
  if (is_emulated()) QJ_SKIP("too large to emulate");
  Sweep sweep;
  for (const Prepared& prepared : prepare({matmul(format_id("Q4_K"), {4096, 12288}, QJ_PACKED),
                                           matmul(format_id("Q6_K"), {12288, 4096}, QJ_PACKED, QJ_F16, QJ_F16),
                                           matmul(format_id("IQ4_XS"), {4096, 1024}, QJ_PACKED),
                                           matmul(format_id("Q8_0"), {576, 49155}, QJ_UNPACKED)}))
    sweep.run(prepared,
              on_gpu() ? Counts{1, 2, 4, 8, 33, 128, 520, prepared.problem.n > 4096 ? 300 : 2048} : Counts{1, 4, 19});
}

TEST_CASE("Random problems", "[matmul][random]") {
  Random random(base_seed() << 8 | my_card());
  std::vector<Problem> problems;
  for (int i = 0; i < by_effort(2, 16, is_emulated() ? 30 : 200); ++i) {
    const qj_format format = random.among(quantjit::formats()).id;
    const Shape shape{random.between(1, 3000), random.between(1, 400)};
    const std::array types{random.among(kTypes), random.among(kTypes)};
    Problem problem = matmul(format, shape, random.among(kLayouts), types[0], types[1]);
    problem.plan = random.among(plans_of(problem, random.among(paths_of(my_card(), format, problem.input))));
    problems.push_back(problem);
  }
  Sweep sweep;
  for (const Prepared& prepared : prepare(problems))
    sweep.run(prepared, {random.between(1, 8), random.between(9, 64), random.between(65, 700)});
}

TEST_CASE("Outlier channels cost no more accuracy than in ggml", "[matmul][outliers]") {
  for (const Prepared& prepared : prepare(on_every_path(some_formats(), 4096, 70))) {
    const Problem& problem = prepared.problem;
    const Weights weights(prepared);
    const Launch launch{.tokens = 20};
    Random random(base_seed());
    Activations x(launch.tokens * problem.k);
    for (float& value : x) value = random.bell();
    for (std::int64_t outlier = 0; outlier < problem.k / 100; ++outlier)
      for (std::int64_t at = outlier * 100 + random.between(0, 99); at < std::ssize(x); at += problem.k) x[at] *= 100;

    const Trial trial(weights, launch, x);
    INFO(trial.describe());
    trial.launch();
    const double error = trial.nmse(trial.y().read().values);
    if (quantjit::format_by_id(problem.format).block_weights == 1) {
      CHECK(error <= trial.error_limit());
      continue;
    }
    const Trial ggml(weights, launch, as_ggml_quantizes(x, problem));
    std::vector<float> ggml_y(launch.tokens * problem.n);
    for (std::int64_t i = 0; i < std::ssize(ggml_y); ++i)
      ggml_y[i] = static_cast<float>(ggml.product(i / problem.n, i % problem.n));
    CHECK(error <= 1.2 * trial.nmse(ggml_y));
  }
}

}  // namespace
}  // namespace qj::test
