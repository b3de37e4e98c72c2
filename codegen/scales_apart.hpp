// Between blocks, as a description has them, and the form in which the reference and the samples have a format that
// keeps its scales apart: all the codes, and then all the scales. Other formats are the same in both.
#pragma once

#include <algorithm>
#include <cstdint>

#include "codegen/format.hpp"

namespace qj {

/// Where each block of `count` weights is in that form. `Byte` is one byte, and may be const.
template <class Byte>
class StoredBlocks {
 public:
  StoredBlocks(const Format& format, Byte* bytes, std::int64_t count)
      : codes_(bytes),
        scales_(format.scales_apart ? bytes + format.bytes_in_line(count) : nullptr),
        code_bytes_(format.bytes_in_line(format.block_weights)) {}

  template <class To>
  void read(std::int64_t index, To* block) const {
    std::copy_n(codes_ + index * code_bytes_, code_bytes_, block);
    if (scales_ != nullptr) block[code_bytes_] = scales_[index];
  }
  void write(std::int64_t index, const Byte* block) const {
    std::copy_n(block, code_bytes_, codes_ + index * code_bytes_);
    if (scales_ != nullptr) scales_[index] = block[code_bytes_];
  }

 private:
  Byte* codes_;
  Byte* scales_;
  std::int64_t code_bytes_;
};

}  // namespace qj
