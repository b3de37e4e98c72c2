// The faults of plain matmuls, tried on gated ones and on experts: non-finite tokens, and work that overlaps in time.
#include <future>
#include <limits>

#include "operations/configured.hpp"
#include "operations/layers.hpp"

namespace qj::test {
namespace {

/// Every path, and a problem that a GPU makes of several matmuls and a last kernel.
std::vector<Prepared> all_layers() {
  std::vector<Problem> problems{gated(first_experts())};
  if (!is_thinned() || has_turn()) problems.push_back(first_gated());
  if (!is_thinned()) problems.push_back(first_experts());
  std::vector<Prepared> all = prepare_paths(problems);
  Problem composed = gated(first_experts(), QJ_GEGLU, QJ_MIXED_WEIGHTS);
  composed.up_format = format_id("Q8_0");
  composed.combine = true;
  // At one token, slots are not grouped.
  if (has_turn())
    std::ranges::copy(prepare({planned(composed, 16), planned(gated(first_experts()), 1)}), std::back_inserter(all));
  return all;
}

LayerLaunch with_operands(std::int64_t tokens) {
  return {.tokens = tokens, .biases = 3, .multipliers = 3, .constant_weights = true, .routing = Routing::strays};
}

/// Delivers words by a plain matmul, which lets the next kernel start early: x is zero, and they are its bias.
class Courier {
 public:
  Courier() {
    const Problem problem = planned({.format = format_id("Q8_0"), .k = is_emulated() ? 32 : 8192, .n = kWords}, 1);
    kernel_ = device().prepare(problem);
    zeros_ = Memory(quantjit::weight_bytes(problem.format, problem.k * problem.n), std::byte{0});
    workspace_ = Memory(kernel_.workspace_bytes(1) / QJ_ALIGNMENT * QJ_ALIGNMENT + QJ_ALIGNMENT);
  }

  void clear() {
    used_ = 0;
    sent_.fill(std::byte{0});
    delivered_.fill(std::byte{0});
  }

  /// Points `words`, if there are any, to where they will arrive.
  template <class Word>
  void take(const Word*& words, std::int64_t count) {
    if (words == nullptr) return;
    REQUIRE(used_ + count <= kWords);
    device().copy(sent_.data() + 4 * used_, words, 4 * count);
    words = reinterpret_cast<const Word*>(delivered_.data() + 4 * used_);
    used_ += count;
  }

  void deliver(qj_stream stream) const {
    kernel_.matmul({.weights = zeros_.data(),
                    .x = zeros_.data(),
                    .y = delivered_.data(),
                    .tokens = 1,
                    .bias = reinterpret_cast<const float*>(sent_.data()),
                    .workspace = workspace_.data(),
                    .workspace_bytes = workspace_.size()},
                   stream);
  }

 private:
  static constexpr std::int64_t kWords = 10240;

  quantjit::Kernel kernel_;
  Memory zeros_, workspace_, sent_{4 * kWords}, delivered_{4 * kWords};
  std::int64_t used_ = 0;
};

TEST_CASE("Zero tokens do nothing, gated or with experts", "[gated][experts][faults]") {
  for (const Prepared& prepared : all_layers())
    expect_right(LayerTrial(Layer(prepared), {.tokens = 0, .y = Spacing::padded, .biases = 3}));
}

TEST_CASE("Every routing, combined or not", "[experts][faults][routing]") {
  for (const Prepared& prepared : all_layers()) {
    if (prepared.problem.experts == 0) continue;
    const Layer layer(prepared);
    for (const Routing routing : kRoutings)
      for (const int tokens : {1, by_effort(12, 35, 35)})
        expect_right(LayerTrial(layer, {.tokens = tokens, .biases = 3, .routing = routing, .per_slot = tokens > 1}));
  }
}

// Nothing fixes the order of an expert's slots, so results repeat only if it does not matter.
TEST_CASE("Equal slots give the same bits wherever they lie in their expert's tiles", "[experts][faults][order]") {
  for (const Prepared& prepared : all_layers()) {
    if (prepared.problem.experts == 0 || prepared.problem.combine) continue;
    const Layer layer(prepared);
    LayerTrial trial(layer, {.tokens = by_effort(7, 90, 90), .routing = Routing::one_expert});
    trial.reset(sample_activations(prepared.problem, 1));
    expect_right(trial);
    INFO(trial.describe());
    const std::vector<float> y = trial.y().read().values;
    CHECK(std::equal(y.begin() + prepared.problem.n, y.end(), y.begin()));
  }
}

TEST_CASE("A NaN or an infinity stays in its token or slot", "[gated][experts][faults][range]") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Prepared& prepared : all_layers()) {
    const Layer layer(prepared);
    for (const auto& [tokens, bad] :
         {std::pair{2, std::numeric_limits<float>::quiet_NaN()}, {5, kInfinity}, {20, -kInfinity}}) {
      // An expert's tile is padded, perhaps with row 0. Row 1's slots are all strays, and so must be zero.
      LayerTrial trial(layer, {.tokens = tokens, .routing = Routing::strays, .per_slot = tokens == 5});
      Activations x = sample_activations(prepared.problem, 20);
      x[tokens] = bad;
      if (prepared.problem.experts > 0) x[prepared.problem.k + tokens] = bad;
      trial.reset(x);
      expect_right(trial);
    }
  }
}

