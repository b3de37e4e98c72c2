// The parameter of the kernel that decodes several weights on one input.
#pragma once

#include "arguments.cuh"

namespace qj::gpu {

inline constexpr int kMostParts = 4;

/// A block finds its part in the first line, and then reads what a plain matmul would, in as many lines.
struct SiblingArguments {
  struct alignas(64) Part {
    EvenPanels panels;
    WeightMatrix weights;
    Output y;
  };

  int ends[kMostParts];  // of each part's blocks. A part may have none.
  u8 loops[kMostParts];  // which of the kernel's reads each
  bool constant_weights;
  Activations x;
  Part parts[kMostParts];
};

}  // namespace qj::gpu
