// The types of a matmul's input and output, as the levels of a selection.
#pragma once

#include "operations/harness/mxfp8.hpp"
#include "operations/harness/rig.hpp"

namespace qj::test {

inline constexpr std::array kMatmulTypes{QJ_F32, QJ_F16, QJ_BF16, QJ_MXFP8};

/// Rounds rows of MXFP8 up to whole blocks, and draws the layouts of their scales.
inline Problem fitted_to_types(Problem problem, Random& random) {
  const auto fit = [&](qj_type type, std::int64_t& width, qj_scale_layout& layout) {
    if (type != QJ_MXFP8) return;
    width = (width + kBlock - 1) / kBlock * kBlock;
    layout = random.among(kScaleLayouts);
  };
  fit(problem.input, problem.k, problem.input_scales);
  fit(problem.output, problem.n, problem.output_scales);
  return problem;
}

}  // namespace qj::test
