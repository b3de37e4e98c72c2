// Launches the tcgen05 family, which has the copy engine read MXFP8 where it lies.
#pragma once

#include <cstddef>

#include "codegen/problem.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/cuda/workspace.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

/// Room for x, in case it must be realigned.
Scratch tcgen05_scratch(const Problem& problem);

/// Returns x as the family reads it. If it is not so already, `function` copies what must change to the workspace.
/// With `is_there`, a sibling has already left the copy in the workspace.
gpu::Activations realign(const Function& function, const Problem& problem, const gpu::Activations& x, void* workspace,
                         int max_blocks, CUstream stream, bool is_there);

/// `general` is what any other family would get, with such an x.
void launch_tcgen05(const Function& function, int blocks, const Problem& problem, const gpu::MatmulArguments& general,
                    CUstream stream);

}  // namespace qj::cuda
