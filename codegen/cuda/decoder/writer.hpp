// What the kinds of decoder share: reading a tile's numbers, and the struct around the generated methods.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "codegen/cuda/decoder/bit_reader.hpp"
#include "codegen/cuda/decoder/class_writer.hpp"
#include "codegen/cuda/decoder/codes.hpp"
#include "codegen/cuda/decoder/decoder.hpp"
#include "codegen/cuda/tile.hpp"

namespace qj::cuda {

class DecoderWriter {
 public:
  DecoderWriter(const Problem& problem, CodeOptions options, int least_run = 2);

  const Format& format;
  const Float* const float_code;  // null if the code is quantized, as one with a scale is
  const Tile tile;
  ClassWriter out;
  BitReader reader;
  CodeLowering codes;
  /// Whether each chunk loads the next one's words. The compiler moves no load across a wgmma by itself.
  bool load_ahead = false;

  /// Opens the constructor.
  void begin();
  /// Writes the method `decode` for each chunk. `pair_of` gives the expression for one row's pair of weights.
  void write_chunks(std::string_view output, const std::function<std::string(int pair, int parity)>& pair_of);
  using Constants = std::initializer_list<std::pair<std::string_view, int>>;
  [[nodiscard]] Decoder finish(Constants extra_constants, const Codebook& codebook, int run) const;
  [[nodiscard]] Decoder finish(Constants extra) const { return finish(extra, codes.codebook(), tile.run()); }

  /// A product's float in both rows, as a Float2 that later methods may use too. It has yet to be multiplied by
  /// 2^remaining_exponent.
  std::string real(const Product& product, int pair);
  /// Likewise a pair of one row's float codes.
  std::string float_pair(int pair, int parity);
  /// A Half2, from a register that has the number's field at the bottom of each half.
  std::string integer(const Int& number, const std::string& word);
  std::string integer(const Int& number, int pair) { return integer(number, factor_bits(number.field, pair)); }
  /// A register with the value that governs this thread's pair in each row, from `offset` up in each half.
  std::string factor_bits(const std::string& field, int pair, int offset = 0);

 private:
  std::string name_;
};

/// Whether a field's bits are its value, so that masking alone makes it an f16 subnormal.
inline bool is_plain(const Int& number) { return number.times == 1 && number.plus == 0 && !number.is_signed; }
/// Whether a product is its E8M0 float, and no more.
inline bool is_power_of_two(const Product& product) {
  return product.real.type == FloatType::e8m0 && !product.integer && product.exponent == 0;
}
/// The most k over which every factor is constant.
int constant_run(const Format& format);
/// A Float2, from a register that has a float of 8 or 16 bits at the bottom of each half.
std::string widen_pair(FloatType type, const std::string& word);
std::string widen_pair(const Product& product, const std::string& word);
/// What that takes.
int widening_instructions(FloatType type);
/// The power of two that a product is greater than its widened float times its integer.
int remaining_exponent(const Product& product);
/// A float literal.
std::string power_of_two(int exponent);

}  // namespace qj::cuda
