// The one parameter of each kind of kernel, as the launcher fills it in. Strides count elements.
#pragma once

#include "schedule.cuh"
#include "types.cuh"

namespace qj::gpu {

/// Packed tiles, or rows of GGUF blocks.
struct WeightMatrix {
  const u8* bytes;
  int rows;
  int row_bytes;  // unpacked
  int k_tiles;

  [[nodiscard]] QJ_EVERYWHERE int row_tiles() const { return divide_up(rows, kTileRows); }
};

struct Activations {
  const void* values;
  i64 stride;
  int tokens;
};

struct Output {
  void* values;
  i64 stride;
  const float* bias;  // or null
  bool accumulate;
};

/// Where the blocks that share a tile meet. Each warp has two slots of sums and one counter, which starts at zero.
struct PartialSums {
  Vector<float, 4>* slots;
  u32* counters;
};

struct MatmulArguments {
  TensorMap staged;            // f16 activations, for the families that do not read `x` themselves
  const float* token_factors;  // what undoes each staged token's scaling; null if they are the caller's own
  WeightMatrix weights;
  Activations x;
  Output y;
  Schedule schedule;
  PartialSums partial;
  bool constant_weights;
};

struct StageArguments {
  Activations x;
  Half* staged;
  int staged_stride;
  float* token_factors;
  u32* counters;
  int counter_count;
};

struct ConvertArguments {
  WeightMatrix from;
  u8* to;
};

struct DequantizeArguments {
  WeightMatrix weights;
  int k;
  const int* chosen_rows;  // or null
  int chosen_count;
  void* values;
  i64 stride;
};

}  // namespace qj::gpu
