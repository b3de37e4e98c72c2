// The parameters of the kernels in elementwise.cuh, as their launcher fills them in.
#pragma once

#include "activation.cuh"
#include "mxfp8.cuh"
#include "schedule.cuh"
#include "types.cuh"

namespace qj::gpu {

/// From lines of f32 that matmuls left in the workspace, to lines of y. A job is two columns for each thread of a
/// block.
struct Elementwise {
  const float* sums;
  void* y;
  int sum_stride;  // even
  int y_stride;
  int columns;
  bool accumulate;
  int jobs;
  Divisor jobs_per_line;
  BlockScales<u8> scales;  // of y, if it is MXFP8
};

/// A line of sums holds gate, then up.
struct ActivateArguments {
  Elementwise lines;
  GateFormula formula;
  const int* ids;  // of each line
  int experts;     // or 0
};

/// There is a line of sums for each slot.
struct CombineArguments {
  Elementwise lines;
  const int* ids;
  const float* slot_weights;
  int experts;
};

}  // namespace qj::gpu
