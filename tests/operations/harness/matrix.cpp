#include "operations/harness/matrix.hpp"

#include <fmt/format.h>

#include <utility>

namespace qj::test {
namespace {

bool is_written(std::byte byte) { return byte != kPoison; }

}  // namespace

std::vector<float> Matrix::assign(std::vector<float> values) const {
  const std::int64_t period = std::ssize(values) / columns_;
  if (type_ != QJ_MXFP8) {
    for (float& value : values) value = rounded(type_, value);
    write([&](std::int64_t row, std::int64_t column) { return values[row * columns_ + column]; }, period);
    return values;
  }
  constexpr int kBinadesOfCodes = 17;
  Random random(base_seed());
  std::vector<ScaledBlock> blocks;
  for (auto first = values.begin(); first != values.end(); first += kBlock) {
    const std::span<float, kBlock> span(first, kBlock);
    ScaledBlock& block = blocks.emplace_back(quantized(span).loosened(random.between(0, kBinadesOfCodes)));
    // Some quantizers give zeros a factor of one.
    if (std::ranges::count(span, 0.0F) == kBlock && random.between(0, 1) == 1) block.scale = 127;
    for (std::int64_t i = 0; i < kBlock; ++i) span[i] = static_cast<float>(block.value(i));
  }
  Bytes codes(memory_.size(), kPoison);
  Bytes scales(scales_.size(), kPoison);
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; column < columns_; column += kBlock) {
      const ScaledBlock& block = blocks[(row % period * columns_ + column) / kBlock];
      std::memcpy(&codes[offset(row, column)], block.codes.data(), kBlock);
      scales[scale_at(row, column)] = std::byte{block.scale};
    }
  }
  memory_.write(codes);
  scales_.write(scales);
  return values;
}

void Matrix::read_blocks(const Bytes& codes, Contents& contents) const {
  Bytes scales = scales_.read();
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; column < columns_; column += kBlock) {
      ScaledBlock& block = contents.blocks.emplace_back();
      block.scale = std::to_integer<std::uint8_t>(std::exchange(scales[scale_at(row, column)], kPoison));
      std::memcpy(block.codes.data(), &codes[offset(row, column)], kBlock);
      for (std::int64_t i = 0; i < kBlock; ++i)
        contents.values[row * columns_ + column + i] = static_cast<float>(block.value(i));
    }
  }
  if (const auto stray = std::ranges::find_if(scales, is_written); stray != scales.end())
    contents.stray_write = fmt::format("wrote the padding of the scales, first at byte {}\n", stray - scales.begin());
}

Matrix::Contents Matrix::read() const {
  Bytes bytes = memory_.read();
  Contents contents{std::vector<float>(rows_ * columns_), {}};
  if (type_ == QJ_MXFP8) read_blocks(bytes, contents);
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; type_ != QJ_MXFP8 && column < columns_; ++column)
      contents.values[row * columns_ + column] = load(type_, &bytes[offset(row, column)]);
    std::fill_n(&bytes[offset(row, 0)], columns_ * bytes_of(type_), kPoison);
  }
  const auto stray = std::ranges::find_if(bytes, is_written);
  if (stray != bytes.end()) {
    const std::int64_t element = (stray - bytes.begin()) / bytes_of(type_) - first_;
    contents.stray_write += fmt::format("wrote outside the {} x {} output, first at [{}, {}]\n", rows_, columns_,
                                        element / stride_, element % stride_);
  }
  return contents;
}

}  // namespace qj::test
