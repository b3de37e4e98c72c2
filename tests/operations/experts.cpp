// Mixtures of experts against float64: routing of every kind and size, and packing.
#include "operations/configured.hpp"
#include "operations/layers.hpp"

namespace qj::test {
namespace {

TEST_CASE("A first mixture of experts on every path", "[experts][first][sanitizer]") {
  std::vector<Problem> problems{first_experts()};
  if (!is_thinned()) problems.push_back(gated(first_experts()));
  LayerSweep sweep;
  for (const Prepared& prepared : prepare_paths(problems)) sweep.run(prepared, {1, 2, 8, 17, 70});
}

TEST_CASE("Gated experts, combined", "[gated][experts][first][smoke]") {
  if (cards().size() > 1) return;  // cards that share a run have many such
  const Problem problem = gated(routed(packed("Q4_K", 256, 48), 4, 2, true), QJ_SWIGLU_CLAMPED, QJ_FUSED_WEIGHT);
  for (const Prepared& prepared : prepare({planned(problem, 64)})) LayerSweep().run(prepared, {1, 9, 40});
}

TEST_CASE("Many experts, most with no token", "[experts][routing]") {
  const Problem many = routed(packed("Q4_K", 256, 20), 512, 22, true);
  const Problem most = gated(routed(packed("Q8_0", 64, 16), QJ_MAX_EXPERTS, QJ_MAX_TOP_K));
  if (!has_turn()) return;
  for (const Prepared& prepared : is_thinned() ? prepare({planned(many, 512)}) : prepare_paths({many, most})) {
    const Layer layer(prepared);
    for (const Routing routing : {Routing::spread, Routing::skewed, Routing::strays})
      for (const int tokens : {1, is_emulated() ? 5 : 47})
        expect_right(LayerTrial(layer, {.tokens = tokens, .biases = 3, .multipliers = 3, .routing = routing}));
  }
}

TEST_CASE("The planner's own choice, as the experts fill up", "[experts][routing][edges]") {
  if (!has_turn()) return;
  const Problem plain = routed(packed("Q4_K", 256, 40), 4, 2);
  LayerSweep sweep;
  for (const Prepared& prepared : prepare({my_card() == 1 ? plain : gated(plain)}))
    sweep.run(prepared, {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 63, 64, 65, 128, 129, 256, 257, 513, 1025});
}

TEST_CASE("8191 and 8192 tokens of 8 experts each", "[experts][faults][large]") {
  if (!has_turn()) return;
  const Problem problem = routed(packed("Q8_0", 32, 8), 16, 8, my_card() % 2 == 1);
  std::vector<Problem> problems;
  if (is_emulated()) {
    problems = {planned(problem, 8192)};
  } else {
    problems = on_every_path(problem, 8192);
    problems.push_back(gated(routed(problem, 16, 8, true)));
  }
  for (const Prepared& prepared : prepare(problems)) {
    const Layer layer(prepared);
    expect_right(LayerTrial(layer, {.tokens = 8192, .biases = 3, .routing = Routing::skewed}));
    if (!is_thinned())
      expect_right(LayerTrial(layer, {.tokens = 8191, .routing = Routing::one_expert, .per_slot = true}));
  }
}

TEST_CASE("Experts beyond 32-bit offsets", "[experts][faults][large]") {
  if (is_emulated() || (!on_gpu() && !is_full())) QJ_SKIP("takes 10 GB, so it runs on a GPU or in a full run");
  for (const Prepared& prepared :
       prepare_paths({gated(routed(packed("Q4_K", 7168, 2304), 256, 8), QJ_SWIGLU, QJ_FUSED_WEIGHT)}))
    expect_right(LayerTrial(Layer(prepared), {.tokens = 12, .biases = 1}));
}

TEST_CASE("Experts pack as matrices one after another, and unpack again", "[experts][conversions][sanitizer]") {
  constexpr int kExperts = 3;
  const Problem pack{.operation = QJ_PACK, .format = format_id("Q5_0"), .k = 352, .n = 24};
  Problem unpack = routed(pack, kExperts, 0);
  unpack.operation = QJ_UNPACK;
  if (!has_turn()) return;
  const std::vector<quantjit::Kernel> kernels = device().prepare(std::array{pack, routed(pack, kExperts, 0), unpack});
  const std::size_t each = kernels[0].packed_bytes();
  REQUIRE(kernels[1].packed_bytes() == kExperts * each);

  const Bytes bytes = quantjit::sample_weights(pack.format, base_seed(), kExperts * pack.k * pack.n);
  const Memory source(bytes);
  const Memory singly(kExperts * each, kPoison);
  const Memory together(kExperts * each, kPoison);
  const Memory back(bytes.size(), kPoison);
  for (std::size_t expert = 0; expert < kExperts; ++expert)
    kernels[0].pack(source.data() + expert * bytes.size() / kExperts, singly.data() + expert * each);
  kernels[1].pack(source.data(), together.data());
  kernels[2].unpack(together.data(), back.data());
  CHECK((together.read() == singly.read()));
  CHECK((back.read() == bytes));
}

TEST_CASE("Decoding groups an expert's slots in batches", "[experts][routing]") {
  if (!on_gpu() || !has_turn()) return;
  std::vector<Problem> problems{routed(packed("Q4_K", 256, 40), 37, 1), routed(packed("Q4_K", 256, 40), 5, 3)};
  problems[0].plan = "decode tokens=2";
  problems[1].plan = "decode tokens=4";
  for (Problem& problem : problems) problem = planned(problem, 16);
  for (const Prepared& prepared : prepare(problems)) {
    const Layer layer(prepared);
    for (const auto& [slots, routing] :
         {std::pair{256, Routing::skewed}, {259, Routing::one_expert}, {600, Routing::strays}})
      expect_right(LayerTrial(layer, {.tokens = slots / prepared.problem.top_k, .biases = 1, .routing = routing}));
  }
}

}  // namespace
}  // namespace qj::test
