// Where a weight's rows and scales lie in memory, and the copies between its two layouts.
//
// A GGUF format is the same packed and unpacked. Packed MXFP8 is joined: each matrix is its codes and then its linear
// scales, padded to 16 bytes.
#pragma once

#include <cstddef>

#include "codegen/host/program.hpp"

namespace qj::host {

/// Of the first weight of a problem, with all its experts.
class Storage {
 public:
  explicit Storage(const Problem& problem);

  [[nodiscard]] std::int64_t row_bytes() const { return row_bytes_; }
  [[nodiscard]] std::int64_t packed_bytes() const { return matrices_ * packed_stride_; }
  /// A matrix from one of its rows on, in the problem's layout.
  [[nodiscard]] Rows rows(const void* weights, const void* scales, std::int64_t matrix, std::int64_t first_row) const;

  void pack(const std::byte* unpacked, const std::byte* scales, std::byte* packed) const;
  void unpack(const std::byte* packed, std::byte* unpacked, std::byte* scales) const;

 private:
  /// Calls `copy(packed, apart)` with the two offsets of every scale.
  template <class Copy>
  void each_scale(Copy copy) const;
  void copy_rows(const std::byte* from, std::int64_t from_stride, std::byte* to, std::int64_t to_stride) const;

  std::int64_t matrices_;
  int rows_;
  std::int64_t row_bytes_;
  std::int64_t line_bytes_, scale_bytes_, packed_stride_;  // of one matrix: unpacked, its rows and scales; and packed
  bool packed_;
  gpu::ScaleOrder order_;  // with no columns, unless scales are kept apart
};

}  // namespace qj::host
