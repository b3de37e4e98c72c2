// A matrix of floats or of MXFP8 in device memory, with poison wherever its rows are not.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "operations/harness/mxfp8.hpp"
#include "operations/harness/rig.hpp"

namespace qj::test {

enum class Spacing : std::uint8_t {
  dense,   // contiguous, and the allocation ends with the last element
  padded,  // every row is aligned for the widest loads, and poison follows the last
  odd,     // an odd stride, from a pointer that is aligned only to its element
  shifted  // an aligned stride, from such a pointer
};
inline constexpr std::array kSpacings{Spacing::dense, Spacing::padded, Spacing::odd, Spacing::shifted};

constexpr const char* name_of(Spacing spacing) {
  return std::array{"dense", "padded", "odd", "shifted"}.at(static_cast<std::size_t>(spacing));
}

class Matrix {
 public:
  /// Poison throughout.
  Matrix(qj_type type, std::int64_t rows, std::int64_t columns, Spacing spacing,
         qj_scale_layout layout = QJ_SCALES_LINEAR)
      : type_(type), layout_(layout), rows_(rows), columns_(columns), stride_(columns) {
    std::int64_t margin = 0;
    if (spacing == Spacing::padded || spacing == Spacing::shifted) stride_ = (columns / 32 + 1) * 32;
    if (spacing == Spacing::odd) stride_ = (columns + 1) | 1;
    if (spacing != Spacing::dense) first_ = spacing == Spacing::padded ? 64 : 1;
    if (spacing == Spacing::padded) margin = 8 * stride_;
    const std::int64_t elements = first_ + std::max<std::int64_t>(rows - 1, 0) * stride_ + columns + margin;
    memory_ = Memory(elements * bytes_of(type), kPoison);
    if (type == QJ_MXFP8) scales_ = Memory(aligned_size(scale_bytes(layout, columns / kBlock, rows)), kPoison);
  }

  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] std::byte* data() const { return memory_.data() + offset(0, 0); }
  /// Empty unless it is MXFP8.
  [[nodiscard]] const Memory& scales() const { return scales_; }
  /// As the API takes it.
  [[nodiscard]] std::int64_t stride() const { return stride_ == columns_ ? 0 : stride_; }

  void poison() const { memory_.fill(kPoison), scales_.fill(kPoison); }

  /// Repeats these rows to the end, and returns them as rounded to the type. MXFP8 gets larger scales than it needs,
  /// at random, so that neighbouring blocks differ in theirs.
  [[nodiscard]] std::vector<float> assign(std::vector<float> values) const;

  /// Not for MXFP8. Sets each element to `value(row, column)`. Only the first `period` rows are asked for: the others
  /// repeat them.
  template <class Value>
  void write(Value value, std::int64_t period) const {
    Bytes bytes(memory_.size(), kPoison);
    for (std::int64_t row = 0; row < rows_; ++row) {
      if (row >= period)
        std::copy_n(&bytes[offset(row - period, 0)], columns_ * bytes_of(type_), &bytes[offset(row, 0)]);
      for (std::int64_t column = 0; row < period && column < columns_; ++column)
        store(type_, &bytes[offset(row, column)], value(row, column));
    }
    memory_.write(bytes);
  }

  struct Contents {
    std::vector<float> values;          // row after row
    std::string stray_write;            // where the poison around them changed, if it did
    std::vector<ScaledBlock> blocks{};  // of MXFP8

    /// An element; or for MXFP8, which stands for many values, the one of them that is nearest to `wanted`.
    [[nodiscard]] double nearest(std::int64_t at, double wanted) const {
      return blocks.empty() ? values[at] : blocks[at / kBlock].nearest(at % kBlock, wanted);
    }
  };
  [[nodiscard]] Contents read() const;

 private:
  [[nodiscard]] std::int64_t offset(std::int64_t row, std::int64_t column) const {
    return (first_ + row * stride_ + column) * bytes_of(type_);
  }
  [[nodiscard]] std::int64_t scale_at(std::int64_t row, std::int64_t column) const {
    return scale_offset(layout_, columns_ / kBlock, row, column / kBlock);
  }
  void read_blocks(const Bytes& codes, Contents& contents) const;

  qj_type type_;
  qj_scale_layout layout_;
  std::int64_t rows_, columns_, stride_;
  std::int64_t first_ = 0;
  Memory memory_, scales_;
};

}  // namespace qj::test
