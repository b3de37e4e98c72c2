// The kernels that write y: the epilogue of a piece of sums, the weighted sum of a token's slots, and the quantizer.
// A lane's result does not depend on the width of its vector, so none depends on how the rows are cut.
#include "codegen/host/gate.hpp"
#include "codegen/host/primitives.hpp"
#include "codegen/host/writer.hpp"

namespace qj::host {
namespace {

using enum Scalar;

/// An Output among the kernel's arguments.
class Destination {
 public:
  Destination(Writer& kernel, std::size_t at)
      : kernel_(kernel),
        y_(kernel.argument(at + offsetof(Output, y), pointer)),
        stride_(kernel.argument(at + offsetof(Output, stride), i64)),
        adds_(kernel.argument(at + offsetof(Output, adds), i64) > 0),
        scales_(kernel.scales(at + offsetof(Output, scales), kernel.problem.scaled_output())) {}

  void store(Value place, Value row, Value values) const {
    const FloatType type = kernel_.problem.output;
    const Value address = y_ + (place * stride_ + row * bytes_of(type));
    if (scales_) {
      store_block(values, address, scales_->at(place, row / gpu::kScaledCodes));
      return;
    }
    const Variable result(values);
    kernel_.branch(adds_, [&] { result.set(values + load_floats(kernel_.isa, type, address, values.lanes())); });
    address.store(f32_to_bits(kernel_.isa, type, *result));
  }

 private:
  Writer& kernel_;
  Value y_, stride_, adds_;
  std::optional<ScaleArray> scales_;
};

/// One of the epilogue's projections.
class Source {
 public:
  Source(Writer& kernel, int index)
      : kernel_(kernel), at_(offsetof(EpilogueArgs, projections) + index * sizeof(Projection)) {}

  [[nodiscard]] Value load(Value token, Value row, int lanes) const {
    const Value sums = sums_ + ((token - kernel_.first_token) * stride_ + (row - kernel_.first_row) * 4);
    const Variable result(sums.load({f32, lanes}) * multiplier_.splat(lanes));
    kernel_.branch(bias_.is_set(), [&] { result.set(*result + (bias_ + row * 4).load({f32, lanes})); });
    return *result;
  }

 private:
  Writer& kernel_;
  std::size_t at_;
  Value sums_ = kernel_.argument(at_ + offsetof(Projection, sums), pointer);
  Value bias_ = kernel_.argument(at_ + offsetof(Projection, bias), pointer);
  Value multiplier_ = kernel_.argument(at_ + offsetof(Projection, multiplier), f32);
  Value stride_ = kernel_.argument(offsetof(EpilogueArgs, sums_stride), i64);
};

}  // namespace

void write_epilogue(Writer& kernel) {
  const Source first(kernel, 0);
  const Source up(kernel, 1);
  const Gate gate(kernel.parameter(0) + offsetof(EpilogueArgs, formula));
  const Destination y(kernel, offsetof(EpilogueArgs, output));
  const Value places = kernel.argument(offsetof(EpilogueArgs, places), pointer);
  kernel.loop("token", kernel.first_token, kernel.end_token, 1, [&](Value token) {
    const Variable place(token);
    kernel.branch(places.is_set(), [&] { place.set((places + token * 8).load({i64})); });
    kernel.each_vector([&](Value row, int lanes) {
      const Value values = first.load(token, row, lanes);
      y.store(*place, row, kernel.problem.gated() ? gate(values, up.load(token, row, lanes)) : values);
    });
  });
}

void write_combine(Writer& kernel) {
  const Value slots = kernel.argument(offsetof(CombineArgs, slots), pointer);
  const Value ids = kernel.argument(offsetof(CombineArgs, ids), pointer);
  const Value weights = kernel.argument(offsetof(CombineArgs, slot_weights), pointer);
  const Value experts = kernel.argument(offsetof(CombineArgs, experts), i64);
  const Value top_k = kernel.argument(offsetof(CombineArgs, top_k), i64);
  const Value n = kernel.argument(offsetof(CombineArgs, n), i64);
  const Destination y(kernel, offsetof(CombineArgs, output));
  kernel.loop("token", kernel.first_token, kernel.end_token, 1, [&](Value token) {
    kernel.each_vector([&](Value row, int lanes) {
      const Variable sum(kernel.constant({f32, lanes}, 0));
      kernel.loop("slot", token * top_k, (token + 1) * top_k, 1, [&](Value slot) {
        // Without its sign, a negative id is too large.
        kernel.branch((ids + slot * 4).load({i32}).widen(i64) < experts, [&] {
          const Value weight = (weights + slot * 4).load({f32}).splat(lanes);
          sum.set(multiply_add(weight, (slots + (slot * n + row) * 4).load({f32, lanes}), *sum));
        });
      });
      y.store(token, row, *sum);
    });
  });
}

void write_quantize(Writer& kernel) {
  const FloatType type = kernel.problem.input;
  const Value x = kernel.argument(offsetof(QuantizeArgs, x), pointer);
  const Value x_stride = kernel.argument(offsetof(QuantizeArgs, x_stride), i64);
  const Destination y(kernel, offsetof(QuantizeArgs, output));
  kernel.loop("token", kernel.first_token, kernel.end_token, 1, [&](Value token) {
    kernel.each_vector([&](Value row, int lanes) {
      y.store(token, row, load_floats(kernel.isa, type, x + (token * x_stride + row * bytes_of(type)), lanes));
    });
  });
}

}  // namespace qj::host
