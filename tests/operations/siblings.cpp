// Several weights on one input, against float64.
#include "operations/harness/siblings.hpp"

#include <functional>

#include "operations/configured.hpp"
#include "operations/layers.hpp"

namespace qj::test {
namespace {

using quantjit::MatmulArgs;

Problem with_siblings(Problem problem, std::initializer_list<std::pair<const char*, std::int64_t>> siblings) {
  for (const auto& [format, n] : siblings) problem.siblings.push_back({format_id(format), n});
  return problem;
}

/// As in a model of Q4_K_M. Several tests use it, to share their kernels.
Problem attention() { return with_siblings(packed("Q4_K", 512, 150), {{"Q4_K", 40}, {"Q6_K", 37}}); }

/// Forced to the best plan of a family that stages, with no reduction to follow it.
Problem staged(Problem problem, std::int64_t tokens) {
  const std::vector<std::string> plans = device().plans(problem, tokens);
  if (on_gpu())
    problem.plan = *std::ranges::find_if(
        plans, [](const std::string& plan) { return plan.find(" split=1 ") != std::string::npos; });
  return problem;
}

/// Goes on through a pairwise selection of launch arguments, from problem to problem.
void sweep(const Prepared& prepared, const std::vector<std::int64_t>& counts) {
  static const std::vector<Choice> choices = pairwise({4, 4, 2, 2, 2, 5, 2});
  static std::size_t next = my_card() * 5;
  const Siblings siblings(prepared);
  for (const std::int64_t tokens : counts) {
    const Choice& choice = choices[next++ % choices.size()];
    const Launch launch{.tokens = tokens,
                        .x = kSpacings.at(choice[0]),
                        .y = kSpacings.at(choice[1]),
                        .bias = choice[2] == 1,
                        .accumulate = choice[3] == 1,
                        .constant_weights = choice[4] == 1,
                        .max_blocks = std::array{0, 0, 1, 2, 5}.at(choice[5]),
                        .multiplier = choice[6] == 1 ? std::optional(-0.375F) : std::nullopt};
    if (!expect_right(SiblingTrial(siblings, launch))) return;
  }
}

TEST_CASE("Siblings on every path", "[siblings][first]") {
  for (const Prepared& prepared : prepare_paths({attention()})) sweep(prepared, {1, 2, 3, 8, 17, 70});
}

TEST_CASE("Siblings of unlike formats, layouts and types", "[siblings]") {
  // Codebooks, tiles of unequal k, and formats that have no arithmetic in common.
  const std::array mixes{with_siblings(packed("IQ2_XS", 256, 32), {{"IQ3_S", 96}}),
                         with_siblings(packed("BF16", 288, 64), {{"Q8_0", 32}, {"MXFP8", 32}, {"Q8_0", 96}}),
                         with_siblings(packed("Q5_0", 256, 96), {{"F32", 32}, {"Q5_0", 32}})};
  std::vector<Problem> problems;
  for (const Choice& choice : pairwise({3, 2, 2, 3})) {
    Problem problem = mixes.at(choice[0]);
    problem.layout = kLayouts[choice[1]];
    problem.input = std::array{QJ_F16, QJ_BF16, QJ_MXFP8}.at(choice[3]);
    problem.output = std::array{QJ_MXFP8, QJ_F32, QJ_F16}.at((choice[0] + choice[3]) % 3);
    problem.weight_scales = problem.input_scales = problem.output_scales =
        choice[1] == choice[2] ? QJ_SCALES_128X4 : QJ_SCALES_LINEAR;
    if (my_share({problem}).empty()) continue;
    problems.push_back(!on_gpu() ? problem : choice[2] == 0 ? planned(problem, 1) : staged(problem, 20));
  }
  for (const Prepared& prepared : prepare(problems)) sweep(prepared, {1, 5, 20});
}

TEST_CASE("Siblings as the planner has them", "[siblings]") {
  if (is_thinned() && my_card() != cards().size() * 2 / 3) return;  // a whole problem is many kernels
  for (const Prepared& prepared : prepare({with_siblings(packed("Q4_0", 1024, 600), {{"Q4_0", 20}, {"Q4_0", 20}})})) {
    sweep(prepared, {1, 4, 6, 9, 16, 33, 65});
    for (std::int64_t tokens = 1; tokens < 80; ++tokens)
      CHECK(prepared.kernel.workspace_bytes(tokens) <= prepared.kernel.workspace_bytes(tokens + 1));
    CHECK(device().footprint(prepared.problem, 65).workspace_bytes == prepared.kernel.workspace_bytes(65));
    if (on_gpu()) CHECK(SiblingTrial(Siblings(prepared), {.tokens = 1}).count_launches() == 1);
  }
}

TEST_CASE("Siblings are decoded in one launch, or staged once", "[siblings]") {
  for (const Prepared& prepared : on_gpu() ? prepare_paths({attention()}) : std::vector<Prepared>{}) {
    const Siblings siblings(prepared);
    const std::string& plan = prepared.problem.plan;
    INFO(describe(prepared.problem));
    if (plan.starts_with("decode")) {
      CHECK(prepared.kernel.workspace_bytes(70) == 0);
      for (const std::int64_t tokens : {1, 70}) CHECK(SiblingTrial(siblings, {.tokens = tokens}).count_launches() == 1);
      // A block serves one weight.
      const SiblingTrial capped(siblings, {.tokens = 3, .max_blocks = 2});
      CHECK(capped.count_launches() == 2);
      expect_right(capped);
      continue;
    }
    // A grid of one block splits no tile. The scales of Q6_K and Q4_K span unequal runs of int8, and their weights
    // leave unequal room in f16 sums.
    const std::size_t forms = plan.ends_with("with=int8") || plan.ends_with("with=f16-sums") ? 2 : 1;
    CHECK(SiblingTrial(siblings, {.tokens = 20, .max_blocks = 1}).count_launches() == forms + 3);
  }
}

TEST_CASE("Siblings in a short workspace, and side by side in one buffer", "[siblings][budget]") {
  for (const Prepared& prepared : prepare_paths({attention()})) {
    const Siblings siblings(prepared);
    const SiblingTrial trial(siblings, with_everything(37));
    INFO(trial.describe());
    launch_within(prepared.kernel.workspace_bytes(9), siblings, trial);
    expect_none(trial.faults());

    constexpr std::int64_t kTokens = 5;
    constexpr std::int64_t kWidth = 150 + 40 + 37;
    const SiblingTrial apart(siblings, {.tokens = kTokens});
    const Matrix joint(QJ_F32, kTokens, kWidth, Spacing::dense);
    MatmulArgs args = apart.args();
    std::array others{args.siblings[0], args.siblings[1]};
    args.y = joint.data();
    others[0].y = joint.data() + 150 * sizeof(float);
    others[1].y = joint.data() + (150 + 40) * sizeof(float);
    args.y_stride = others[0].y_stride = others[1].y_stride = kWidth;
    args.siblings = others.data();
    prepared.kernel.matmul(args);
    expect_right(apart);
    std::vector<float> wanted;
    for (std::int64_t token = 0; token < kTokens; ++token)
      for (const Trial& own : apart.trials()) {
        const std::vector<float> y = own.y().read().values;
        const std::int64_t n = std::ssize(y) / kTokens;
        wanted.insert(wanted.end(), y.begin() + token * n, y.begin() + (token + 1) * n);
      }
    CHECK((joint.read().values == wanted));
  }
}

TEST_CASE("Launches of siblings that follow closely share a workspace", "[siblings][order]") {
  for (const Prepared& prepared : prepare_paths({attention()})) {
    const Siblings siblings(prepared);
    const SiblingTrial first(siblings, {.tokens = 19, .constant_weights = true});
    const SiblingTrial second(siblings, {.tokens = 11, .accumulate = true, .constant_weights = true});
    MatmulArgs args = second.args();
    args.workspace = first.args().workspace;
    const Stream stream;
    stream.capture([&] {
      first.launch(stream.get());
      prepared.kernel.matmul(args, stream.get());
    })();
    INFO(first.describe());
    expect_none(first.faults() + second.faults());
  }
}

TEST_CASE("Bad arguments of siblings are refused, and write nothing", "[siblings][arguments]") {
  using Others = std::array<qj_sibling_args, 2>;
  for (const Prepared& prepared : prepare_paths({attention()})) {
    const Siblings siblings(prepared);
    const SiblingTrial trial(siblings, {.tokens = 40});
    const auto refuse = [&](const std::string& cause, const std::function<void(MatmulArgs&, Others&)>& spoil) {
      MatmulArgs args = trial.args();
      Others others{args.siblings[0], args.siblings[1]};
      args.siblings = others.data();
      spoil(args, others);
      CHECK_THROWS_WITH(prepared.kernel.matmul(args), says(cause));
    };
    const auto within = [](const void* buffer, int bytes) {
      return static_cast<char*>(const_cast<void*>(buffer)) + bytes;
    };
    refuse("siblings is NULL", [](MatmulArgs& args, Others&) { args.siblings = nullptr; });
    refuse("siblings[1]: weights is NULL", [](MatmulArgs&, Others& others) { others[1].weights = nullptr; });
    refuse("siblings[0]: y is NULL", [](MatmulArgs&, Others& others) { others[0].y = nullptr; });
    refuse("siblings[0]: y_stride is 39", [](MatmulArgs&, Others& others) { others[0].y_stride = 39; });
    refuse("align", [&](MatmulArgs&, Others& others) { others[1].y = within(others[1].y, 1); });
    refuse("siblings[1]: y_scales is set", [](MatmulArgs&, Others& others) { others[1].y_scales = others[1].y; });
    refuse("siblings[0]: weight_scales is set",
           [](MatmulArgs&, Others& others) { others[0].weight_scales = others[0].weights; });
    refuse("siblings[0]: y overlaps x", [&](MatmulArgs& args, Others& others) { others[0].y = within(args.x, 64); });
    refuse("siblings[1].y overlaps y", [&](MatmulArgs& args, Others& others) { others[1].y = within(args.y, 800); });
    refuse("siblings[0]: siblings[1].y overlaps y", [](MatmulArgs&, Others& others) { others[1].y = others[0].y; });
    // The last rows of a weight of Q6_K lie beyond where one of Q4_K would end.
    refuse("siblings[1]: the first y overlaps weights",
           [&](MatmulArgs& args, Others& others) { args.y = within(others[1].weights, 34 * 420), args.tokens = 1; });
    if (trial.args().workspace_bytes > 0)
      refuse("siblings[1]: workspace overlaps bias",
             [](MatmulArgs& args, Others& others) { others[1].bias = static_cast<const float*>(args.workspace); });
    for (const Trial& own : trial.trials()) CHECK((own.y().memory().read() == Bytes(own.y().memory().size(), kPoison)));
  }
}

TEST_CASE("Bad problems with siblings are refused", "[siblings][arguments]") {
  const auto refuse = [](const std::string& cause, const Problem& problem) {
    CHECK_THROWS_WITH(device().prepare(problem), says(cause));
  };
  refuse("not gated", gated(attention()));
  refuse("no experts", routed(attention(), 4, 2));
  refuse("sibling_count", with_siblings(attention(), {{"F16", 8}, {"F16", 8}}));
  refuse("a sibling's n", with_siblings(attention(), {{"F16", 0}}));
  refuse("Q4_K's block", with_siblings(packed("Q8_0", 96, 8), {{"Q4_K", 8}}));
  for (const char* plan : {"nonsense rows=3", "cublas"}) {
    Problem problem = attention();
    problem.plan = plan;
    refuse(plan, problem);
  }
}

}  // namespace
}  // namespace qj::test
