// The decode family: a matmul of a few tokens, bound by memory, in one launch.
//
// A block owns a few tiles of rows over all of k, and deals the tiles out to its warps, k slowest. Each warp converts
// the activations that it needs for itself, so warps meet only to add up their sums, in a fixed order.
#pragma once

#include "columns.cuh"
#include "decode_jobs.cuh"
#include "dot_columns.cuh"
#include "ring.cuh"
#include "variants.cuh"

namespace qj::gpu {

/// One warp's equal share of the tiles of a panel, rows fastest. The warps take k tiles side by side, so that together
/// they read memory in long runs. The k tiles left over are cut up across their rows.
template <class Plan, int kTiles>
class WarpShare {
  static constexpr int kWarps = Plan::kWarps;

 public:
  QJ_DEVICE WarpShare(const WeightMatrix& matrix, int expert, int first_row_tile, u32 row_tiles, u32 warp)
      : matrix_(matrix), expert_(expert), first_row_tile_(first_row_tile), row_tiles_(static_cast<int>(row_tiles)) {
    const u32 first = warp * row_tiles * kLeftOver / kWarps;
    const u32 first_k_tile = warp * kLeftOver / kWarps;
    left_ = static_cast<int>(kTiles / kWarps * row_tiles + (warp + 1) * row_tiles * kLeftOver / kWarps - first);
    tail_ = {static_cast<int>(first - first_k_tile * row_tiles), static_cast<int>(kDealt + first_k_tile)};
    at_ = kDealt > 0 ? TileIndex{0, static_cast<int>(warp)} : tail_;
  }

  [[nodiscard]] QJ_DEVICE bool done() const { return left_ == 0; }
  /// Within the panel.
  [[nodiscard]] QJ_DEVICE TileIndex at() const { return at_; }
  [[nodiscard]] QJ_DEVICE bool reaches_next_k_tile() const { return at_.row_tile + left_ > row_tiles_; }
  [[nodiscard]] QJ_DEVICE TileIndex next_k_tile() const {
    if (kLeftOver == 0 || at_.k_tile + kWarps < kDealt) return {0, at_.k_tile + kWarps};
    return at_.k_tile < kDealt ? tail_ : TileIndex{0, at_.k_tile + 1};
  }

  QJ_DEVICE TileIndex next() {
    const TileIndex index = locate<Plan>(matrix_, expert_, first_row_tile_ + at_.row_tile, at_.k_tile);
    --left_;
    if (++at_.row_tile == row_tiles_) at_ = next_k_tile();
    return index;
  }

 private:
  static constexpr int kLeftOver = kTiles % kWarps;
  static constexpr int kDealt = kTiles - kLeftOver;

