// The wgmma family: a persistent matmul for Hopper, from a handful of tokens up.
//
// Weights are the MMA's A operand, decoded in registers, and tokens are its columns, which may be as few as 8. One
// producer thread streams f16 activations into a ring that the whole block shares. Each consumer warp streams its own
// weights, and decodes one chunk while the tensor cores multiply the one before.
//
// With wide tiles of 16-bit weights, L2 cannot deliver both operands in time. Two blocks with neighbouring rows may
// then pair up: each copies half of every stage to both, and a stage is free once the consumers of both are done with
// it.
#pragma once

#include "codes.cuh"
#include "epilogue.cuh"
#include "ring.cuh"

namespace qj::gpu {

/// Plan: what Epilogue takes, kNarrowTokens, kGroups (of four consumer warps), kOverlap, kStages and kStageChunks
/// (of activations), kLastChunks (of the last k tile, whose other stages are all padding), kDepth (of weights),
/// kThreads, kConsumerRegisters (0 leaves every warp with what it has), kProducerRegisters and kSharedBytes.
template <class Weights, class Plan>
struct Wgmma {
  static constexpr int kWarps = Plan::kGroups * 4;
  static constexpr int kTileChunks = Weights::kTileK / kChunkK;
  // Activations come in boxes as wide as a narrow tile. A wide tile takes one or two.
  static constexpr int kBoxes = Plan::kTokens / Plan::kNarrowTokens;
  static constexpr int kBoxBytes = Plan::kNarrowTokens * kChunkK * sizeof(Half);
  static_assert(kTileChunks % Plan::kStageChunks == 0);

  static constexpr bool kMayPair = Plan::kMayPair != 0;
  static_assert(!kMayPair || kBoxes == 2);

  using Way = Walk<Plan>;
  using Ring = WeightRing<typename Weights::Tile, Plan::kDepth>;

  struct Shared {
    alignas(1024) u8 activations[Plan::kStages][Plan::kStageChunks][kBoxes][kBoxBytes];
    typename Ring::Storage rings[kWarps];
    Barrier full[Plan::kStages];
    Barrier free[Plan::kStages + 1];  // the spare one is released before the first stage, to save a test
    typename Epilogue<Plan>::Storage epilogue;
    Codebook<Weights> codebook;
  };

  QJ_DEVICE static bool is_narrow(const Job& job) { return kBoxes > 1 && job.tokens <= Plan::kNarrowTokens; }

  QJ_DEVICE static bool ends_short(const MatmulArguments& arguments, Segment segment) {
    return Plan::kLastChunks < kTileChunks && segment.k_end == arguments.schedule.k_tiles();
  }

  /// A warp's weight tiles, through all of its block's segments.
  class WeightSource {
   public:
    QJ_DEVICE WeightSource(const MatmulArguments& arguments, int warp) : arguments_(arguments), warp_(warp) {
      enter(Way(arguments).first());
    }
    [[nodiscard]] QJ_DEVICE bool done() const { return rest_.empty(); }
    QJ_DEVICE TileIndex next() {
      const TileIndex index = tile_.with_k(rest_.k++);
      if (rest_.empty()) enter(Way(arguments_).after(rest_));
      return index;
    }

   private:
    QJ_DEVICE void enter(Segment segment) {
      rest_ = segment;
      if (segment.empty()) return;
      const Job job = Way(arguments_).job(segment);
      tile_ = locate<Plan>(arguments_.weights, job.expert, job.first_row_tile + warp_, 0);
    }

    const MatmulArguments& arguments_;
    int warp_;
    Segment rest_{};
    TileIndex tile_{};
  };

