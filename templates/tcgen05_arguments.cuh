// The tcgen05 family's tile, and its kernels' parameters.
#pragma once

#include "arguments.cuh"

namespace qj::gpu {

/// What one block fetches of x, and of the weights, at a time. Each has one F8_128x4 tile of scales.
struct ScaledTile {
  static constexpr int kRows = ScaleOrder::kRows;
  static constexpr int kK = ScaleOrder::kColumns * kScaledCodes;
  static constexpr int kBytes = kRows * kK;
  static constexpr int kScaleBytes = ScaleOrder::kTileBytes;
};

/// An MXFP8 matrix, for the copy engine. A box is a ScaledTile's.
struct ScaledMaps {
  TensorMap codes;   // in the 128-byte swizzle
  TensorMap scales;  // a tile to a row
};

struct Tcgen05Arguments {
  ScaledMaps x;
  ScaledMaps weights[2];  // gate and up, or the one twice
  Schedule schedule;      // of pairs of blocks, and so of two tiles of tokens at a time
  int rows;
  int tokens;
  bool constant_weights;
  bool read_once;
  Output y;
  Gating gating;
};

/// Either may be null, if x has it in that form already.
struct RealignArguments {
  Activations x;
  int k;
  u8* codes;  // contiguous
  BlockScales<u8> scales;
};

}  // namespace qj::gpu
