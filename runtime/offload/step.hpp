// One matmul of a call. A call has one, or the two of a feed-forward block, where the second reads the first's results.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/cuda/gpu.hpp"

namespace qj::offload {

/// A weight in host memory: the only one, or gate's or up's.
struct Source {
  const std::byte* first;
  std::size_t expert_bytes;
};

inline std::vector<Source> sources_of(const Problem& problem, const qj_matmul_args& args) {
  const auto source = [&](const void* weights, const Format& format) {
    return Source{static_cast<const std::byte*>(weights),
                  static_cast<std::size_t>(problem.matrix_rows() * format.bytes_in_line(problem.k))};
  };
  std::vector<Source> sources{source(args.weights, *problem.format)};
  if (problem.gated() && !problem.fused_weight) sources.push_back(source(args.up_weights, *problem.up_format));
  return sources;
}

/// In all its weights.
inline std::size_t expert_bytes(const Problem& problem) {
  std::size_t bytes = 0;
  for (const Source& source : sources_of(problem, {})) bytes += source.expert_bytes;
  return bytes;
}

/// What is prepared for a problem.
struct Code {
  Problem problem;
  int batch_experts;
  std::unique_ptr<const Kernel> batch;
  std::vector<cuda::Function> helpers;  // for each cuda::OffloadHelper
  // These write f32, and are null if the share is off. The second reads f32 too.
  std::unique_ptr<const Kernel> cpu;
  std::unique_ptr<const Kernel> cpu_second;

  [[nodiscard]] std::size_t batch_bytes() const { return batch_experts * expert_bytes(problem); }
};

struct Step {
  const Code& code;
  const qj_matmul_args& args;
};
using Steps = std::span<const Step>;

/// A host copy of a call's ids, and of its slot weights if the CPU may combine.
struct Routes {
  std::span<const std::int32_t> ids;
  std::span<float> weights;
};

}  // namespace qj::offload
