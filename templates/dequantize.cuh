// Writes out weights at their exact values: all of them, or chosen rows. A warp takes one tile at a time; for a chosen
// row it decodes the tile that holds it, and keeps that row alone.
#pragma once

#include "codes.cuh"
#include "ring.cuh"

namespace qj::gpu {

/// Plan: Out, kWarps and kSharedBytes.
template <class Weights, class Plan>
QJ_DEVICE void dequantize(const DequantizeArguments& arguments) {
  using Ring = WeightRing<typename Weights::Tile, 1, 1, true>;
  struct Shared {
    typename Ring::Storage rings[Plan::kWarps];
    Codebook<Weights> codebook;
  };
  struct OneTile {
    TileIndex index;
    bool taken = false;

    [[nodiscard]] QJ_DEVICE bool done() const { return taken; }
    QJ_DEVICE TileIndex next() {
      taken = true;
      return index;
    }
  };
  auto& shared = shared_as<Shared, Plan::kSharedBytes>();
  const WeightMatrix& matrix = arguments.weights;
  const Output y{arguments.values, arguments.stride, nullptr, false};
  const bool choosing = arguments.chosen_rows != nullptr;
  const int warp = warp_index();
  const int lane = lane_index();
  Ring ring(shared.rings[warp], matrix, lane);
  shared.codebook.load(Plan::kWarps * kWarpSize);
  sync_block();

  const i64 jobs = i64{choosing ? arguments.chosen_count : matrix.row_tiles} * matrix.k_tiles;
  for (i64 job = i64{block_index()} * Plan::kWarps + warp; job < jobs; job += i64{block_count()} * Plan::kWarps) {
    const int item = static_cast<int>(job / matrix.k_tiles);
    const int k_tile = static_cast<int>(job % matrix.k_tiles);
    const int asked = choosing ? arguments.chosen_rows[item] : item * kTileRows;
    const bool exists = asked >= 0 && asked < matrix.rows;
    const int row = exists ? asked : 0;

    int lines[2];  // of the output, for the thread's even and odd row; negative if that row is not wanted
    QJ_UNROLL
    for (int parity = 0; parity < 2; ++parity) {
      const int mine = row / kTileRows * kTileRows + lane / 4 * 2 + parity;
      lines[parity] = choosing ? (mine == row ? item : -1) : (mine < matrix.rows ? mine : -1);
    }

    OneTile source{{row / kTileRows, k_tile}};
    ring.fetch_first(source);
    ring.wait();
    typename Weights::Decoder decoder(ring.tile(0, k_tile), shared.codebook.words());
    for_each_chunk<Weights::kTileK / kChunkK>([&](auto chunk) {
      Float2 weights[kChunkSteps][4];
      decoder.decode(chunk, weights);
      QJ_UNROLL
      for (int pair = 0; pair < 2 * kChunkSteps; ++pair) {
        const int k = k_tile * Weights::kTileK + chunk.kValue * kChunkK + k_of_pair(pair, lane % 4, Weights::kRun);
        const PairWriter<typename Plan::Out> writer(y, k, arguments.k);
        QJ_UNROLL
        for (int parity = 0; parity < 2; ++parity)
          if (lines[parity] >= 0)
            writer.write(exists ? weights[pair / 2][pair % 2 * 2 + parity] : Float2{}, lines[parity]);
      }
    });
    ring.refill(source);
  }
}

}  // namespace qj::gpu
