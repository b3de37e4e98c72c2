// What a matmul's flags and zeros stand for.
#pragma once

#include <quantjit/quantjit.h>

#include <limits>

#include "codegen/problem.hpp"

namespace qj {

/// Of x.
inline int rows_per_token(const Problem& problem, const qj_matmul_args& args) {
  return (args.flags & QJ_INPUT_PER_SLOT) != 0 ? problem.top_k : 1;
}

/// In any one grid.
inline int max_blocks(const qj_matmul_args& args) {
  return args.max_blocks > 0 ? args.max_blocks : std::numeric_limits<int>::max();
}

}  // namespace qj
