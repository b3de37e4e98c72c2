// Multiplies a tile of weights by up to four tokens without tensor cores: two alternatives to TokenColumns.
//
// A warp keeps its k tile of activations in shared memory, in the order in which its threads yield weights, so a load
// of 16 bytes serves both of a thread's rows and all eight quads. Each thread sums its own weights for every token.
#pragma once

#include "byte_codes.cuh"
#include "operands.cuh"
#include "token_tile.cuh"

namespace qj::gpu {

/// Adds up each token's sums over the quad, and leaves them with its threads in order.
template <int kTokens>
QJ_DEVICE Float2 sum_over_quad(Float2 (&sums)[kTokens], int lane) {
  QJ_UNROLL
  for (int mask = 2; mask > 0; mask /= 2) {
    const int half = kTokens * mask / 4;  // of the tokens that the thread still holds; it gives the others away
    const bool upper = (lane & mask) != 0;
    QJ_UNROLL
    for (int i = 0; i < greater(half, 1); ++i) {
      const Float2 first = sums[i];
      const Float2 second = sums[i + half];
      const Float2 given = upper ? first : second;
      sums[i] = (upper ? second : first) + Float2{shuffle_xor(given.x, mask), shuffle_xor(given.y, mask)};
    }
  }
  return sums[0];
}

/// By dp4a, for a byte decoder. Activations are rounded to int8, with a scale for each of the decoder's parts.
template <class Weights, class In, int kTokens, int kK>
class ByteColumns {
  using Loader = TokenTile<In, kTokens, Weights::kTileK, kK, 4>;
  static constexpr int kChunks = Weights::kTileK / kChunkK;
  static constexpr int kChunkParts = kChunkK / Weights::kPartK;
  static constexpr int kPartSteps = Weights::kPartK / kStepK;

 public:
  static constexpr int kWays = 4 / kTokens;  // threads of a quad that share a token

  struct Storage {
    Vector<u32, kChunkSteps> codes[kTokens][kChunks][4];
    Vector<Float2, kChunkParts> parts[kTokens][kChunks];  // the scale, and each thread's quarter of the total
  };

  QJ_DEVICE ByteColumns(Storage& storage, const Activations& x, const TokenRows<kTokens>& rows, int lane)
      : storage_(storage), loader_(x, rows, lane), lane_(lane) {}

  QJ_DEVICE void prefetch(int k_tile) { loader_.load(k_tile); }

  /// Each token's largest activation in the tile becomes 1 to 2, so sums are about as large as the weights.
  QJ_DEVICE void convert() {
    sync_warp();
    QJ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const TokenScale scale(max_over_warp(peak_of(loader_.vectors[token])));
      if (token == 0 || token == lane_ % 4 / kWays) factor_ = scale.factor;
      const float gain = scale.gain() * power_of_two(-TokenScale::kExponent);
      QJ_UNROLL
      for (int i = 0; i < Loader::kVectors; ++i)
        store(token, loader_.first_k(i), quantize<Weights::kPartK>(loader_.vectors[token][i].values(), gain));
    }
    sync_warp();
  }

  /// The thread's two rows times token t / kWays, over the decoder's tile.
  QJ_DEVICE Float2 multiply(typename Weights::Decoder& decoder) const {
    Float2 sums[kTokens] = {};
    for_each_chunk<kChunks>([&](auto chunk) {
      ByteChunk<Weights::kPartK> weights;
      decoder.decode(chunk, weights);
      QJ_UNROLL
      for (int token = 0; token < kTokens; ++token)
        sums[token] = add_products(sums[token], weights, storage_.codes[token][decltype(chunk)::kValue][lane_ % 4],
                                   storage_.parts[token][decltype(chunk)::kValue]);
    });
    return sum_over_quad(sums, lane_) * factor_;
  }

 private:
  QJ_DEVICE void store(int token, int first_k, const Quantized& rounded) {
    const int chunk = first_k / kChunkK;
    QJ_UNROLL
    for (int i = 0; i < 4; ++i) {
      const PairPlace<Weights::kRun> place(first_k + i);
      u32& word = storage_.codes[token][chunk][place.t].at[place.pair / 2];
      reinterpret_cast<u8*>(&word)[place.byte(Weights::kInterleaved, i % 2)] = static_cast<u8>(rounded.codes[i]);
    }
    storage_.parts[token][chunk].at[first_k % kChunkK / Weights::kPartK] = {rounded.scale, rounded.total / 4};
  }