  QJ_DEVICE static void produce(const MatmulArguments& arguments, Shared& shared) {
    const Way way(arguments);
    RingCursor<Plan::kStages> cursor;
    prefetch_map(arguments.staged);
    for (Segment segment = way.first(); !segment.empty(); segment = way.after(segment)) {
      const Job job = way.job(segment);
      const int boxes = is_narrow(job) ? 1 : kBoxes;
      await_previous_kernel();
      const int end =
          segment.k_end * kTileChunks - (ends_short(arguments, segment) ? kTileChunks - Plan::kLastChunks : 0);
      QJ_NO_UNROLL
      for (int chunk = segment.k * kTileChunks; chunk < end; chunk += Plan::kStageChunks) {
        Barrier& full = shared.full[cursor.stage];
        barrier_wait(shared.free[cursor.stage], cursor.lap ^ 1);
        barrier_arrive_expecting(full, Plan::kStageChunks * boxes * kBoxBytes);
        QJ_UNROLL
        for (int i = 0; i < Plan::kStageChunks * kBoxes; ++i) {
          const int box = i % kBoxes;
          u8* const to = shared.activations[cursor.stage][i / kBoxes][box];
          const int column = (chunk + i / kBoxes) * kChunkK;
          const int row = job.first_token + box * Plan::kNarrowTokens;
          if (box >= boxes) continue;
          if (way.pairing() == 0)
            copy_box(to, arguments.staged, column, row, full);
          else if (box == way.rank())
            copy_box_to_pair(to, arguments.staged, column, row, full);
        }
        cursor.advance();
      }
    }
  }

  class Consumer {
   public:
    QJ_DEVICE Consumer(const MatmulArguments& arguments, Shared& shared, int warp)
        : arguments_(arguments),
          shared_(shared),
          warp_(warp),
          lane_(lane_index()),
          ring_(shared.rings[warp], arguments.weights, lane_),
          source_(arguments, warp),
          first_chunk_(describe_tile(shared.activations)) {
      pin(first_chunk_);  // an offset from an unknown is one instruction; rebuilding a known descriptor takes two
    }

    QJ_DEVICE void run() {
      const Way way(arguments_);
      if (!arguments_.constant_weights) await_previous_kernel();
      ring_.fetch_first(source_);
      ring_.fetch_rest(source_, Pace::in_turns(shared_.full[0], arguments_.pace, warp_, kWarps));
      for (Segment segment = way.first(); !segment.empty(); segment = way.after(segment)) {
        await_previous_kernel();
        const Epilogue<Plan> epilogue(arguments_, shared_.epilogue, segment, lane_);
        if (is_narrow(epilogue.job()))
          multiply<Plan::kNarrowTokens>(segment);
        else
          multiply<Plan::kTokens>(segment);
        epilogue.write(&sums_, warp_);
      }
      if (way.pairing() > 0) sync_cluster();  // the other block arrives at this one's barriers until it too is done
    }

   private:
    // A fragment's registers are in use until its MMA ends, so overlapping takes a loop that holds two sets of them.
    static constexpr int kInFlight = kTileChunks > 1 ? Plan::kOverlap : 0;
    // With a binade to spare, a row seldom outgrows the gain that its first tile sets.
    using Gain = RowGain<Weights, 1>;

    /// Leaves in sums_ the segment's products with the first kWidth staged tokens.
    template <int kWidth>
    QJ_DEVICE void multiply(Segment segment) {
      Gain gain;
      QJ_UNROLL
      for (float& sum : sums_) sum = 0;

      const int whole_end = segment.k_end - (ends_short(arguments_, segment) ? 1 : 0);
      QJ_NO_UNROLL
      for (int k_tile = segment.k; k_tile < whole_end; ++k_tile) multiply_tile<kWidth, kTileChunks>(k_tile, gain);
      if (whole_end < segment.k_end) {
        drain();
        multiply_tile<kWidth, Plan::kLastChunks>(whole_end, gain);
      }

      drain();
      scale_rows(sums_, gain.factor());
    }

