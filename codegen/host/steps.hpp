// How kernels walk along K: in steps of 256 quantized weights, or of 64 floats.
//
// The workspace holds one record of activations for each step and token, steps outermost. For int8 arithmetic it is
//   int8 codes[256], f32 scales[groups], f32 sums[groups], i32 offsets[groups]
// where a sum is minus that of the group's codes, and an offset is the sum times the bias of the weights' codes.
// Otherwise it is an f32 or a bf16 for each weight. Past the end of K, a record holds zeros.
#pragma once

#include <cstdint>
#include <string_view>

#include "codegen/format.hpp"
#include "codegen/host/ir.hpp"
#include "codegen/host/isa.hpp"

namespace qj::host {

inline constexpr int kOperandBytes = 256;  // of a step, unless its codes are turned into floats
/// How many activations share a scale: with more, one large channel costs its neighbours too many bits.
inline constexpr int kActivationRun = 32;

/// What the activations of a quantized format are rounded to. With bf16, so are its weights.
enum class Rounding : std::uint8_t { none, int8, bf16 };

/// The type that is then multiplied.
std::string_view name_of(Rounding rounding);

/// Whether a quantized format's scales lie far from both ends of f32's range.
bool has_narrow_scales(const Format& format);

struct Steps {
  Steps(const Format& format, std::int64_t k, const Isa& isa, Rounding rounding);

  bool quantized;
  bool int8;                 // codes meet activations that are rounded to 8 bits
  bool bf16;                 // weights and activations are both rounded to it
  int weights;               // in a whole step
  int bytes;                 // that they take in a row
  std::int64_t whole;        // steps
  int tail;                  // the weights that are left after them
  int group = 0;             // weights over which no scale or minimum changes
  int bias = 0;              // added to the weights' codes
  Range codes{};             // with the bias
  bool evens_first = false;  // where each half of a vector of codes is a group, whose sums are then kept apart

  [[nodiscard]] std::int64_t count() const { return whole + (tail > 0 ? 1 : 0); }
  [[nodiscard]] int groups() const { return quantized ? weights / group : 0; }

  /// Where a group's entries lie among those of a record, and among the decoder's scales; and the inverse.
  [[nodiscard]] Value place_of(Value index) const {
    return evens_first ? (index >> 1) + (index & 1) * (groups() / 2) : index;
  }
  [[nodiscard]] int group_at(int place) const {
    return evens_first ? place * 2 % groups() + place * 2 / groups() : place;
  }

  [[nodiscard]] int operand_bytes() const { return weights * (int8 ? 1 : bf16 ? 2 : 4); }
  [[nodiscard]] static int scales_at() { return kOperandBytes; }
  [[nodiscard]] int sums_at() const { return scales_at() + 4 * groups(); }
  [[nodiscard]] int offsets_at() const { return sums_at() + 4 * groups(); }
  [[nodiscard]] int record_bytes() const;
};

}  // namespace qj::host
