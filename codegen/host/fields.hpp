// Reads many values of a field at once. The bit positions become loads, shuffles, shifts and masks.
#pragma once

#include <vector>

#include "codegen/format.hpp"
#include "codegen/host/ir.hpp"
#include "codegen/host/isa.hpp"

namespace qj::host {

/// Reads from a run of consecutive blocks, and never outside it. Values are numbered on through the blocks, and are
/// asked for in lists whose length is a power of two.
class FieldReader {
 public:
  FieldReader(const Format& format, const Isa& isa, Value blocks, int bytes)
      : format_(format), isa_(isa), blocks_(blocks), bytes_(bytes) {}

  /// One unsigned value to a lane.
  [[nodiscard]] Value values(const std::string& field, const std::vector<int>& indices, Scalar lane) const;

 private:
  struct Lanes;

  [[nodiscard]] Value gather(const std::vector<int>& bytes) const;
  /// The word that starts at the byte of each lane's piece, or of one in `every`.
  [[nodiscard]] Value words(const Lanes& lanes, Scalar word, int every = 1) const;
  /// Likewise, each in a lane of that type.
  [[nodiscard]] Value widened_words(const Lanes& lanes, Scalar word, Scalar lane) const;
  [[nodiscard]] Value pick_vector(const Lanes& lanes, Scalar word, Scalar lane) const;
  [[nodiscard]] Value extract_bytes(const Lanes& lanes) const;
  [[nodiscard]] Value extract(const Lanes& lanes, Scalar lane) const;

  const Format& format_;
  const Isa& isa_;
  Value blocks_;
  int bytes_;
};

}  // namespace qj::host