    template <int kWidth, int kChunks>
    QJ_DEVICE void multiply_tile(int k_tile, Gain& gain) {
      ring_.wait(source_);
      typename Weights::Decoder decoder(ring_.tile(k_tile), shared_.codebook.words());
      const bool outgrown = any_lane(gain.overflows(decoder.peak()));
      Float2 correction{};
      if (outgrown) correction = gain.make_room(decoder.peak());
      decoder.set_gain(gain.gain());
      for_each_chunk<kChunks>([&](auto chunk) {
        constexpr int kInStage = decltype(chunk)::kValue % Plan::kStageChunks;
        Fragment weights[kChunkSteps];
        decoder.decode(chunk, weights);
        if (kInStage == 0) barrier_wait(shared_.full[cursor_.stage], cursor_.lap);
        if constexpr (decltype(chunk)::kValue == 0) {
          drain();  // by every warp, since a group must wait as one
          if (outgrown) scale_rows(sums_, correction);
        }
        start_chunk<kWidth>(weights, cursor_.stage * Plan::kStageChunks + kInStage);
        wgmma_wait<kInFlight>();
        if (kInStage == 0) release(shared_.free[last_stage_]);
        if (kInStage == Plan::kStageChunks - 1) {
          last_stage_ = cursor_.stage;
          cursor_.advance();
        }
      });
      ring_.refill(source_);
    }

    template <int kWidth>
    QJ_DEVICE void start_chunk(Fragment (&weights)[kChunkSteps], u32 chunk) {
      QJ_UNROLL
      for (int i = 0; i < kChunkSteps * 4; ++i) pin(weights[i / 4][i % 4]);
      const u64 tile = first_chunk_ + chunk * (kBoxes * kBoxBytes / 16);
      wgmma_fence();
      QJ_UNROLL
      for (int step = 0; step < kChunkSteps; ++step)
        wgmma<kWidth>(reinterpret_cast<float(&)[kWidth / 2]>(sums_), weights[step],
                      tile + step * kStepK * sizeof(Half) / 16);
      wgmma_commit();
    }

    QJ_DEVICE void release(Barrier& free) const {
      if constexpr (kMayPair) {
        if (lane_ <= Way(arguments_).pairing()) barrier_arrive_in(free, lane_);
      } else if (lane_ == 0) {
        barrier_arrive(free);
      }
    }

    QJ_DEVICE void drain() {
      wgmma_wait<0>();
      QJ_UNROLL
      for (float& sum : sums_) pin(sum);
    }

    const MatmulArguments& arguments_;
    Shared& shared_;
    int warp_;
    int lane_;
    Ring ring_;
    WeightSource source_;
    u64 first_chunk_;  // the descriptor of the ring of activations
    RingCursor<Plan::kStages> cursor_;
    int last_stage_ = Plan::kStages;
    Sums<Plan::kTokens> sums_;
  };

  QJ_DEVICE static void run(const MatmulArguments& arguments) {
    auto& shared = shared_as<Shared, Plan::kSharedBytes>();
    allow_next_kernel();
    const int warp = warp_index();
    const int pairing = Way(arguments).pairing();
    if (warp == kWarps && elect_one()) {
      for (Barrier& full : shared.full) barrier_init(full, 1);
      for (Barrier& free : shared.free) barrier_init(free, kWarps << pairing);
      publish_barriers();
    }
    shared.codebook.load(Plan::kThreads);
    sync_block();
    if (pairing > 0) sync_cluster();
    if constexpr (Plan::kExperts) await_previous_kernel();

    if (warp >= kWarps) {
      if constexpr (Plan::kConsumerRegisters > 0) shrink_registers<Plan::kProducerRegisters>();
      if (warp == kWarps && elect_one()) produce(arguments, shared);
    } else {
      if constexpr (Plan::kConsumerRegisters > 0) grow_registers<Plan::kConsumerRegisters>();
      Consumer(arguments, shared, warp).run();
    }
  }
};

}  // namespace qj::gpu
