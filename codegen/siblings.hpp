// A matmul of several weights on one input, seen as one plain matmul for each.
#pragma once

#include <utility>
#include <vector>

#include "codegen/problem.hpp"

namespace qj {

/// The first weight's problem, then each sibling's.
inline std::vector<Problem> each_alone(Problem problem) {
  const std::vector<Sibling> siblings = std::exchange(problem.siblings, {});
  std::vector<Problem> all{problem};
  for (const auto& [format, n] : siblings) {
    all.push_back(problem);
    all.back().format = format;
    all.back().n = n;
  }
  for (Problem& own : all) own.tiled_weight_scales = own.tiled_weight_scales && own.format->scales_apart;
  return all;
}

}  // namespace qj
