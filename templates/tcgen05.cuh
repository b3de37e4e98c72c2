// The tcgen05 family: a persistent matmul of MXFP8 by MXFP8, for tensor cores that apply the scales themselves.
//
// Blocks work in pairs, and one MMA serves both. Each block fetches 128 tokens and 128 rows of weights: gate's in the
// leader and up's in the other, or else two neighbouring stretches of rows. Each gets the sums of its own tokens with
// all 256 rows, a token to a lane of its tensor memory. One warp fetches, one warp of the leader multiplies, and four
// warps write the last tile meanwhile.
//
// Two sets of sums would fill tensor memory and leave no room for scales, so they overlap by one chunk of columns:
//
//   0           224   256          480    500        504               512
//   | even tiles |  both |  odd tiles |    | x's scales | weights' scales |
//
// The writers read the shared chunk first, and the next tile's MMAs start as soon as they have.
#pragma once

#include "ring.cuh"
#include "tcgen05_descriptors.cuh"
#include "tcgen05_epilogue.cuh"
#include "tcgen05_primitives.cuh"

namespace qj::gpu {

/// Plan: Out, kGated, kStages and kSharedBytes.
template <class Plan>
class Tcgen05 {
  using Tile = ScaledTile;
  using Cursor = RingCursor<Plan::kStages>;

  static constexpr int kWriterWarps = Tile::kRows / kWarpSize;  // they come first, so that warp w has quarter w
  static constexpr int kFetchWarp = kWriterWarps;
  static constexpr int kMmaWarp = kWriterWarps + 1;
  static_assert(Plan::kThreads == (kMmaWarp + 1) * kWarpSize);
  static constexpr u16 kBothBlocks = 0b11;
  static constexpr int kStageBytes = 2 * Tile::kBytes + 3 * Tile::kScaleBytes;

  // Columns of tensor memory.
  static constexpr int kColumns = 512;
  static constexpr int kSumColumns = 2 * Tile::kRows;
  static constexpr int kOddSums = kSumColumns - kChunkColumns;
  static constexpr int kScaleColumns = Tile::kRows / kWarpSize;
  static constexpr int kWeightScales = kColumns - 2 * kScaleColumns;
  static constexpr int kInputScales = kWeightScales - kScaleColumns;
  static_assert(kOddSums + kSumColumns <= kInputScales);

  struct Shared {
    alignas(1024) u8 x[Plan::kStages][Tile::kBytes];
    u8 weights[Plan::kStages][Tile::kBytes];
    u8 x_scales[Plan::kStages][Tile::kScaleBytes];
    u8 weight_scales[Plan::kStages][2][Tile::kScaleBytes];
    ChunkStore<typename Plan::Out> stores[kWriterWarps];
    Barrier full[Plan::kStages];  // only the leader's, which count the bytes of both blocks
    Barrier free[Plan::kStages];
    Barrier summed;             // a phase for each tile, so its parity says which sums are the tile's
    Barrier shared_chunk_read;  // likewise, but only the leader's
    u32 tensor_memory;
  };

 public:
  QJ_DEVICE static void run(const Tcgen05Arguments& arguments) { Tcgen05(arguments).run(); }

 private:
  QJ_DEVICE explicit Tcgen05(const Tcgen05Arguments& arguments)
      : arguments_(arguments),
        shared_(shared_as<Shared, Plan::kSharedBytes>()),
        k_tiles_(arguments.schedule.k_tiles()) {}

  QJ_DEVICE void run() const {
    const int warp = warp_index();
    if (warp == kFetchWarp && elect_one()) set_up();
    sync_cluster();  // which also makes sure that the other block has started, as allocating requires
    sync_warp();
    if (warp == kMmaWarp) allocate_tensor_memory<kColumns>(shared_.tensor_memory);
    fence_before_sync();
    sync_block();
    fence_after_sync();
    allow_next_kernel();  // no sooner, or it might take the tensor memory and then wait for this one

    if (warp < kWriterWarps) {
      write_tiles(warp);
    } else if (warp == kFetchWarp) {
      if (elect_one()) fetch_tiles();
    } else if (rank() == 0) {
      if (elect_one()) multiply_tiles();
    }

    sync_warp();
    fence_before_sync();
    sync_cluster();
    sync_warp();
    fence_after_sync();
    if (warp == kMmaWarp) free_tensor_memory<kColumns>(shared_.tensor_memory);
  }

