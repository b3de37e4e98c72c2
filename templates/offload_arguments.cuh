// The parameters of the kernels in offload.cuh, as their launcher fills them in.
#pragma once

#include "arguments.cuh"
#include "elementwise_arguments.cuh"

namespace qj::gpu {

/// The ids as they came, and each expert's place among those that the GPU takes, or -1.
struct Placement {
  const int* ids;
  const int* places;
  int experts;

  [[nodiscard]] QJ_EVERYWHERE int place_of(int slot) const {
    return is_expert(ids[slot], experts) ? places[ids[slot]] : -1;
  }
};

struct SelectArguments {
  Placement placement;
  int slots;
  int first;  // place of the batch
  int count;
  int* ids;
};

struct BlankArguments {
  Placement placement;
  int slots;
  u8* y;
  i64 pitch;  // in bytes
  int columns;
  int element_bytes;
};

struct alignas(8) RowMove {
  int from;
  int to;
};

struct GatherArguments {
  const RowMove* moves;
  int count;
  int row_bytes;
  const u8* from;
  u8* to;
  i64 from_pitch;
  i64 to_pitch;
};

/// There is a line of jobs for each move, from a line of sums to one of y.
struct MergeArguments {
  Elementwise lines;
  const RowMove* moves;
};

}  // namespace qj::gpu
