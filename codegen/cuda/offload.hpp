// How a matmul whose experts are in host memory is made of ordinary ones and a few small kernels.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "codegen/cuda/program.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

/// Empty if the problem's experts may be in host memory.
std::string_view why_not_offloaded(const Problem& problem);

/// What the GPU runs on each batch of experts: all but combining.
Problem batch_problem(const Problem& problem);

enum OffloadHelper : std::uint8_t { kSelect, kBlank, kGather, kMerge, kCombine };
/// One for each helper. Only a problem that combines has the last.
std::vector<Program> offload_programs(const Problem& problem);

}  // namespace qj::cuda
