#include "runtime/host/storage.hpp"

#include <algorithm>
#include <cstring>

namespace qj::host {
namespace {

std::int64_t joined_bytes(Problem problem) {
  problem.tiled_weight_scales = false;
  return problem.joined_bytes();
}

}  // namespace

Storage::Storage(const Problem& problem)
    : matrices_(problem.matrices()),
      rows_(static_cast<int>(problem.matrix_rows())),
      row_bytes_(problem.row_bytes()),
      line_bytes_(rows_ * row_bytes_),
      scale_bytes_(problem.scale_bytes()),
      packed_stride_(problem.format->scales_apart ? joined_bytes(problem) : line_bytes_),
      packed_(problem.packed),
      order_(problem.format->scales_apart ? problem.weight_scales() : gpu::ScaleOrder{}) {}

Rows Storage::rows(const void* weights, const void* scales, std::int64_t matrix, std::int64_t first_row) const {
  const std::byte* start = static_cast<const std::byte*>(weights) + matrix * (packed_ ? packed_stride_ : line_bytes_);
  const std::byte* own = packed_ ? start + line_bytes_ : static_cast<const std::byte*>(scales) + matrix * scale_bytes_;
  return {start + first_row * row_bytes_, {own, order_, first_row}};
}

void Storage::copy_rows(const std::byte* from, std::int64_t from_stride, std::byte* to, std::int64_t to_stride) const {
  for (std::int64_t matrix = 0; matrix < matrices_ && from != to; ++matrix)
    std::memcpy(to + matrix * to_stride, from + matrix * from_stride, line_bytes_);
}

template <class Copy>
void Storage::each_scale(Copy copy) const {
  for (std::int64_t matrix = 0; matrix < matrices_ && order_.columns > 0; ++matrix) {
    std::int64_t packed = matrix * packed_stride_ + line_bytes_;
    for (int row = 0; row < rows_; ++row) {
      const std::int64_t apart = matrix * scale_bytes_ + order_.of_row(row);
      for (int column = 0; column < order_.columns; ++column) copy(packed++, apart + order_.of_column(column));
    }
  }
}

void Storage::pack(const std::byte* unpacked, const std::byte* scales, std::byte* packed) const {
  copy_rows(unpacked, line_bytes_, packed, packed_stride_);
  for (std::byte* matrix = packed; matrix < packed + packed_bytes(); matrix += packed_stride_)
    std::fill(matrix + line_bytes_, matrix + packed_stride_, std::byte{0});
  each_scale([&](std::int64_t to, std::int64_t from) { packed[to] = scales[from]; });
}

void Storage::unpack(const std::byte* packed, std::byte* unpacked, std::byte* scales) const {
  copy_rows(packed, packed_stride_, unpacked, line_bytes_);
  each_scale([&](std::int64_t from, std::int64_t to) { scales[to] = packed[from]; });
}

}  // namespace qj::host
