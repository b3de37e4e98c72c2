// Decodes a row to floats, with the reference's arithmetic.
#include <algorithm>

#include "codegen/host/primitives.hpp"
#include "codegen/host/writer.hpp"

namespace qj::host {

void write_dequantize(Writer& kernel) {
  const Steps& steps = kernel.steps;
  const FloatType type = kernel.problem.output;
  const Weights weights(kernel, offsetof(DequantizeArgs, weights));
  const Value y = kernel.argument(offsetof(DequantizeArgs, y), Scalar::pointer);
  const Value multiplier = kernel.argument(offsetof(DequantizeArgs, multiplier), Scalar::f32);
  const Weights::Row row = weights.row(kernel.first_row);
  kernel.each_step([&](Value step, int count) {
    Decoder decoder = weights.decoder(row, step, count);
    const Value output = y + step * (steps.weights * bytes_of(type));
    for (int part = 0; part < decoder.parts(); ++part) {
      const int first = part * decoder.part_weights();
      const Value values = decoder.values(part);
      const Value bits = f32_to_bits(kernel.isa, type, values * multiplier.splat(values.lanes()));
      (output + first * bytes_of(type)).store(bits.slice(0, std::min(bits.lanes(), count - first)));
    }
  });
}

}  // namespace qj::host