  QJ_DEVICE static Float2 add_products(Float2 sum, const ByteChunk<Weights::kPartK>& weights,
                                       Vector<u32, kChunkSteps> codes, Vector<Float2, kChunkParts> parts) {
    QJ_UNROLL
    for (int part = 0; part < kChunkParts; ++part) {
      int even = kPivotBits;
      int odd = kPivotBits;
      QJ_UNROLL
      for (int step = part * kPartSteps; step < (part + 1) * kPartSteps; ++step) {
        even = dp4a(weights.codes[step][0], codes.at[step], even);
        odd = dp4a(weights.codes[step][1], codes.at[step], odd);
      }
      const auto [scale, total] = parts.at[part];
      sum = sum + weights.scales[part] * Float2{scale_sum(even, scale), scale_sum(odd, scale)};
      if constexpr (Weights::kHasMinimum) sum = sum - weights.minimums[part] * total;
    }
    return sum;
  }

  Storage& storage_;
  Loader loader_;
  int lane_;
  float factor_ = 0;
};

/// By f32 multiply-adds, for the exact decoder. Nothing is scaled or rounded first.
template <class Weights, class In, int kTokens, int kK>
class FloatColumns {
  using Loader = TokenTile<In, kTokens, Weights::kTileK, kK, lesser(Weights::kTileK / kWarpSize, 4)>;

 public:
  static constexpr int kWays = 4 / kTokens;

  struct Storage {
    Vector<Float2, 2> steps[kTokens][Weights::kTileK / kChunkK][kChunkSteps][4];
  };

  QJ_DEVICE FloatColumns(Storage& storage, const Activations& x, const TokenRows<kTokens>& rows, int lane)
      : storage_(storage), loader_(x, rows, lane), lane_(lane) {}

  QJ_DEVICE void prefetch(int k_tile) { loader_.load(k_tile); }

  QJ_DEVICE void convert() {
    sync_warp();
    QJ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      QJ_UNROLL
      for (int i = 0; i < Loader::kVectors * Loader::kWidth; i += 2) {
        const auto& values = loader_.vectors[token][i / Loader::kWidth].values();
        const auto* const pair = values.at + i % Loader::kWidth;
        const int k = loader_.first_k(i / Loader::kWidth) + i % Loader::kWidth;
        const PairPlace<Weights::kRun> place(k);
        storage_.steps[token][k / kChunkK][place.pair / 2][place.t].at[place.pair % 2] = {widen(pair[0]),
                                                                                          widen(pair[1])};
      }
    }
    sync_warp();
  }

  QJ_DEVICE Float2 multiply(typename Weights::Decoder& decoder) const {
    Float2 sums[kTokens] = {};
    for_each_chunk<Weights::kTileK / kChunkK>([&](auto chunk) {
      Float2 weights[kChunkSteps][4];
      decoder.decode(chunk, weights);
      QJ_UNROLL
      for (int step = 0; step < kChunkSteps; ++step) {
        QJ_UNROLL
        for (int token = 0; token < kTokens; ++token)
          sums[token] =
              add_products(sums[token], weights[step], storage_.steps[token][decltype(chunk)::kValue][step][lane_ % 4]);
      }
    });
    return sum_over_quad(sums, lane_);
  }

 private:
  QJ_DEVICE static Float2 add_products(Float2 sum, const Float2 (&weights)[4], Vector<Float2, 2> pairs) {
    QJ_UNROLL
    for (int i = 0; i < 4; i += 2) {
      sum = sum + Float2{weights[i].x, weights[i + 1].x} * pairs.at[i / 2].x;
      sum = sum + Float2{weights[i].y, weights[i + 1].y} * pairs.at[i / 2].y;
    }
    return sum;
  }

  Storage& storage_;
  Loader loader_;
  int lane_;
};

}  // namespace qj::gpu
