// The kernels that need no plan: staging activations, reducing, packing, unpacking and dequantizing.
#pragma once

#include "codegen/cuda/program.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

/// A token is held in registers between finding its peak and scaling it. The block is kept small all the same, to fit
/// on a multiprocessor beside the matmul before it and the one after.
struct StagingBlock {
  explicit StagingBlock(const Problem& problem);

  int threads;
  int held;  // vectors of four activations, in each thread
  int registers;
};

/// A block takes a token at a time.
Program stage_program(const Problem& problem);
/// Adds up partial sums.
Program reduce_program(const Problem& problem);
/// Packs or unpacks, as the problem says. A block takes a tile at a time.
Program convert_program(const Problem& problem);
/// A warp takes a tile at a time.
Program dequantize_program(const Problem& problem);

}  // namespace qj::cuda
