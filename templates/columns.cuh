// Multiplies a tile of weights by up to four tokens, with the activations held in one warp's registers.
//
// The MMA has eight columns, so a token is spread over several: its k is cut into sections, a column to each. A step
// multiplies all eight columns, and only those of the step's own section are kept. The MMA gives thread t of a quad
// columns 2t and 2t + 1, so the quad's threads come to hold different tokens, or different sections of one token, and
// share out the work of applying scales.
#pragma once

#include "codes.cuh"
#include "scaling.cuh"

namespace qj::gpu {

template <class Weights, class In, int kTokens, int kK>
class TokenColumns {
  static constexpr int kSections = 8 / kTokens;
  static constexpr int kSectionSteps = Weights::kTileK / kStepK / kSections;
  // A factored decoder yields bare codes, and needs a sum for each part of a section that has its own scale.
  static constexpr bool kFactored = requires { Weights::kPartSteps; };
  static constexpr int kPartSteps = [] {
    if constexpr (kFactored) return Weights::kPartSteps;
    return kSectionSteps;
  }();
  static constexpr int kSectionParts = kSectionSteps / kPartSteps;

 public:
  static constexpr int kWays = kSections / 2;  // threads of a quad that share a token

  QJ_DEVICE TokenColumns(const Activations& x, int first_token, int lane)
      : row_(static_cast<const In*>(x.values) + lesser(first_token + lane / 4 / kSections, x.tokens - 1) * x.stride),
        first_k_(lane / 4 % kSections * kSectionSteps * kStepK + k_of_pair(0, lane % 4, Weights::kRun)),
        aligned_(rows_aligned<In, 2>(x.values, x.stride)),
        lane_(lane) {}

  /// Starts loading the k tile that the next call to convert() takes.
  QJ_DEVICE void prefetch(int k_tile) {
    const auto offset = [](int pair) { return k_of_pair(pair, 0, Weights::kRun); };
    if constexpr (kK % Weights::kTileK == 0)
      load_vectors(loaded_, row_ + k_tile * Weights::kTileK + first_k_, 0, offset, Weights::kTileK, aligned_);
    else
      load_vectors(loaded_, row_, k_tile * Weights::kTileK + first_k_, offset, kK, aligned_);
  }

  /// Each pair of columns gets a scale of its own.
  QJ_DEVICE void convert() {
    float peak = 0;
    QJ_UNROLL
    for (const auto& pair : loaded_) peak = max_magnitude(peak, max_magnitude(widen(pair.at[0]), widen(pair.at[1])));
    const TokenScale scale(max_over_lanes<8>(peak));
    QJ_UNROLL
    for (int i = 0; i < 2 * kSectionSteps; ++i)
      operands_[i / 2][i % 2] = to_half2(Float2{widen(loaded_[i].at[0]), widen(loaded_[i].at[1])} * scale.gain());
    factor_ = shuffle(scale.factor, lane_ % 4 * 8);

    constexpr Half2 kOnes = 0x3c003c00;
    QJ_UNROLL
    for (int part = 0; part < kSectionParts; ++part) {
      float sums[4] = {};
      QJ_UNROLL
      for (int step = 0; step < kPartSteps; ++step)
        mma(sums, {kOnes, kOnes, kOnes, kOnes}, operands_[part * kPartSteps + step]);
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
      product = decoder.weigh(lane_ % kWays, sums, totals_) * power_of_two(-TokenScale::kExponent);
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
    float sums[kSections * kSectionParts][4] = {};
    for_each_chunk<Weights::kTileK / kChunkK>([&](auto chunk) {
      Fragment weights[kChunkSteps];
      decoder.decode(chunk, weights);
      QJ_UNROLL
      for (int i = 0; i < kChunkSteps; ++i) {
        const int step = decltype(chunk)::kValue * kChunkSteps + i;
        const int part = step / kPartSteps;
        mma(sums[part], weights[i], operands_[step % kSectionSteps]);
        const int section = step / kSectionSteps;
        if (step % kPartSteps == kPartSteps - 1 && (section < 2 || lane_ % kWays == section / 2))
          own[part % (2 * kSectionParts)] = {sums[part][section % 2], sums[part][section % 2 + 2]};
      }
    });
  }

  const In* row_;
  int first_k_;
  bool aligned_;
  int lane_;
  Vector<In, 2> loaded_[2 * kSectionSteps];
  Half2 operands_[kSectionSteps][2];
  float totals_[2 * kSectionParts];  // of the activations in each of the thread's own parts
  float factor_ = 0;
};

}  // namespace qj::gpu
