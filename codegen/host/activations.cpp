// Stage 0 of a matmul: writes each token's activations as the records that steps.hpp describes.
#include "codegen/host/primitives.hpp"
#include "codegen/host/writer.hpp"

namespace qj::host {
namespace {

using enum Scalar;

static_assert(kActivationRun == gpu::kScaledCodes, "a run of MXFP8 input is one block");

/// The bits of 2^-119, the least power of two by which 127 can be divided.
constexpr int kLeastPeak = 8 << 23;

/// Quantizes the `run`-th kActivationRun values of a record. An infinity or NaN goes into their scale, and so into
/// every result of the token.
void quantize(const Steps& steps, Value values, Value record, Value run) {
  // As integers, magnitudes keep their order, with NaN above infinity.
  const Value peak = (values.as(i32) & 0x7FFFFFFF).reduce([](Value a, Value b) { return a.max(b); });
  const Value bounded = peak.max(kLeastPeak).as(f32);
  const Value scale = (peak > 0).select(bounded / 127, 0);
  const Value inverse = values.function().constant({f32}, 127) / bounded;
  const Value rounder = values.function().constant(values.type(), kRounder);
  const Value codes = (values * inverse.splat(kActivationRun) + rounder).as(i32) - rounder.as(i32);
  (record + run * kActivationRun).store(codes.to(i8));

  const int groups = kActivationRun / steps.group;
  for (int group = 0; group < groups; ++group) {
    const Value sum = codes.slice(group * steps.group, steps.group).reduce(std::plus{}) * -1;
    const Value entry = record + (run * groups + group) * 4;
    (entry + Steps::scales_at()).store(scale);
    (entry + steps.sums_at()).store(sum.to(f32));
    (entry + steps.offsets_at()).store(sum * steps.bias);
  }
}

}  // namespace

void write_activations(Writer& kernel) {
  const Steps& steps = kernel.steps;
  const FloatType type = kernel.problem.input;
  const Value x = kernel.argument(offsetof(ActivationsArgs, x), pointer);
  const Value x_stride = kernel.argument(offsetof(ActivationsArgs, x_stride), i64);
  const Value records = kernel.argument(offsetof(ActivationsArgs, records), pointer);
  const Value inputs = kernel.argument(offsetof(ActivationsArgs, inputs), i64);
  const std::optional<ScaleArray> scales =
      kernel.scales(offsetof(ActivationsArgs, scales), kernel.problem.scaled_input());
  kernel.loop("token", kernel.first_token, kernel.end_token, 1, [&](Value token) {
    kernel.each_step([&](Value step, int count) {
      const Value input = x + (token * x_stride + step * (steps.weights * bytes_of(type)));
      const Value record = kernel.record(records, inputs, step, kernel.first_row + (token - kernel.first_token));
      if (!steps.int8 && !steps.bf16 && !scales) {
        record.store(bits_to_f32(kernel.isa, type, input.load({storage_of(type), count}).pad(steps.weights)));
        return;
      }
      if (count < steps.weights) record.store(kernel.constant({i32, steps.record_bytes() / 4}, 0));
      kernel.loop("run", 0, count / kActivationRun, 1, [&](Value run) {
        const Value from = input + run * (kActivationRun * bytes_of(type));
        const Value values =
            scales ? load_block(kernel.isa, from, scales->at(token, step * (steps.weights / kActivationRun) + run))
                   : load_floats(kernel.isa, type, from, kActivationRun);
        if (steps.int8)
          quantize(steps, values, record, run);
        else
          (record + run * (steps.operand_bytes() / steps.weights * kActivationRun))
              .store(steps.bf16 ? f32_to_bits(kernel.isa, FloatType::bf16, values) : values);
      });
    });
  });
}

}  // namespace qj::host
