// Reads many values of a field at once. The bit positions become loads, shuffles, shifts and masks.
#pragma once

#include <vector>

#include "codegen/format.hpp"
#include "codegen/host/ir.hpp"

namespace qj::host {

/// Reads from a run of consecutive blocks, and never outside it. Values are numbered on through the blocks, and are
/// asked for in lists whose length is a power of two.
class FieldReader {
 public:
  FieldReader(const Format& format, Value blocks, int bytes) : format_(format), blocks_(blocks), bytes_(bytes) {}

  /// One unsigned value to a lane.
  [[nodiscard]] Value values(const std::string& field, const std::vector<int>& indices, Scalar lane) const;
  /// The bits of 8-bit values, as eight conditions each.
  [[nodiscard]] Value flags(const std::string& field, const std::vector<int>& indices) const;

 private:
  struct Lanes;

  [[nodiscard]] Value gather(const std::vector<int>& bytes) const;
  [[nodiscard]] Value extract(const Lanes& lanes, Scalar lane) const;

  const Format& format_;
  Value blocks_;
  int bytes_;
};

}  // namespace qj::host
