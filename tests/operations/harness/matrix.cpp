#include "operations/harness/matrix.hpp"

#include <fmt/format.h>

namespace qj::test {

Matrix::Contents Matrix::read() const {
  Bytes bytes = memory_.read();
  Contents contents{std::vector<float>(rows_ * columns_), {}};
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; column < columns_; ++column)
      contents.values[row * columns_ + column] = load(type_, &bytes[offset(row, column)]);
    std::fill_n(&bytes[offset(row, 0)], columns_ * bytes_of(type_), kPoison);
  }
  const auto stray = std::ranges::find_if(bytes, [](std::byte byte) { return byte != kPoison; });
  if (stray != bytes.end()) {
    const std::int64_t element = (stray - bytes.begin()) / bytes_of(type_) - first_;
    contents.stray_write = fmt::format("wrote outside the {} x {} output, first at [{}, {}]\n", rows_, columns_,
                                       element / stride_, element % stride_);
  }
  return contents;
}

}  // namespace qj::test