  const WeightMatrix& matrix_;
  int expert_;
  int first_row_tile_;
  int row_tiles_;
  int left_;
  TileIndex at_;
  TileIndex tail_;  // the first of its share of those left over
};

/// Starts memory on the first bytes of a panel. This needs no barrier and few arguments, so it can go out half a
/// microsecond before any copy. More than about a memory latency's worth only delays the activations.
template <class Weights, class Plan>
QJ_DEVICE void prefetch_panel(const WeightMatrix& weights, int first_row_tile) {
  constexpr i64 kBytes = 24 << 10 >> Plan::kGated;
  const i64 first = first_row_tile * Weights::Tile::row_tile_bytes(weights);
  const i64 left = (Weights::Tile::matrix_bytes(weights) - first) & -16;
  if constexpr (kGpu.bulk_copies)
    for (int half = 0; half <= Plan::kGated && left > 0; ++half)
      prefetch_bulk(locate<Plan>(weights, 0, half, 0).bytes_in(weights) + first,
                    static_cast<int>(lesser(kBytes, left)));
}

template <class Plan>
inline constexpr int kTileSums = kTileRows / 2 * Plan::kTokens;

/// [warp][pair of rows][token]
template <class Plan>
using WarpSums = Float2[Plan::kWarps][Plan::kPanelTiles * kTileSums<Plan>];

/// Adds up the warps' sums of a job, and writes them out. A thread takes a pair of rows, of one token.
template <class Plan, class Arguments, class Jobs>
QJ_DEVICE void write_job(const Arguments& arguments, const Jobs& jobs, const DecodeJob& job,
                         const WarpSums<Plan>& sums) {
  constexpr bool kScaled = kIsScaled<typename Plan::Out>;
  constexpr int kRun = kScaled ? kScaledCodes / 2 : 1;  // of one token's pairs, in neighbouring threads
  const int count = job.row_tiles * kTileSums<Plan>;
  static_assert(Plan::kThreads % (kRun * Plan::kTokens) == 0);
  const int token = thread_index() / kRun % Plan::kTokens;
  const int line = jobs.line(job, token);
  for (int i = thread_index(); (kScaled ? i - lane_index() : i) < count; i += Plan::kThreads) {
    const int pair = (kScaled ? lesser(i, count - 1) : i) / (kRun * Plan::kTokens) * kRun + i % kRun;
    const int row = job.first_row_tile * kTileRows + pair * 2;
    const auto total = [&](bool up) {
      const Affine terms = affine_of<Plan>(arguments.y, arguments.gating, up, job.expert, row, arguments.weights.rows);
      const int tiles_of_the_other = Plan::kGated ? pair / (kTileRows / 2) + (up ? 1 : 0) : 0;
      const int at = pair * Plan::kTokens + token + tiles_of_the_other * kTileSums<Plan>;
      Float2 sum = sums[0][at];
      QJ_UNROLL
      for (int other = 1; other < Plan::kWarps; ++other) sum = sum + sums[other][at];
      return terms(sum);
    };
    Float2 result = total(false);
    if constexpr (Plan::kGated)
      result = job.expert < 0 ? result : activate(arguments.gating.formula, result, total(true));
    if constexpr (kScaled)
      store_scaled<2>(arguments.y, line, row, {{result.x, result.y}}, line >= 0 && i < count);
    else if (line >= 0 && !(Plan::kExperts && job.expert < 0 && arguments.y.accumulate))  // -0 + 0 is not -0
      PairStore<typename Plan::Out>(arguments.y, row, arguments.weights.rows).write(result, line);
  }
}

/// Plan: In, Out, kK, kTokens, kWarps, kPanelTiles (the most in a panel), kDepth, kGated, kExperts, kThreads and
/// kSharedBytes. The arguments are MatmulArguments, or a DealtPart.
template <class Weights, class Plan, template <class, class, int, int> class ColumnsOf,
          template <class, class> class JobsOf, class Arguments>
QJ_DEVICE void decode(const Arguments& arguments, Crew crew = {block_index(), block_count()}) {
  using Columns = ColumnsOf<Weights, typename Plan::In, Plan::kTokens, Plan::kK>;
  using Jobs = JobsOf<Plan, Arguments>;
  using Ring = WeightRing<typename Weights::Tile, Plan::kDepth>;
  constexpr int kTiles = divide_up(Plan::kK, Weights::kTileK);
  struct Shared {
    typename Ring::Storage rings[Plan::kWarps];
    typename Columns::Storage columns[Plan::kWarps];
    WarpSums<Plan> sums;
    Codebook<Weights> codebook;
    typename Jobs::Storage jobs;
  };
  auto& shared = shared_as<Shared, Plan::kSharedBytes>();
  const EvenPanels& panels = arguments.panels;

  allow_next_kernel();
  if (!arguments.constant_weights && !Plan::kExperts) await_previous_kernel();
  if (thread_index() == 0 && !Plan::kExperts)
    prefetch_panel<Weights, Plan>(arguments.weights, panels.first_row_tile(panels.token_tiles.quotient(crew.block))
                                                         << kBandShift<Plan>);
  // A codebook's reads would queue behind the weights. One that is worked out can wait until those are on their way.
  constexpr bool kCodebookFirst = Weights::kCodebookIsStored || Plan::kExperts;
  if constexpr (kCodebookFirst) shared.codebook.load(Plan::kThreads);
  const int warp = warp_index();
  const int lane = lane_index();
  Ring ring(shared.rings[warp], arguments.weights, lane);

  Jobs jobs(arguments, shared.jobs, crew);
  for (bool first = true; !jobs.done(); first = false) {
    const DecodeJob job = jobs.next();
    const int row_tiles = job.row_tiles << Plan::kGated;
    WarpShare<Plan, kTiles> share(arguments.weights, job.expert, job.first_row_tile << Plan::kGated,
                                  job.expert < 0 ? 0 : row_tiles, warp);
    auto ahead = share;
    ring.fetch_first(ahead);
    // If the rings hold most of the panel, few refills wait on the activations, which would queue behind a full ring.
    const bool activations_first = 2 * row_tiles * kTiles <= 3 * Plan::kWarps * Plan::kDepth;
    if (!activations_first) ring.fetch_rest(ahead);

    if (!kCodebookFirst && first) shared.codebook.load(Plan::kThreads);
    sync_block();  // the codebook is in, and the last job's sums are out
    for (int i = lane; i < row_tiles * kTileSums<Plan>; i += kWarpSize) shared.sums[warp][i] = {};
    sync_warp();
    Columns columns(shared.columns[warp], arguments.x, jobs.inputs(job), lane);
    await_previous_kernel();
    if (!share.done()) columns.prefetch(share.at().k_tile);
    if (activations_first) ring.fetch_rest(ahead);

    while (!share.done()) {
      const int k_tile = share.at().k_tile;
      columns.convert();
      if (share.reaches_next_k_tile()) columns.prefetch(share.next_k_tile().k_tile);
      do {
        ring.wait(ahead);
        typename Weights::Decoder decoder(ring.tile(k_tile), shared.codebook.words());
        const Float2 product = columns.multiply(decoder);
        Float2& sum = shared.sums[warp][share.at().row_tile * kTileSums<Plan> + lane / Columns::kWays];
        if (lane % Columns::kWays == 0) sum = sum + product;
        ring.refill(ahead);
        share.next();
      } while (!share.done() && share.at().k_tile == k_tile);
    }

    sync_block();
    write_job<Plan>(arguments, jobs, job, shared.sums);
  }
}

}  // namespace qj::gpu
