// The arguments that each of a matmul's weights would have alone.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>

namespace qj {

/// Weight 0 is the first, and the siblings follow.
inline qj_matmul_args args_of_weight(qj_matmul_args args, std::size_t weight) {
  if (weight == 0) return args;
  const qj_sibling_args& own = args.siblings[weight - 1];
  args.weights = own.weights;
  args.y = own.y;
  args.y_stride = own.y_stride;
  args.bias = own.bias;
  args.multiplier = own.multiplier;
  args.weight_scales = own.weight_scales;
  args.y_scales = own.y_scales;
  args.siblings = nullptr;
  return args;
}

}  // namespace qj
