// The decode family: a matmul of a few tokens, bound by memory, in one launch.
//
// A block owns a few tiles of rows over all of k, and deals the tiles out to its warps, k slowest. Each warp converts
// the activations that it needs straight into registers, so warps meet only to add up their sums, in a fixed order.
#pragma once

#include "columns.cuh"
#include "ring.cuh"

namespace qj::gpu {

/// One warp's equal share of the tiles of a panel, rows fastest.
class WarpShare {
 public:
  QJ_DEVICE WarpShare(int first_row_tile, u32 row_tiles, u32 k_tiles, u32 warp, u32 warps)
      : first_row_tile_(first_row_tile), row_tiles_(static_cast<int>(row_tiles)) {
    const u32 first = warp * row_tiles * k_tiles / warps;
    left_ = static_cast<int>((warp + 1) * row_tiles * k_tiles / warps - first);
    k_tile_ = static_cast<int>(warp * k_tiles / warps);
    row_ = static_cast<int>(first) - k_tile_ * row_tiles_;
  }

  [[nodiscard]] QJ_DEVICE bool done() const { return left_ == 0; }
  [[nodiscard]] QJ_DEVICE int row() const { return row_; }
  [[nodiscard]] QJ_DEVICE int k_tile() const { return k_tile_; }
  [[nodiscard]] QJ_DEVICE bool reaches_next_k_tile() const { return row_ + left_ > row_tiles_; }

  QJ_DEVICE TileIndex next() {
    const TileIndex index{first_row_tile_ + row_, k_tile_};
    --left_;
    if (++row_ == row_tiles_) {
      row_ = 0;
      ++k_tile_;
    }
    return index;
  }

 private:
  int first_row_tile_;
  int row_tiles_;
  int left_;
  int row_;
  int k_tile_;
};

/// Starts memory on the first bytes of a panel. This needs no barrier and few arguments, so it can go out half a
/// microsecond before any copy. More than about a memory latency's worth only delays the activations.
template <class Weights>
QJ_DEVICE void prefetch_panel(const WeightMatrix& weights, int first_row_tile) {
  constexpr i64 kBytes = 24 << 10;
  const i64 first = first_row_tile * Weights::Tile::row_tile_bytes(weights);
  const i64 left = (i64{weights.rows} * weights.row_bytes - first) & -16;
  if (left > 0) prefetch_bulk(weights.bytes + first, static_cast<int>(lesser(kBytes, left)));
}

/// Plan: In, Out, kK, kTokens, kWarps, kPanelTiles (the most in a panel), kDepth, kThreads and kSharedBytes.
template <class Weights, class Plan>
QJ_DEVICE void decode(const MatmulArguments& arguments) {
  using Columns = TokenColumns<Weights, typename Plan::In, Plan::kTokens, Plan::kK>;
  using Ring = WeightRing<typename Weights::Tile, Plan::kDepth, 1, true>;
  constexpr int kTileSums = kTileRows / 2 * Plan::kTokens;
  struct Shared {
    typename Ring::Storage rings[Plan::kWarps];
    Float2 sums[Plan::kWarps][Plan::kPanelTiles * kTileSums];  // [warp][pair of rows][token]
    Codebook<Weights> codebook;
  };
  auto& shared = shared_as<Shared, Plan::kSharedBytes>();
  const EvenPanels& panels = arguments.panels;

  allow_next_kernel();
  if (!arguments.constant_weights) await_previous_kernel();
  if (thread_index() == 0)
    prefetch_panel<Weights>(arguments.weights, panels.first_row_tile(panels.token_tiles.quotient(block_index())));
  const int warp = warp_index();
  const int lane = lane_index();
  Ring ring(shared.rings[warp], arguments.weights, lane);

  for (int job = block_index(); job < panels.tiles; job += block_count()) {
    const int panel = panels.token_tiles.quotient(job);
    const int first_token = panels.token_tiles.remainder(job) * Plan::kTokens;
    const int first_row_tile = panels.first_row_tile(panel);
    const int row_tiles = panels.row_tiles(panel);
    WarpShare share(first_row_tile, row_tiles, divide_up(Plan::kK, Weights::kTileK), warp, Plan::kWarps);
    WarpShare ahead = share;
    ring.fetch_first(ahead);
    ring.fetch_rest(ahead);

    shared.codebook.load(Plan::kThreads);
    sync_block();  // the codebook is in, and the last job's sums are out
    for (int i = lane; i < row_tiles * kTileSums; i += kWarpSize) shared.sums[warp][i] = {};
    sync_warp();
    Columns columns(arguments.x, first_token, lane);
    await_previous_kernel();
    if (!share.done()) columns.prefetch(share.k_tile());

    while (!share.done()) {
      const int k_tile = share.k_tile();
      columns.convert();
      if (share.reaches_next_k_tile()) columns.prefetch(k_tile + 1);
      do {
        ring.wait();
        typename Weights::Decoder decoder(ring.tile(0, k_tile), shared.codebook.words());
        const Float2 product = columns.multiply(decoder);
        ring.refill(ahead);
        Float2& sum = shared.sums[warp][share.row() * kTileSums + lane / Columns::kWays];
        if (lane % Columns::kWays == 0) sum = sum + product;
        share.next();
      } while (!share.done() && share.k_tile() == k_tile);
    }

    sync_block();
    for (int i = thread_index(); i < row_tiles * kTileSums; i += Plan::kThreads) {
      const int token = first_token + i % Plan::kTokens;
      const PairWriter<typename Plan::Out> writer(arguments.y, first_row_tile * kTileRows + i / Plan::kTokens * 2,
                                                  arguments.weights.rows);
      Float2 sum = shared.sums[0][i];
      QJ_UNROLL
      for (int other = 1; other < Plan::kWarps; ++other) sum = sum + shared.sums[other][i];
      if (token < arguments.x.tokens) writer.write(sum, token);
    }
  }
}

}  // namespace qj::gpu
