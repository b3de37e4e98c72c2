// Lowers each kind of quantized code to f16 pairs. Only E4M3 takes a conversion instruction, where there is one.
//
// An integer that is masked out in place is already an f16 subnormal, the integer times 2^-24. So a code is left as
// it is, for the price of one mask to two weights, and its scale is raised instead.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "codegen/cuda/decoder/bit_reader.hpp"
#include "codegen/cuda/decoder/grid_reader.hpp"

namespace qj::cuda {

struct CodeOptions {
  bool full_range = false;       // codes are made as large as they can be, for a decoder that scales them in f16
  bool subnormal_bytes = false;  // except those of 8 bits
  int free_unit = 0;             // of codes that are normal numbers, which cost the same in any unit
  int codebook_bytes = 0;        // that a codebook may take to be faster
  bool fp8_conversions = false;
};

/// The f16 pairs that `pair` yields hold (code - bias - a grid's plus) * 2^unit, exactly.
class CodeLowering {
 public:
  CodeLowering(ClassWriter& out, BitReader& reader, const Tile& tile, CodeOptions options);

  [[nodiscard]] int unit(int parity) const { return units_.at(parity); }
  [[nodiscard]] int bias() const { return bias_; }
  [[nodiscard]] Codebook codebook() const;

  std::string pair(int pair, int parity);
  /// The bytes of the subnormals that one row's four indices pick.
  std::string look_up(const Table& code, std::string nibbles, int parity);
  /// A register with a pair's digits at `place` in bytes 1 and 3.
  std::string tripled(const Digits& digits, int place);

 private:
  void choose_form(const Int& code);
  void choose_form(const Table& code);
  void choose_form(const Grid& code);
  void choose_form(const Trits& code);
  void choose_form(const Float& code);
  std::string lower(const Int& code, int pair, int parity);
  std::string lower(const Table& code, int pair, int parity);
  std::string lower(const Grid& code, int pair, int parity);
  std::string lower(const Trits& code, int pair, int parity);
  std::string lower(const Float& code, int pair, int parity);
  [[nodiscard]] bool paired_table() const;

  ClassWriter& out_;
  BitReader& reader_;
  const Tile& tile_;
  CodeOptions options_;
  std::optional<GridReader> grid_;
  std::array<int, 2> units_{};
  int bias_ = 0;
  bool centred_ = false;  // on zero, and so a normal number
  int even_offset_ = 0;
  int odd_offset_ = 0;  // where the odd row's integer code lies, if it comes with the even row's
};

inline constexpr int kSubnormalUnit = -24;
inline constexpr int kLinearBits = 11;  // up to 2^11 units, an f16's value is its bits

int exact_log2(int value);
/// The bits of two f16 numbers, which must be exact.
std::uint32_t half2_bits(double low, double high);
/// A mask of `width` bits from `offset` up, in both halves.
std::uint32_t pair_mask(int width, int offset = 0);

}  // namespace qj::cuda
