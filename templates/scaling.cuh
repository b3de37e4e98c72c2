// The powers of two that bring weights and activations into f16's range, and that the epilogue takes out again.
// Scaling by them is exact. No intermediate overflows where f32 would not, unless a row's own magnitudes add up to more
// than f32 holds.
#pragma once

#include "elements.cuh"

namespace qj::gpu {

QJ_DEVICE float power_of_two(int exponent) { return float_of(static_cast<u32>(exponent + 127) << 23); }

/// 2^floor(log2|value|), within bounds that keep every factor below a normal f32.
template <int kLeast>
QJ_DEVICE float binade_of(float value) {
  return float_of(bits_of(max_magnitude(value, power_of_two(kLeast))) & 0x7f800000);
}

/// 2^kExponent / binade, with no division.
template <int kExponent>
QJ_DEVICE float divide_by_binade(float binade) {
  return float_of((static_cast<u32>(kExponent + 254) << 23) - bits_of(binade));
}

/// A token's largest activation becomes 2^14 to 2^15. Its factor undoes all but the 2^14, which RowGain undoes, so a
/// sum that has only its row's factor applied is as large as the weights, whatever the token's magnitude.
struct TokenScale {
  static constexpr int kExponent = 14;

  float factor;

  QJ_DEVICE explicit TokenScale(float peak) : factor(binade_of<kExponent - 126>(peak)) {}
  [[nodiscard]] QJ_DEVICE float gain() const { return divide_by_binade<kExponent>(factor); }
};

/// With experts, a staged token has this in place of its factor: the factor's exponent above 24 bits of slot. An
/// epilogue holds several through the main loop, where registers are scarce.
struct SlotTag {
  u32 bits;

  QJ_DEVICE static SlotTag of(float factor, int slot) { return {bits_of(factor) << 1 | static_cast<u32>(slot)}; }
  [[nodiscard]] QJ_DEVICE float factor() const { return float_of(bits >> 1 & 0x7f800000); }
  [[nodiscard]] QJ_DEVICE int slot() const { return static_cast<int>(bits & 0xffffff); }
};

/// The factor of a staged token, or of the nearest one. Without `factors`, the caller's own f16 went in unscaled.
QJ_DEVICE float token_factor(const float* factors, int token, int tokens) {
  return factors != nullptr ? factors[lesser(token, tokens - 1)] : power_of_two(TokenScale::kExponent);
}

/// The gains of a thread's two rows, chosen from the peaks (of either sign) that their decoder reports, with kSlack
/// binades to spare.
template <class Weights, int kSlack>
class RowGain {
 public:
  QJ_DEVICE RowGain() : RowGain(Float2{0, 0}) {}
  QJ_DEVICE explicit RowGain(Float2 peak) : binade_{binade_of<kLeast>(peak.x), binade_of<kLeast>(peak.y)} {}

  [[nodiscard]] QJ_DEVICE Float2 gain() const {
    return {divide_by_binade<kTop>(binade_.x), divide_by_binade<kTop>(binade_.y)};
  }

  /// What turns sums of scaled weights into true ones.
  [[nodiscard]] QJ_DEVICE Float2 factor() const {
    if constexpr (!Weights::kScaled) return Float2{1, 1} * power_of_two(-TokenScale::kExponent);
    return binade_ * Float2{power_of_two(-kTop - Weights::kEvenUnit - TokenScale::kExponent),
                            power_of_two(-kTop - Weights::kOddUnit - TokenScale::kExponent)};
  }

  [[nodiscard]] QJ_DEVICE bool overflows(Float2 peak) const {
    return Weights::kScaled && (overflows(peak.x, binade_.x) || overflows(peak.y, binade_.y));
  }

  /// Lowers the gains that `peak` would overflow. Returns what the sums so far must be multiplied by.
  QJ_DEVICE Float2 make_room(Float2 peak) {
    const Float2 before = binade_;
    if (overflows(peak.x, before.x)) binade_.x = binade_of<kLeast>(peak.x);
    if (overflows(peak.y, before.y)) binade_.y = binade_of<kLeast>(peak.y);
    return before * Float2{divide_by_binade<1>(binade_.x), divide_by_binade<1>(binade_.y)} * 0.5F;
  }

 private:
  static constexpr int kTop = Weights::kPeakLimit - 1 - kSlack;
  // The least binade whose gain and factor are both normal f32.
  static constexpr int kLeast = greater(greater(kTop, 1) - 127, kTop + Weights::kOddUnit + TokenScale::kExponent - 126);

  QJ_DEVICE static bool overflows(float peak, float binade) {
    return magnitude(peak) >= binade * power_of_two(kSlack + 1);
  }

  Float2 binade_;
};

}  // namespace qj::gpu
