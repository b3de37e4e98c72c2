// Decodes one step of one row into vectors, with a lowering for each kind of code.
#pragma once

#include <functional>
#include <optional>

#include "codegen/host/fields.hpp"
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
  /// A lane for each group.
  [[nodiscard]] Value scales() const { return product(*format_.scale); }
  [[nodiscard]] Value minimums() const { return product(*format_.minimum); }

 private:
  /// The field's values that govern `count` weights: `first`, and those that follow `stride` apart.
  [[nodiscard]] std::vector<int> indices(const std::string& field, int first, int count, int stride) const;
  [[nodiscard]] Value integers(const Int& node, const std::vector<int>& indices, Scalar lane) const;
  [[nodiscard]] Value product(const Product& node) const;
  /// A byte for every eight weights of the step.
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
  // Of a grid. They are read for all the parts at once.
  std::vector<Value> entries_;
  Value signs_;
  std::optional<Value> scales_, minimums_;  // likewise read once, for values()
};

}  // namespace qj::host
