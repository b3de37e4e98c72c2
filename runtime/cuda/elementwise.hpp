// Launches the kernels that make lines of y out of lines of f32 sums.
#pragma once

#include <quantjit/quantjit.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "codegen/problem.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/launch_args.hpp"
#include "templates/elementwise_arguments.cuh"

namespace qj::cuda {

/// Every line of sums is aligned.
inline std::int64_t sum_stride_for(std::int64_t columns) { return round_up(columns, QJ_ALIGNMENT / sizeof(float)); }

/// A matmul of parts leaves a line of sums for each slot at the start of its workspace: to combine, or gate and up.
inline std::int64_t sum_stride_of(const Problem& problem) {
  return sum_stride_for(problem.combine ? problem.n : 2 * problem.n);
}

inline std::size_t sum_bytes(const Problem& problem, std::int64_t tokens) {
  return tokens * problem.slots() * sum_stride_of(problem) * sizeof(float);
}

/// For a part that writes those lines, and works in the rest of the workspace.
inline qj_matmul_args args_for_sums(const Problem& problem, qj_matmul_args args) {
  const std::size_t bytes = sum_bytes(problem, args.tokens);
  args.y = args.workspace;
  args.y_stride = sum_stride_of(problem);
  args.y_scales = nullptr;
  args.beta = 0;
  args.workspace = static_cast<std::byte*>(args.workspace) + bytes;
  args.workspace_bytes -= bytes;
  return args;
}

/// `count` lines of the y of `args`. Jobs fit an int for as long as their sums fit in two terabytes.
inline gpu::Elementwise lines_of(const Problem& problem, const Function& function, const void* sums,
                                 std::int64_t sum_stride, const qj_matmul_args& args, std::int64_t count) {
  const int columns = static_cast<int>(problem.n);
  const int jobs_per_line = ceil_div(columns, 2 * function.threads);
  return {.sums = static_cast<const float*>(sums),
          .y = args.y,
          .sum_stride = static_cast<int>(sum_stride),
          .y_stride = static_cast<int>(args.y_stride),
          .columns = columns,
          .accumulate = args.beta != 0,
          .jobs = static_cast<int>(count * jobs_per_line),
          .jobs_per_line = gpu::Divisor(jobs_per_line),
          .scales = {static_cast<gpu::u8*>(args.y_scales), problem.output_scales()}};
}

/// For a kernel whose blocks loop over their jobs, under the caller's cap.
inline int blocks_for(const Gpu& gpu, std::int64_t jobs, const qj_matmul_args& args) {
  return std::min(gpu.blocks_for(jobs), max_blocks(args));
}

}  // namespace qj::cuda
