// Gated matmuls and experts find the scales that their format keeps apart: up's, each expert's, and those inside a
// packed weight.
#include <vector>

#include "operations/layers.hpp"

namespace qj::test {
namespace {

Problem in_order(Problem problem, qj_scale_layout order) {
  problem.weight_scales = order;
  return problem;
}

/// Up starts within a tile of scales, and ends in the next.
Problem fused_experts(std::int64_t n) {
  return routed(gated(packed("MXFP8", 384, n), QJ_SWIGLU, QJ_FUSED_WEIGHT), 3, 2);
}

TEST_CASE("Up and each expert have their own unpacked scales, in either order", "[gated][experts][mxfp8]") {
  std::vector<Problem> problems;
  // In the second, no row of scales but the first is aligned.
  for (const Problem& problem : {in_order(fused_experts(70), QJ_SCALES_128X4),
                                 in_order(routed(gated(packed("MXFP8", 160, 33)), 3, 2), QJ_SCALES_LINEAR)})
    std::ranges::copy(on_every_path(problem, 16, {QJ_UNPACKED}), std::back_inserter(problems));

  Problem mixed = in_order(gated(packed("Q8_0", 256, 40), QJ_SWIGLU, QJ_MIXED_WEIGHTS), QJ_SCALES_128X4);
  mixed.up_format = QJ_FORMAT_MXFP8;
  mixed.layout = QJ_UNPACKED;
  for (const Problem& problem : my_share({mixed})) problems.push_back(planned(problem, 1));

  LayerSweep sweep;
  for (const Prepared& prepared : prepare(problems)) sweep.run(prepared, {3, 21});
}

// On every architecture, since those with tcgen05 pack them in another form.
TEST_CASE("Packed experts hold the scales of gate and of up", "[gated][experts][mxfp8][smoke]") {
  LayerSweep sweep;
  for (const Prepared& prepared : prepare({planned(fused_experts(80), 1)})) sweep.run(prepared, {1, 3});
}

}  // namespace
}  // namespace qj::test