TEST_CASE("A layer gives the same bits, whatever the workspace held", "[gated][experts][faults][order]") {
  for (const Prepared& prepared : all_layers()) {
    const Layer layer(prepared);
    for (const int tokens : {2, by_effort(12, 200, 200)}) {
      const LayerTrial trial(layer, {.tokens = tokens, .routing = Routing::skewed});
      expect_right(trial);
      INFO(trial.describe());
      const Bytes first = trial.y().memory().read();
      for (int repeat = 0; repeat < by_effort(2, 12, 12); ++repeat) {
        trial.y().memory().fill(kPoison);
        if (repeat % 2 == 1) trial.workspace().fill(static_cast<std::byte>(repeat / 2));
        trial.launch();
        CHECK((trial.y().memory().read() == first));
      }
    }
  }
}

TEST_CASE("Two threads run one layer in two streams at once", "[gated][experts][faults][order]") {
  for (const Prepared& prepared : all_layers()) {
    const Layer layer(prepared);
    const std::array trials{LayerTrial(layer, with_operands(9)), LayerTrial(layer, with_operands(10))};
    const std::array<Stream, 2> streams;
    const auto launch_often = [&](std::size_t i) {
      for (int repeat = 0; repeat < (on_gpu() && !is_emulated() ? 200 : 2); ++repeat)
        trials.at(i).launch(streams.at(i).get());
    };
    INFO(trials[0].describe());
    std::future<void> other = std::async(std::launch::async, launch_often, 1);
    launch_often(0);
    other.get();
    for (const Stream& stream : streams) stream.wait();
    for (const LayerTrial& trial : trials) expect_none(trial.faults());
  }
}

TEST_CASE("A graph replays with new routing and inputs", "[gated][experts][faults][order]") {
  if (!on_gpu()) QJ_SKIP("the CPU has no graphs");
  for (const Prepared& prepared : all_layers()) {
    const Layer layer(prepared);
    for (const int tokens : {1, 20}) {
      LayerTrial trial(layer, with_operands(tokens));
      const Stream stream;
      const auto replay = stream.capture([&] { trial.launch(stream.get()); });
      for (std::uint64_t seed = 1; const Routing routing : {Routing::nowhere, Routing::spread, Routing::one_expert}) {
        trial.reset(routing, seed++);
        INFO(trial.describe());
        replay();
        expect_none(trial.faults());
      }
    }
  }
}

TEST_CASE("Ids, inputs and all else that the previous kernel writes", "[gated][experts][faults][order]") {
  if (!on_gpu()) QJ_SKIP("the CPU's launches do not overlap");
  Courier courier;
  for (const Prepared& prepared : all_layers()) {
    const Problem& problem = prepared.problem;
    const Layer layer(prepared);
    for (const int tokens : {1, 9}) {
      const LayerTrial trial(layer, with_operands(tokens));
      INFO(trial.describe());
      quantjit::MatmulArgs args = trial.args();
      const int matrices = std::max(problem.experts, 1);
      courier.clear();
      courier.take(args.x, tokens * problem.k);
      courier.take(args.ids, std::int64_t{tokens} * problem.top_k);
      courier.take(args.slot_weights, std::int64_t{tokens} * problem.top_k);
      for (const float** bias : {&args.bias, &args.up_bias}) courier.take(*bias, matrices * problem.n);
      for (const float** multiplier : {&args.multiplier, &args.up_multiplier}) courier.take(*multiplier, matrices);
      const Stream stream;
      stream.capture([&] {
        courier.deliver(stream.get());
        prepared.kernel.matmul(args, stream.get());
      })();
      expect_none(trial.faults());
    }
  }
}

// A launch that sorts or stages early spoils the one before, which still reads the workspace.
TEST_CASE("Launches that follow closely share a workspace", "[gated][experts][faults][order]") {
  for (const Prepared& prepared : all_layers()) {
    const Layer layer(prepared);
    const std::array trials{LayerTrial(layer, with_operands(by_effort(20, 300, 300))),
                            LayerTrial(layer, with_operands(1)), LayerTrial(layer, with_operands(11))};
    INFO(trials[0].describe());
    const Stream stream;
    stream.capture([&] {
      for (const LayerTrial& trial : trials) {
        quantjit::MatmulArgs args = trial.args();
        args.workspace = trials[0].args().workspace;
        args.workspace_bytes = trials[0].args().workspace_bytes;
        prepared.kernel.matmul(args, stream.get());
      }
    })();
    for (const LayerTrial& trial : trials) expect_none(trial.faults());
  }
}

}  // namespace
}  // namespace qj::test
