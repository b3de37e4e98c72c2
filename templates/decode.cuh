// The decode family: a matmul of a few tokens, bound by memory, in one launch.
//
// A block owns a few tiles of rows over all of k, and deals the tiles out to its warps, k slowest. Each warp converts
// the activations that it needs straight into registers, so warps meet only to add up their sums, in a fixed order.
// A block takes half a multiprocessor, and the next kernel fills its rings in the other half meanwhile.
#pragma once

#include "codes.cuh"
#include "ring.cuh"
#include "scaling.cuh"

namespace qj::gpu {

/// One k tile of up to four tokens, as the B operands of all its MMA steps.
///
/// The MMA has eight columns, so a token is spread over several: its k is cut into sections, and each section has one
/// column for its even steps and one for its odd steps. A step multiplies all eight columns, and only those that were
/// meant for it are kept. Thread t of a quad receives the sums of token t / kSections, section t % kSections.
template <class Weights, class In, int kTokens, int kK>
class TokenColumns {
 public:
  static constexpr int kSections = 4 / kTokens;
  static constexpr int kSectionSteps = Weights::kTileK / kStepK / kSections;
  static_assert(kSectionSteps % 2 == 0);

  QJ_DEVICE TokenColumns(const Activations& x, int first_token, int lane)
      : row_(static_cast<const In*>(x.values) + lesser(first_token + lane / 8 / kSections, x.tokens - 1) * x.stride),
        first_k_(lane / 8 % kSections * kSectionSteps * kStepK + k_of_pair(lane / 4 % 2 * 2, lane % 4, Weights::kRun)),
        aligned_(rows_aligned<In, 2>(x.values, x.stride)),
        lane_(lane) {}

  /// Starts loading the tile that the next call to convert() takes.
  QJ_DEVICE void prefetch(int k_tile) {
    const auto offset = [](int i) { return k_of_pair(i / 2 * 4 + i % 2, 0, Weights::kRun); };
    if constexpr (kK % Weights::kTileK == 0)
      load_vectors(loaded_, row_ + k_tile * Weights::kTileK + first_k_, 0, offset, Weights::kTileK, aligned_);
    else
      load_vectors(loaded_, row_, k_tile * Weights::kTileK + first_k_, offset, kK, aligned_);
  }

  QJ_DEVICE void convert() {
    float peak = 0;
    QJ_UNROLL
    for (const auto& pair : loaded_) peak = max_magnitude(peak, max_magnitude(widen(pair.at[0]), widen(pair.at[1])));
    const TokenScale scale(max_over_lanes<8>(peak));
    QJ_UNROLL
    for (int i = 0; i < kSectionSteps; ++i)
      operands_[i / 2][i % 2] = to_half2(Float2{widen(loaded_[i].at[0]), widen(loaded_[i].at[1])} * scale.gain());
    factor_ = shuffle(scale.factor, lane_ % 4 * 8);
  }

  /// The thread's two rows times its token, over the decoder's tile.
  QJ_DEVICE Float2 multiply(typename Weights::Decoder& decoder) const {
    const RowGain<Weights, 0> gain(decoder.peak());
    decoder.set_gain(gain.gain());
    float sums[kSections][2][4] = {};
    for_each_chunk<Weights::kTileK / kChunkK>([&](auto chunk) {
      Fragment weights[kChunkSteps];
      decoder.decode(chunk, weights);
      QJ_UNROLL
      for (int i = 0; i < kChunkSteps; ++i) {
        const int step = chunk.kValue * kChunkSteps + i;
        mma(sums[step / kSectionSteps][step % 2], weights[i], operands_[step % kSectionSteps / 2]);
      }
    });
    Float2 mine{};
    QJ_UNROLL
    for (int section = 0; section < kSections; ++section) {
      const auto& [even, odd] = sums[section];
      if (lane_ % kSections == section) mine = {even[0] + odd[1], even[2] + odd[3]};
    }
    mine = mine * gain.factor() * factor_;
    QJ_UNROLL
    for (int mask = 1; mask < kSections; mask *= 2)
      mine = mine + Float2{shuffle_xor(mine.x, mask), shuffle_xor(mine.y, mask)};
    return mine;
  }

 private:
  const In* row_;
  int first_k_;
  bool aligned_;
  int lane_;
  Vector<In, 2> loaded_[kSectionSteps];
  Half2 operands_[kSectionSteps / 2][2];
  float factor_ = 0;
};

/// One warp's equal share of the tiles of a panel, rows fastest.
class WarpShare {
 public:
  QJ_DEVICE WarpShare(int first_row_tile, int row_tiles, int k_tiles, int warp, int warps)
      : first_row_tile_(first_row_tile), row_tiles_(row_tiles) {
    const int first = warp * row_tiles * k_tiles / warps;
    left_ = (warp + 1) * row_tiles * k_tiles / warps - first;
    row_ = first % row_tiles;
    k_tile_ = first / row_tiles;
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

/// Plan: In, Out, kK, kTokens, kWarps, kPanelTiles (the most in a panel), kDepth and kSharedBytes.
template <class Weights, class Plan>
QJ_DEVICE void decode(const MatmulArguments& arguments) {
  using Columns = TokenColumns<Weights, typename Plan::In, Plan::kTokens, Plan::kK>;
  using Ring = WeightRing<typename Weights::Tile, Plan::kDepth, 1, true>;
  constexpr int kThreads = Plan::kWarps * kWarpSize;
  constexpr int kPanelPairs = Plan::kPanelTiles * kTileRows / 2;
  struct Shared {
    typename Ring::Storage rings[Plan::kWarps];
    Float2 sums[Plan::kWarps][kPanelPairs * Plan::kTokens];  // [warp][pair of rows][token]
    Codebook<Weights> codebook;
  };
  auto& shared = shared_as<Shared, Plan::kSharedBytes>();
  const Schedule& schedule = arguments.schedule;
  const int warp = warp_index();
  const int lane = lane_index();

  allow_next_kernel();
  Ring ring(shared.rings[warp], arguments.weights, lane);
  if (!arguments.constant_weights) await_previous_kernel();

  for (int job = block_index(); job < schedule.tiles(); job += block_count()) {
    // Panels differ by at most one tile of rows, and the taller ones come first.
    const int panel = job / schedule.token_tiles;
    const int first_token = job % schedule.token_tiles * Plan::kTokens;
    const int height = arguments.weights.row_tiles() / schedule.panels;
    const int taller = arguments.weights.row_tiles() % schedule.panels;
    const int first_row_tile = panel * height + lesser(panel, taller);
    const int row_tiles = height + (panel < taller ? 1 : 0);

    WarpShare share(first_row_tile, row_tiles, divide_up(Plan::kK, Weights::kTileK), warp, Plan::kWarps);
    WarpShare ahead = share;
    ring.start(ahead);
    shared.codebook.load(kThreads);
    sync_block();  // the codebook is in, and the last job's sums are out
    for (int i = lane; i < kPanelPairs * Plan::kTokens; i += kWarpSize) shared.sums[warp][i] = {};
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
        typename Weights::Decoder decoder(ring.tile(0, k_tile), shared.codebook.words);
        const Float2 product = columns.multiply(decoder);
        ring.refill(ahead);
        Float2& sum = shared.sums[warp][(share.row() * kWarpSize + lane) / Columns::kSections];
        if (lane % Columns::kSections == 0) sum = sum + product;
        share.next();
      } while (!share.done() && share.k_tile() == k_tile);
    }

    sync_block();
    for (int i = thread_index(); i < row_tiles * kTileRows / 2 * Plan::kTokens; i += kThreads) {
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
