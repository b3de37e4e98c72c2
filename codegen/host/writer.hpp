// A kernel being written: its arguments, and the loops that kernels have in common.
#pragma once

#include "codegen/host/decoder.hpp"
#include "codegen/host/ir.hpp"
#include "codegen/host/mxfp8.hpp"
#include "codegen/host/program.hpp"
#include "codegen/host/steps.hpp"

namespace qj::host {

class Writer : public Function {
 public:
  /// Code for one step, which has `weights` weights.
  using StepBody = std::function<void(Value step, int weights)>;

  Writer(const std::string& name, Problem problem, const Isa& isa, Rounding rounding);

  const Problem problem;
  const Isa& isa;
  const Steps steps;
  const Value first_row = parameter(1);
  const Value end_row = parameter(2);
  const Value first_token = parameter(3);
  const Value end_token = parameter(4);

  /// A member of the kernel's struct in program.hpp.
  Value argument(std::size_t offset, Scalar scalar) { return (parameter(0) + offset).load({scalar}); }

  /// Likewise, for one that is Scales, if the kernel has a use for it.
  std::optional<ScaleArray> scales(std::size_t offset, bool is_used) {
    return is_used ? std::optional(ScaleArray(parameter(0) + offset)) : std::nullopt;
  }

  /// Among the records of `inputs` rows of x.
  [[nodiscard]] Value record(Value records, Value inputs, Value step, Value input) const {
    return records + (step * inputs + input) * steps.record_bytes();
  }

  /// Writes `body` twice: in a loop over the whole steps, and for the tail.
  void each_step(const StepBody& body);
  /// Covers the tokens with tiles of `size`, and what is left with a smaller one.
  void each_tile(int size, const std::function<void(Value token, int size)>& body);
  /// Covers the rows with vectors, and what is left with single lanes; or with blocks, if the output is MXFP8.
  void each_vector(const std::function<void(Value row, int lanes)>& body);
};

/// A Rows among the kernel's arguments.
class Weights {
 public:
  struct Row {
    Value index;
    Value scales;  // found once, since LLVM leaves that arithmetic in any loop that it is written in
  };

  Weights(Writer& kernel, std::size_t at)
      : kernel_(kernel),
        blocks_(kernel.argument(at + offsetof(Rows, blocks), Scalar::pointer)),
        scales_(kernel.scales(at + offsetof(Rows, scales), kernel.problem.format->scales_apart)) {}

  [[nodiscard]] Row row(Value index) const { return {index, scales_ ? scales_->row(index) : Value{}}; }
  [[nodiscard]] Value blocks(const Row& row, Value step) const {
    return blocks_ + (row.index * kernel_.problem.row_bytes() + step * kernel_.steps.bytes);
  }
  /// Of a step that has `count` weights.
  [[nodiscard]] Decoder decoder(const Row& row, Value step, int count) const;

 private:
  Writer& kernel_;
  Value blocks_;
  std::optional<ScaleArray> scales_;
};

/// The records of a tile's tokens, for one step.
class TileRecords {
 public:
  /// With one start, they lie one after another.
  TileRecords(std::vector<Value> starts, int record_bytes) : starts_(std::move(starts)), record_bytes_(record_bytes) {}

  /// The same records, from so many bytes in.
  TileRecords operator+(Value bytes) const;
  [[nodiscard]] Value load(int t, int offset, Type type) const;

 private:
  std::vector<Value> starts_;
  int record_bytes_;
};

/// The MultiplyArgs, as all families use them.
class Operands {
 public:
  explicit Operands(Writer& kernel) : kernel_(kernel) {}

  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] Value record(Value step, Value token) const;
  [[nodiscard]] TileRecords records(Value step, Value token, int size) const;
  [[nodiscard]] Value sums(Value token) const {
    return sums_ + (token - kernel_.first_token) * kernel_.argument(offsetof(MultiplyArgs, sums_stride), Scalar::i64);
  }

 private:
  Writer& kernel_;
  Weights weights_{kernel_, offsetof(MultiplyArgs, weights)};
  Value records_ = kernel_.argument(offsetof(MultiplyArgs, records), Scalar::pointer);
  Value inputs_ = kernel_.argument(offsetof(MultiplyArgs, inputs), Scalar::i64);
  Value sources_ = kernel_.argument(offsetof(MultiplyArgs, sources), Scalar::pointer);
  Value sums_ = kernel_.argument(offsetof(MultiplyArgs, sums), Scalar::pointer);
};

// The kernels, each in the file of its name, but for the last three, which are in outputs.cpp.
void write_activations(Writer& kernel);
void write_stream(Writer& kernel, const Plan& plan);
void write_panel(Writer& kernel, const Plan& plan);
void write_tiles(Writer& kernel, const Plan& plan);
void write_dequantize(Writer& kernel);
void write_epilogue(Writer& kernel);
void write_combine(Writer& kernel);
void write_quantize(Writer& kernel);

}  // namespace qj::host
