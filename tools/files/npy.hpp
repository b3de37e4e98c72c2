// NumPy's .npy files: arrays of floats, indices or bytes in any of their stored forms in, C order out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace qj::tools {

/// A view of a file's bytes.
class NpyArray {
 public:
  enum class Kind : std::uint8_t { floats, indices, bytes };

  /// Throws, naming the cause, unless the file is whole and holds float16, float32 or float64, or for indices any type
  /// of integer, or for bytes uint8 or an 8-bit float of ml_dtypes.
  explicit NpyArray(std::span<const std::byte> file, Kind kind = Kind::floats);

  [[nodiscard]] const std::vector<std::int64_t>& shape() const { return shape_; }
  /// Fills `values` with the elements from number `first` on, counted in C order. Throws if one overflows float32.
  void read(std::int64_t first, std::span<float> values) const;
  /// Likewise for indices. One that is negative or beyond int32 becomes -1, and so stays out of range.
  void read(std::int64_t first, std::span<std::int32_t> values) const;
  void read(std::int64_t first, std::span<std::byte> values) const;

 private:
  void parse_header(std::string_view text);
  void parse_dtype(std::string_view descr);
  [[nodiscard]] std::int64_t stored_index(std::int64_t index) const;
  /// The bytes of an element in the host's order, then zeros.
  [[nodiscard]] std::array<std::byte, 8> element(std::int64_t index) const;
  [[nodiscard]] std::string_view advice() const;

  Kind kind_;
  std::vector<std::int64_t> shape_;
  std::size_t element_bytes_ = 0;
  bool signed_ = false;
  bool big_endian_ = false;
  bool fortran_order_ = false;
  std::span<const std::byte> data_;
};

/// All that comes before the elements of an array in C order.
std::string npy_header(std::span<const std::int64_t> shape, std::string_view dtype);

/// As NumPy prints it: "(3, 4)", "(3,)".
std::string npy_shape_text(std::span<const std::int64_t> shape);

}  // namespace qj::tools
