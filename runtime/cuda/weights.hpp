// Tells kernels where the scales of a caller's weights are, for a format that keeps them apart.
#pragma once

#include <quantjit/quantjit.h>

#include <cstdint>

#include "codegen/problem.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

inline gpu::i64 bytes_between(const void* from, const void* to) {
  return static_cast<gpu::i64>(reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from));
}

/// Of one weight, with all its experts. A joined one holds its own, and `scales` is not used.
inline gpu::WeightScales scales_of(const Problem& problem, const void* weights, const void* scales) {
  gpu::WeightScales found;
  if (!problem.format->scales_apart) return found;
  found.bytes = problem.joined ? static_cast<const gpu::u8*>(weights) + problem.matrix_rows() * problem.row_bytes()
                               : static_cast<const gpu::u8*>(scales);
  found.order = problem.weight_scales();
  found.expert_bytes = problem.joined ? problem.joined_bytes() : problem.scale_bytes();
  return found;
}

/// Likewise of a matmul, with up's.
inline gpu::WeightScales scales_of(const Problem& problem, const qj_matmul_args& args) {
  gpu::WeightScales found = scales_of(problem, args.weights, args.weight_scales);
  if (problem.fused_weight)
    found.up_row = static_cast<int>(problem.n);
  else if (problem.gated())
    found.up_offset = bytes_between(found.bytes, scales_of(problem, args.up_weights, args.up_scales).bytes);
  return found;
}

}  // namespace qj::cuda