  QJ_DEVICE void set_up() const {
    for (Barrier& full : shared_.full) barrier_init(full, 1);
    for (Barrier& free : shared_.free) barrier_init(free, 1);
    barrier_init(shared_.summed, 1);
    barrier_init(shared_.shared_chunk_read, 2 * kWriterWarps);
    publish_barriers();
    prefetch_map(arguments_.weights[rank()].codes);
    for (const ScaledMaps& half : arguments_.weights) prefetch_map(half.scales);
    prefetch_map(arguments_.x.codes);
    prefetch_map(arguments_.x.scales);
  }

  QJ_DEVICE static int rank() { return block_index() & 1; }
  QJ_DEVICE static int first_tile() { return block_index() >> 1; }
  /// The last pair's second block may have no tokens. It still fetches its half of the weights, and zeros for x.
  QJ_DEVICE static int token_tile(TilePlace place) { return 2 * place.token_tile + rank(); }
  QJ_DEVICE static int row_tile(TilePlace place, int half) {
    return Plan::kGated ? place.panel : 2 * place.panel + half;
  }

  /// Calls body(place, parity) for each of the pair's tiles. The parity takes turns, from 0. Returns the next.
  template <class Body>
  QJ_DEVICE u32 for_each_tile(Body body) const {
    u32 parity = 0;
    QJ_NO_UNROLL
    for (int tile = first_tile(); tile < arguments_.schedule.whole_tiles(); tile += block_count() >> 1, parity ^= 1)
      body(arguments_.schedule.place(tile), parity);
    return parity;
  }

  // ---- Fetching

  QJ_DEVICE void fetch_tiles() const {
    int early = arguments_.constant_weights ? lesser(int{Plan::kStages}, k_tiles_) : 0;
    for (int k = 0; k < early; ++k) fetch_weights(k, arguments_.schedule.place(first_tile()), k);
    await_previous_kernel();

    Cursor cursor;
    for_each_tile([&](TilePlace place, u32 /*parity*/) {
      QJ_NO_UNROLL
      for (int k = 0; k < k_tiles_; ++k, cursor.advance()) {
        barrier_wait(shared_.free[cursor.stage], cursor.lap ^ 1);
        if (k >= early) fetch_weights(cursor.stage, place, k);
        fetch_input(cursor.stage, place, k);
      }
      early = 0;
    });
    // The block must outlive the arrivals that are on their way to it.
    for (int i = 0; i < Plan::kStages; ++i, cursor.advance()) barrier_wait(shared_.free[cursor.stage], cursor.lap ^ 1);
  }

  /// Opens the stage.
  QJ_DEVICE void fetch_weights(int stage, TilePlace place, int k) const {
    Barrier& full = shared_.full[stage];
    if (rank() == 0) barrier_arrive_expecting(full, 2 * kStageBytes);
    copy_box_for_pair(shared_.weights[stage], arguments_.weights[rank()].codes, k * Tile::kK,
                      row_tile(place, rank()) * Tile::kRows, full, arguments_.read_once);
    QJ_UNROLL
    for (int half = 0; half < 2; ++half)
      copy_box_for_pair(shared_.weight_scales[stage][half], arguments_.weights[half].scales, 0,
                        row_tile(place, half) * k_tiles_ + k, full, false);
  }

  QJ_DEVICE void fetch_input(int stage, TilePlace place, int k) const {
    Barrier& full = shared_.full[stage];
    copy_box_for_pair(shared_.x[stage], arguments_.x.codes, k * Tile::kK, token_tile(place) * Tile::kRows, full, false);
    copy_box_for_pair(shared_.x_scales[stage], arguments_.x.scales, 0, token_tile(place) * k_tiles_ + k, full, false);
  }

