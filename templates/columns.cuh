// Multiplies a tile of weights by up to four tokens, with the activations held in one warp's registers.
//
// The MMA has eight columns, so a token is spread over several: its k is cut into sections, a column to each. The MMA
// gives thread t of a quad columns 2t and 2t + 1, so the quad's threads come to hold different tokens, or different
// sections of one token, and share out the work of applying scales. A thread's columns are zero in the steps of other
// threads' sections, so all can add to the same sums.
#pragma once

#include "codes.cuh"
#include "scaling.cuh"
#include "token_tile.cuh"

namespace qj::gpu {

template <class Weights, class In, int kTokens, int kK>
class TokenColumns {
  static constexpr int kSections = 8 / kTokens;
  static constexpr int kSectionK = Weights::kTileK / kSections;
  static constexpr int kSectionSteps = kSectionK / kStepK;
  static constexpr int kVector = lesser(Weights::kTileK / kWarpSize, 4);
  using Loader = TokenTile<In, kTokens, Weights::kTileK, kK, kVector>;
  // A factored decoder yields bare codes, and needs a sum for each part of a section that has its own scale.
  static constexpr bool kFactored = requires { Weights::kPartSteps; };
  static constexpr int kPartSteps = [] {
    if constexpr (kFactored) return Weights::kPartSteps;
    return kSectionSteps;
  }();
  static constexpr int kSectionParts = kSectionSteps / kPartSteps;

 public:
  static constexpr int kWays = kSections / 2;  // threads of a quad that share a token

  /// Where a warp turns rows into columns. The padding puts the eight sections in different banks.
  struct alignas(16) Storage {
    Half2 sections[8][kSectionK / 2 + 4];
  };

  QJ_DEVICE TokenColumns(Storage& storage, const Activations& x, const TokenRows<kTokens>& rows, int lane)
      : storage_(storage), loader_(x, rows, lane), lane_(lane) {}

  /// Starts loading the k tile that the next call to convert() takes.
  QJ_DEVICE void prefetch(int k_tile) { loader_.load(k_tile); }

  /// Each token gets a scale of its own for this tile.
  QJ_DEVICE void convert() {
    QJ_UNROLL
    for (int token = 0; token < kTokens; ++token) {
      const TokenScale scale(max_over_warp(peak_of(loader_.vectors[token])));
      if (token == 0 || token == lane_ % 4 / kWays) factor_ = scale.factor;
      QJ_UNROLL
      for (int i = 0; i < Loader::kVectors; ++i) {
        const int k = loader_.first_k(i);
        Half2* const to = storage_.sections[token * kSections + k / kSectionK] + k % kSectionK / 2;
        *reinterpret_cast<Vector<Half2, kVector / 2>*>(to) =
            to_halves(loader_.vectors[token][i].values(), scale.gain());
      }
    }
    sync_warp();
    Half2 own[kSectionSteps][2];
    QJ_UNROLL
    for (int pair = 0; pair < 2 * kSectionSteps; ++pair)
      own[pair / 2][pair % 2] = storage_.sections[lane_ / 4][k_of_pair(pair, lane_ % 4, Weights::kRun) / 2];
    sync_warp();
    QJ_UNROLL
    for (int i = 0; i < kWays * kSectionSteps * 2; ++i) {
      const int way = i / 2 / kSectionSteps;
      Half2& operand = operands_[way][i / 2 % kSectionSteps][i % 2];
      operand = way == lane_ / 8 % kWays ? own[i / 2 % kSectionSteps][i % 2] : 0;
      pin(operand);  // or it is chosen again for every tile
    }

    constexpr Half2 kOnes = 0x3c003c00;
    QJ_UNROLL
    for (int part = 0; part < kSectionParts; ++part) {
      float sums[4] = {};
      QJ_UNROLL
      for (int step = 0; step < kPartSteps; ++step)
        mma(sums, {kOnes, kOnes, kOnes, kOnes}, own[part * kPartSteps + step]);
      totals_[part] = sums[0];
      totals_[kSectionParts + part] = sums[1];
    }
  }

  /// The thread's two rows times token t / kWays, over the decoder's tile.
  QJ_DEVICE Float2 multiply(typename Weights::Decoder& decoder) const {
    Float2 sums[2 * kSectionParts];
    Float2 product;
    if constexpr (kFactored) {
      sum_own_parts(decoder, sums);
      product = decoder.weigh(lane_ % kWays, sums, totals_);
    } else {
      const RowGain<Weights, 0> gain(decoder.peak());
      decoder.set_gain(gain.gain());
      sum_own_parts(decoder, sums);
      product = (sums[0] + sums[1]) * gain.factor();
    }
    product = product * factor_;
    QJ_UNROLL
    for (int mask = 1; mask < kWays; mask *= 2)
      product = product + Float2{shuffle_xor(product.x, mask), shuffle_xor(product.y, mask)};
    return product;
  }

 private:
  QJ_DEVICE void sum_own_parts(typename Weights::Decoder& decoder, Float2 (&own)[2 * kSectionParts]) const {
    float sums[2 * kSectionParts][4] = {};
    for_each_chunk<Weights::kTileK / kChunkK>([&](auto chunk) {
      Fragment weights[kChunkSteps];
      decoder.decode(chunk, weights);
      QJ_UNROLL
      for (int i = 0; i < kChunkSteps; ++i) {
        const int step = decltype(chunk)::kValue * kChunkSteps + i;
        mma(sums[step / kPartSteps % (2 * kSectionParts)], weights[i],
            operands_[step / kSectionSteps / 2][step % kSectionSteps]);
      }
    });
    QJ_UNROLL
    for (int i = 0; i < 2 * kSectionParts; ++i) own[i] = {sums[i][i / kSectionParts], sums[i][i / kSectionParts + 2]};
  }

  Storage& storage_;
  Loader loader_;
  int lane_;
  Half2 operands_[kWays][kSectionSteps][2];
  float totals_[2 * kSectionParts];  // of the activations in each of the thread's own parts
  float factor_ = 0;
};

}  // namespace qj::gpu
