// Lowers each kind of quantized code to f16 pairs, without a conversion instruction.
//
// An integer that is masked out in place is already an f16 subnormal, the integer times 2^-24. So a code is left as
// it is, and its scale is raised instead: one mask and one multiply-add then decode two weights.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "codegen/cuda/bit_reader.hpp"

namespace qj::cuda {

/// The f16 pairs that `pair` yields hold (code - bias) * 2^unit, exactly, and are less than 1.
class CodeLowering {
 public:
  CodeLowering(ClassWriter& out, BitReader& reader, const Tile& tile);

  [[nodiscard]] int unit(int parity) const { return units_.at(parity); }
  [[nodiscard]] int bias() const { return bias_; }
  /// What the generated code expects in `codebook_`.
  [[nodiscard]] std::vector<std::uint32_t> codebook() const;

  std::string pair(int pair, int parity);

 private:
  std::string lower(const Int& code, int pair, int parity);
  std::string lower(const Table& code, int pair, int parity);
  std::string lower(const Grid& code, int pair, int parity);

  ClassWriter& out_;
  BitReader& reader_;
  const Tile& tile_;
  std::array<int, 2> units_;
  int bias_ = 0;
};

/// The bits of two f16 numbers, which must be exact.
std::uint32_t half2_bits(double low, double high);
/// A mask of `width` bits from `offset` up, in both halves.
std::uint32_t pair_mask(int width, int offset = 0);

}  // namespace qj::cuda
