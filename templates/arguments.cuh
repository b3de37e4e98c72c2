// The one parameter of each kind of kernel, as the launcher fills it in. Strides count elements.
#pragma once

#include "activation.cuh"
#include "mxfp8.cuh"
#include "schedule.cuh"
#include "types.cuh"

namespace qj::gpu {

/// Those of unpacked weights, where the format keeps them apart.
struct WeightScales : BlockScales<const u8> {
  // From these bytes to those of up, and of the next expert.
  i64 up_offset = 0;
  i64 expert_bytes = 0;
  int up_row = 0;  // the row that up starts at: in a fused weight, it has no array of its own
};

/// Packed tiles, or rows of GGUF blocks.
struct WeightMatrix {
  const u8* bytes;
  int rows;
  int row_bytes;  // unpacked
  int row_tiles;
  int k_tiles;
  bool read_once;  // so it should leave L2 first, and not push out activations, sums and code
  // From these bytes to those of up, and of the next expert.
  i64 up_offset = 0;
  i64 expert_bytes = 0;
  WeightScales scales{};
};

struct Activations {
  const void* values;
  i64 stride;
  int tokens;
  BlockScales<const u8> scales{};  // of MXFP8
};

struct Output {
  void* values;
  i64 stride;
  const float* bias;        // or null
  const float* multiplier;  // of the product, or null
  bool accumulate;
  BlockScales<u8> scales{};  // of MXFP8
};

/// What a gated matmul has beyond the gate's Output.
struct Gating {
  const float* up_bias;
  const float* up_multiplier;
  int bias_stride;  // from one expert's to the next's, gated or not
  GateFormula formula;
};

/// Some of one expert's slots, staged side by side from position `first`.
struct alignas(16) ExpertTile {
  int expert;
  int first;
  int tokens;
};

QJ_EVERYWHERE bool is_expert(int id, int experts) { return static_cast<u32>(id) < static_cast<u32>(experts); }

/// A mixture of experts' slots.
struct Routes {
  const int* ids;
  int experts;
  Divisor slots_per_input;  // for the family that reads x itself; the others get:
  ExpertTile* tiles;

  /// Or -1.
  [[nodiscard]] QJ_EVERYWHERE int expert_of(int slot) const { return is_expert(ids[slot], experts) ? ids[slot] : -1; }
};

/// The decode family groups slots by expert in batches of this many.
inline constexpr int kGroupedSlots = 256;

/// Where blocks leave their sums of the tiles that they hold only part of. A slot is a list of MMA fragments, each of
/// 16 rows x 8 tokens and one vector to a lane, rows fastest.
struct PartialSums {
  Vector<float, 4>* slots;
  Divisor row_tiles;  // in a tile
  int tile_tokens;

  [[nodiscard]] QJ_EVERYWHERE int slot_size() const { return row_tiles.value() * (tile_tokens / 8) * kWarpSize; }
  /// A block holds at most the end of one split tile and the start of another.
  [[nodiscard]] QJ_EVERYWHERE Vector<float, 4>* slot(int block, bool start_of_tile) const {
    return slots + static_cast<u32>((2 * block + (start_of_tile ? 1 : 0)) * slot_size());
  }
};

/// Grouped by when they are first needed, since each new line of 64 bytes costs a kernel a trip to L2.
struct MatmulArguments {
  TensorMap staged;  // rows of activations, for the family that has the copy engine read them

  int pace;  // the clocks between one warp's early fetch and the next's
  bool constant_weights;
  bool paired;        // blocks come in clusters of two, which the schedule counts as one, and have half of each panel
  EvenPanels panels;  // a family uses either this or the schedule
  WeightMatrix weights;  // whose members from up_offset on fall in the next line
  Schedule schedule;

  alignas(64) Activations x;  // the caller's own, or those staged in the order of lanes, with a chunk's stride in bytes
  Output y;
  const float*
      token_factors;  // what undoes each staged token's scaling; null if they are the caller's own. Or SlotTags
  PartialSums partial;
  Gating gating;
  Routes routes;
};

struct RouteArguments {
  Routes routes;
  int slots;
  int tile_tokens;
  int most_tiles;
  int* positions;  // of each slot, or -1 if it has no expert
};

/// With experts, a row of x is staged once for each of its slots.
struct Scatter {
  const int* positions;
  int slots_per_input;
  // The result of a slot with no expert is cleared, unless it is added to. The stride counts bytes.
  Output results;
  int row_bytes;
};

struct StageArguments {
  Activations x;
  void* staged;
  int staged_stride;  // of rows, in elements; or of chunks, in groups of 8 tokens
  float* token_factors;
  Scatter scatter{};
};

/// Vectors of a slot: gate goes with up, and a block of MXFP8 is two tiles high.
QJ_EVERYWHERE int reduced_per_thread(bool gated, bool scaled) { return gated && scaled ? 4 : 2; }
inline constexpr int kReducedAtOnce = 4;  // slots

struct ReduceArguments {
  Schedule schedule;
  PartialSums partial;
  Divisor jobs_per_tile;
  const float* token_factors;
  Output y;
  int rows;
  int tokens;
  Gating gating;
};

struct ConvertArguments {
  WeightMatrix from;
  u8* to;
  int matrices;             // like that one, one after another
  u8* to_scales = nullptr;  // to unpack. `from.scales` has the order and the stride of the unpacked side's, either way.
};

struct DequantizeArguments {
  WeightMatrix weights;
  int k;
  const int* chosen_rows;  // or null
  int chosen_count;
  void* values;
  i64 stride;
  const float* multiplier;  // of every weight, or null
};

inline constexpr int kQuantizedPerThread = 16;

struct QuantizeArguments {
  Activations x;
  Output y;
};

struct ExpandArguments {
  WeightMatrix weights;
  int k;
  int first_row;
  int end_row;
  void* values;
  i64 stride;
  float* row_factors;  // what undoes each row's scaling into f16
};

inline constexpr int kFinishedColumns = 2 * kWarpSize;
inline constexpr int kFinishedTokens = 8;

struct FinishArguments {
  Activations from;
  int columns;
  const float* token_factors = nullptr;
  const float* row_factors = nullptr;
  Output y{};
};

}  // namespace qj::gpu