  // ---- Multiplying

  QJ_DEVICE void multiply_tiles() const {
    const u32 memory = shared_.tensor_memory;
    Cursor cursor;
    const u32 next = for_each_tile([&](TilePlace /*place*/, u32 parity) {
      // The writers then are done with the tile before that one too, whose other columns this one takes.
      barrier_wait(shared_.shared_chunk_read, parity ^ 1);
      QJ_NO_UNROLL
      for (int k = 0; k < k_tiles_; ++k, cursor.advance()) {
        barrier_wait(shared_.full[cursor.stage], cursor.lap);
        fence_after_sync();
        multiply_stage(cursor.stage, memory, memory + parity * kOddSums, k > 0);
        barrier_arrive_after_mmas(shared_.free[cursor.stage], kBothBlocks);
      }
      barrier_arrive_after_mmas(shared_.summed, kBothBlocks);
    });
    barrier_wait(shared_.shared_chunk_read, next ^ 1);  // to outlive these arrivals too
  }

  /// Copies of scales and MMAs run in the order in which they start, so one place for the scales serves every stage.
  QJ_DEVICE void multiply_stage(int stage, u32 memory, u32 sums, bool add) const {
    start_scale_copy(memory + kInputScales, describe_scales(shared_.x_scales[stage]));
    QJ_UNROLL
    for (int half = 0; half < 2; ++half)
      start_scale_copy(memory + kWeightScales + half * kScaleColumns,
                       describe_scales(shared_.weight_scales[stage][half]));
    QJ_UNROLL
    for (int step = 0; step < Tile::kK / kScaledCodes; ++step)
      start_scaled_mma(sums, describe_codes(&shared_.x[stage][step * kScaledCodes]),
                       describe_codes(&shared_.weights[stage][step * kScaledCodes]),
                       describe_scaled_mma(2 * Tile::kRows, kSumColumns, step), memory + kInputScales,
                       memory + kWeightScales, add || step > 0);
  }

  // ---- Writing

  QJ_DEVICE void write_tiles(int warp) const {
    constexpr int kResults = Plan::kGated ? Tile::kRows : kSumColumns;
    const u32 lanes = shared_.tensor_memory + (warp * kWarpSize << 16);
    const Output& y = arguments_.y;
    const Gating& gating = arguments_.gating;
    await_previous_kernel();
    for_each_tile([&](TilePlace place, u32 parity) {
      const u32 sums = lanes + parity * kOddSums;
      const int first_token = token_tile(place) * Tile::kRows + warp * kWarpSize;
      barrier_wait(shared_.summed, parity);
      fence_after_sync();
      QJ_NO_UNROLL
      for (int done = 0; done < kResults; done += kChunkColumns) {
        const int own = parity == 0 ? kResults - kChunkColumns - done : done;  // from the shared chunk on
        SumChunk results;
        SumChunk up;
        sync_warp();  // its lanes must load as one
        load_columns(results, sums + own);
        if constexpr (Plan::kGated) load_columns(up, sums + Tile::kRows + own);
        if (done == 0) release_shared_chunk();
        if (first_token >= arguments_.tokens) break;

        const int column = place.panel * kResults + own;
        apply_affine(results, y.bias, y.multiplier, column, arguments_.rows);
        if constexpr (Plan::kGated) {
          apply_affine(up, gating.up_bias, gating.up_multiplier, column, arguments_.rows);
          QJ_UNROLL
          for (int i = 0; i < kChunkPairs; ++i) results[i] = activate(gating.formula, results[i], up[i]);
        }
        shared_.stores[warp].write(results, arguments_, first_token, column);
      }
    });
  }

  QJ_DEVICE void release_shared_chunk() const {
    fence_before_sync();
    sync_warp();
    if (lane_index() == 0) barrier_arrive_in(shared_.shared_chunk_read, 0);
  }

  const Tcgen05Arguments& arguments_;
  Shared& shared_;
  int k_tiles_;
};

}  // namespace qj::gpu
