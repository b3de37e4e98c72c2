// Several weights on one input, in one launch. Each block is dealt to one weight, and runs the decode loop of its
// format as if the weight's blocks were the whole grid.
#pragma once

#include "decode.cuh"
#include "sibling_arguments.cuh"

namespace qj::gpu {

/// What a block's loop has in place of MatmulArguments.
struct DealtPart {
  const EvenPanels& panels;
  const WeightMatrix& weights;
  const Activations& x;
  const Output& y;
  bool constant_weights;
  Crew crew;
  Gating gating{};
};

/// Plan: kThreads and kSharedBytes. Each of Loops is the Plan of a decode loop, with run(part).
template <class Plan, class... Loops>
QJ_DEVICE void decode_siblings(const SiblingArguments& arguments) {
  static_assert(((Loops::kThreads == Plan::kThreads && Loops::kSharedBytes <= Plan::kSharedBytes) && ...));
  int index = 0;
  QJ_UNROLL
  for (int i = 0; i < kMostParts - 1; ++i) index += block_index() >= arguments.ends[i] ? 1 : 0;
  const int first = index > 0 ? arguments.ends[index - 1] : 0;
  const SiblingArguments::Part& own = arguments.parts[index];
  const DealtPart part{own.panels,
                       own.weights,
                       arguments.x,
                       own.y,
                       arguments.constant_weights,
                       {block_index() - first, arguments.ends[index] - first}};
  int loop = arguments.loops[index];
  static_cast<void>(((loop-- == 0 && (Loops::run(part), true)) || ...));
}

}  // namespace qj::gpu
