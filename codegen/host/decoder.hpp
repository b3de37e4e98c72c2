// Decodes one step of one row into vectors, with a lowering for each kind of code.
#pragma once

#include <functional>
#include <optional>

#include "codegen/host/fields.hpp"
#include "codegen/host/grid.hpp"
#include "codegen/host/isa.hpp"
#include "codegen/host/steps.hpp"

namespace qj::host {

/// In a step of fewer than steps.weights, the lanes past the end repeat earlier weights, or are zero if they are
/// floats.
class Decoder {
 public:
  /// `scales_apart` is the address of the step's scales, if the format keeps them so.
  Decoder(const Format& format, const Steps& steps, const Isa& isa, Value blocks, Value scales_apart, int weights);

  /// How many vectors of operands hold the step's weights, and how many weights go to one. MXFP8's are its blocks.
  [[nodiscard]] int parts() const;
  [[nodiscard]] int part_weights() const;
  /// One vector of floats, or of int8 codes with `bias` added.
  [[nodiscard]] Value operands(int part, int bias);
  /// A part's weights as f32, with the reference's arithmetic.
  [[nodiscard]] Value values(int part);
  /// Calls `use` with each vector of them in the step, and its offset in bytes.
  void each_vector(const std::function<void(Value weights, int offset)>& use);
  /// A lane for each group, at its Steps::place_of.
  [[nodiscard]] Value scales() const { return product(*format_.scale); }
  [[nodiscard]] Value minimums() const { return product(*format_.minimum); }

  /// A grid that is too large for registers has its fields *staged* in memory, since a load is cheaper than taking a
  /// lane out of a vector. They are slow to come back, so a kernel may stage a step early, and name that memory here.
  static bool stages(const Format& format, const Isa& isa);
  static constexpr int kStagedBytes = 192;
  void stage(Value memory) const;
  void use_staged(Value memory) { staged_ = memory; }

 private:
  /// A 16-bit lane for each entry of the step; and where the grid has them, a byte for every eight weights.
  struct GridFields {
    Value indices, signs, plus;
  };
  static constexpr int kSignsAt = 128, kPlusAt = 160;  // in staged memory

  [[nodiscard]] GridFields grid_fields(const Grid& code) const;
  /// The field's values that govern `count` weights: `first`, and those that follow `stride` apart.
  [[nodiscard]] std::vector<int> indices(const std::string& field, int first, int count, int stride) const;
  [[nodiscard]] Value integers(const Int& node, const std::vector<int>& indices, Scalar lane) const;
  /// The same, as codes with `bias` added.
  [[nodiscard]] Value bytes(const Int& code, const std::vector<int>& at, int bias) const;
  [[nodiscard]] Value product(const Product& node) const;
  [[nodiscard]] Value signs(const Grid& code) const;

  [[nodiscard]] Value lower(const Int& code, int first, int bias) const;
  [[nodiscard]] Value lower(const Table& code, int first, int bias) const;
  [[nodiscard]] Value lower(const Grid& code, int first, int bias);
  [[nodiscard]] Value lower(const Trits& code, int first, int bias) const;
  [[nodiscard]] Value lower(const Float& code, int first, int bias) const;

  const Format& format_;
  const Steps& steps_;
  const Isa& isa_;
  Value blocks_, scales_apart_;
  int weights_;
  FieldReader fields_;
  // Of a grid, whose fields are read for all the parts at once.
  std::optional<GridLookup> grid_;
  std::optional<Value> staged_;
  GridFields unstaged_;
  std::vector<Value> entries_;              // likewise only if it is not staged
  std::optional<Value> scales_, minimums_;  // likewise read once, for values()
};

}  // namespace qj::host
