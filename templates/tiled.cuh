// The main loop of the mma, dp4a and fma families: a persistent matmul for any card, from a handful of tokens up.
//
// Each warp streams one or two tiles of rows, decodes them in registers and multiplies them by a tile of tokens that
// the block shares. So no weight is decoded twice, and none returns to shared memory. The families differ only in their
// engine, which does the arithmetic.
#pragma once

#include "codes.cuh"
#include "epilogue.cuh"
#include "operand_ring.cuh"
#include "ring.cuh"

namespace qj::gpu {

/// A warp's weight tiles in one segment.
struct TileRun {
  TileIndex at;
  int k_end;

  [[nodiscard]] QJ_DEVICE bool done() const { return at.k_tile == k_end; }
  QJ_DEVICE TileIndex next() { return at.with_k(at.k_tile++); }
};

/// Plan: kWarps, kHeight (a warp's tiles of rows), kDepth (of weights), kSharedBytes, and what OperandRing and Epilogue
/// take. Engine: `sums`, multiply(decoders, operands, tokens_left) for a k tile, and finish().
template <class Weights, class Plan, class Engine>
QJ_DEVICE void tiled(const MatmulArguments& arguments) {
  using Ring = WeightRing<typename Weights::Tile, Plan::kDepth, Plan::kHeight, Plan::kGated != 0>;
  using Writer = Epilogue<Plan, Plan::kHeight>;
  using Operands = OperandRing<Plan, Weights::kTileK / kChunkK>;
  struct Shared {
    typename Operands::Storage operands;
    typename Ring::Storage rings[Plan::kWarps];
    typename Writer::Storage epilogue;
    Codebook<Weights> codebook;
  };
  static_assert(Plan::kHeight <= 2);
  auto& shared = shared_as<Shared, Plan::kSharedBytes>();
  const Walk<Plan> walk(arguments);
  const int warp = warp_index();
  const int lane = lane_index();

  Ring ring(shared.rings[warp], arguments.weights, lane);
  Operands operands(shared.operands, arguments.x);
  TileRun source{};
  // The rings run dry between segments, which spares the main loop the registers of two more walks through the
  // schedule. They fill again while the last segment is written out.
  const auto start = [&](Segment segment) {
    if (segment.empty()) return;
    const Job job = walk.job(segment);
    source = {locate<Plan>(arguments.weights, job.expert, job.first_row_tile + warp * Plan::kHeight, segment.k),
              segment.k_end};
    ring.fetch_first(source);
    // Copies end in order, so the first activations go ahead of later weights, unless they must wait for a kernel.
    if constexpr (kGpu.overlapped_launches) ring.fetch_rest(source);
    await_previous_kernel();
    operands.start(segment, job.first_token);
    if constexpr (!kGpu.overlapped_launches) ring.fetch_rest(source);
  };

  allow_next_kernel();
  if (!arguments.constant_weights || Plan::kExperts) await_previous_kernel();
  Segment segment = walk.first();
  start(segment);
  shared.codebook.load(Plan::kThreads);
  sync_block();

  while (!segment.empty()) {
    const int tokens_left = walk.job(segment).tokens;
    Engine engine{};
    QJ_NO_UNROLL
    for (int k_tile = segment.k; k_tile < segment.k_end; ++k_tile) {
      ring.wait(source);
      typename Weights::Decoder decoders[] = {{ring.tile(k_tile), shared.codebook.words()},
                                              {ring.tile(k_tile, Plan::kHeight - 1), shared.codebook.words()}};
      engine.multiply(decoders, operands, tokens_left);
      ring.refill(source);
    }
    const Writer writer(arguments, shared.epilogue, segment, lane);
    segment = walk.after(segment);
    start(segment);
    engine.finish();
    writer.write(engine.sums, warp);
  }
}

/// Lets a loop over groups of 8 tokens end early, at every kEvery-th. That also cuts it into pieces. Given one long
/// piece, the assembler puts off so much of the work that follows each product that it spills.
template <int kEvery>
QJ_DEVICE bool past_tokens(int group, int tokens_left) {
  return group > 0 && group % kEvery == 0 && 8 * group >= tokens_left;
}

/// Calls decode(chunk) and then multiply(its index) for each chunk, with one copy of `multiply` in the kernel: without
/// tensor cores it is thousands of instructions, and four copies would not fit the instruction cache.
template <int kChunks, class Decode, class Multiply>
QJ_DEVICE void loop_over_chunks(Decode decode, Multiply multiply) {
  QJ_NO_UNROLL
  for (int index = 0; index < kChunks; ++index) {
    for_each_chunk<kChunks>([&](auto chunk) {
      if (index == decltype(chunk)::kValue) decode(chunk);
    });
    multiply(index);
  }
}

}  // namespace qj::gpu
