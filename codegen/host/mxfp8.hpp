// Reads and writes MXFP8 a block at a time: templates/mxfp8.cuh as vector code.
#pragma once

#include "codegen/host/ir.hpp"
#include "codegen/host/program.hpp"

namespace qj::host {

/// A Scales among a kernel's arguments.
class ScaleArray {
 public:
  explicit ScaleArray(Value scales) : scales_(scales) {}

  /// The address of a row's first scale, and from there that of its `block`-th. Aligned fours are adjacent.
  [[nodiscard]] Value row(Value index) const;
  [[nodiscard]] Value in_row(Value start, Value block) const {
    return start + ((block >> 2) * per_4_blocks_ + (block & 3));
  }
  [[nodiscard]] Value at(Value index, Value block) const { return in_row(row(index), block); }

 private:
  [[nodiscard]] Value member(std::size_t offset) const { return (scales_ + offset).load({Scalar::i64}); }

  Value scales_;
  Value bytes_ = scales_.load({Scalar::pointer});
  Value first_row_ = member(offsetof(Scales, first_row));
  Value per_row_ = member(offsetof(Scales, per_row));
  Value per_32_rows_ = member(offsetof(Scales, per_32_rows));
  Value per_128_rows_ = member(offsetof(Scales, per_128_rows));
  Value per_4_blocks_ = member(offsetof(Scales, per_4_blocks));
};

/// The exact values of a block, as f32.
Value load_block(const Isa& isa, Value codes, Value scale);
/// Quantizes a block of f32. No result depends on whether the CPU flushes subnormals to zero.
void store_block(Value values, Value codes, Value scale);

}  // namespace qj::host
