// Looks up the entries of a grid. Gather instructions are not used: on AMD's cores, and on Intel's with the Downfall
// microcode, they are several times slower than either way here.
#pragma once

#include <vector>

#include "codegen/format.hpp"
#include "codegen/host/ir.hpp"
#include "codegen/host/isa.hpp"

namespace qj::host {

class GridLookup {
 public:
  GridLookup(const Grid& grid, const Isa& isa);

  [[nodiscard]] bool is_in_registers() const;

  // Both give bytes, with Grid::times applied.
  /// From a step's 16-bit indices to its vectors.
  [[nodiscard]] std::vector<Value> from_registers(Value indices) const;
  /// One vector, from the address of its indices.
  [[nodiscard]] Value from_memory(Value indices) const;

 private:
  const Isa& isa_;
  int entry_size_;
  std::vector<std::int8_t> entries_;
  std::vector<int> levels_;  // the distinct values, in order
};

}  // namespace qj::host
