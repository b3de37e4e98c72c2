// Writes the part of a scaled decoder that finds a tile's peak, and then brings its floats into f16 with the gain that
// the kernel chose from that peak.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/cuda/decoder/writer.hpp"

namespace qj::cuda {

inline constexpr int kHalfLimit = 16;  // every finite f16 is below 2^16

class GainWriter {
 public:
  /// With `close_fit`, the peak is the tile's own even where a constant would do.
  GainWriter(DecoderWriter& writer, bool close_fit);

  /// Writes the constructor, peak() and set_gain(). The kernel keeps peak * gain below 2^limit. A minimum's float may
  /// be 2^minimum_excess times the peak.
  void write(int limit, int minimum_excess);

  /// The Half2 of a product's float in both rows, with the product's sign, times the gain.
  std::string factor(const Product& product, int pair);
  /// The Half2 of a row's pair of float codes, times the gain.
  std::string code(int pair, int parity);

 private:
  enum class Way : std::uint8_t {
    widened,      // floats are multiplied in f32
    in_one_half,  // by an f16, which is enough to leave none a subnormal
    in_two_halves,
    in_exponents,  // powers of two are added
    constant       // likewise by an f16, and the peak is the greatest that the type has
  };

  static Way choose_way(const DecoderWriter& writer, bool close_fit);
  std::string row_peak(int parity);
  std::string code_peak();
  std::string factor_peak(const Product& product);
  std::string exponents(const std::string& field, int pair);
  std::string peak(int limit, int minimum_excess);

  DecoderWriter& writer_;
  ClassWriter& out_;
  Way way_;
  std::string gain_;
};

}  // namespace qj::cuda
