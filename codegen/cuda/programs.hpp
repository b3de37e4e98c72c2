// The kernels that need no plan: reducing, routing, packing, unpacking and dequantizing.
#pragma once

#include "codegen/cuda/program.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

/// Adds up partial sums.
Program reduce_program(const Problem& problem);
/// Sorts slots by expert, in one block.
Program route_program(const Problem& problem);
/// Packs or unpacks, as the problem says. A block takes a tile at a time.
Program convert_program(const Problem& problem);
/// The same, where the packed form is the joined one.
Program join_program(const Problem& problem);
/// A warp takes a tile at a time.
Program dequantize_program(const Problem& problem);
Program quantize_program(const Problem& problem);

}  // namespace qj::cuda
