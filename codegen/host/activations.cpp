// Stage 0 of a matmul: writes each token's activations as the records that steps.hpp describes.
#include "codegen/host/primitives.hpp"
#include "codegen/host/writer.hpp"

namespace qj::host {
namespace {

using enum Scalar;

static_assert(kActivationRun == gpu::kScaledCodes, "a run of MXFP8 input is one block");

/// The bits of 2^-119, the least power of two by which 127 can be divided.
constexpr int kLeastPeak = 8 << 23;

/// A lane for each `length` lanes of `values`, which are combined by halving.
Value reduce_each(Value values, int length, const std::function<Value(Value, Value)>& combine) {
  for (int half = length / 2; half > 0; half /= 2) {
    const auto halves = [&](int high) {
      return values.shuffle(values.lanes() / 2, [&](int i) { return i + (i / half + high) * half; });
    };
    const Value low = halves(0);
    values = combine(low, halves(1));
  }
  return values;
}

/// Quantizes a step's runs together, so that they share their divisions. An infinity or NaN goes into its run's scale,
/// and so into every result of the token.
void quantize(const Steps& steps, Value values, Value record) {
  Function& function = values.function();
  // As integers, magnitudes keep their order, with NaN above infinity.
  const Value peaks =
      reduce_each(values.as(i32) & 0x7FFFFFFF, kActivationRun, [](Value a, Value b) { return a.max(b); });
  const Value bounded = peaks.max(kLeastPeak).as(f32);
  const Value scales = (peaks > 0).select(bounded / 127, 0);
  const Value inverses = (function.constant(bounded.type(), 127) / bounded).shuffle(steps.weights, [](int i) {
    return i / kActivationRun;
  });
  const Value rounder = function.constant(values.type(), kRounder);
  const Value codes = (values * inverses + rounder).as(i32) - rounder.as(i32);
  record.store(codes.max(INT8_MIN).min(INT8_MAX).to(i8));  // a narrowing that saturates is the cheapest

  const Value sums = reduce_each(codes, steps.group, std::plus{}).shuffle(steps.groups(), [&](int place) {
    return steps.group_at(place);
  }) * -1;
  (record + Steps::scales_at()).store(scales.shuffle(steps.groups(), [&](int place) {
    return steps.group_at(place) * steps.group / kActivationRun;
  }));
  (record + steps.sums_at()).store(sums.to(f32));
  (record + steps.offsets_at()).store(sums * steps.bias);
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
      std::vector<Value> runs(steps.weights / kActivationRun, kernel.constant({f32, kActivationRun}, 0));
      for (int run = 0; run < count / kActivationRun; ++run) {
        const Value from = input + run * kActivationRun * bytes_of(type);
        runs[run] = scales ? load_block(kernel.isa, from, scales->at(token, step * runs.size() + run))
                           : load_floats(kernel.isa, type, from, kActivationRun);
      }
      const Value values = concatenate(runs);
      if (steps.int8)
        quantize(steps, values, record);
      else
        record.store(steps.bf16 ? f32_to_bits(kernel.isa, FloatType::bf16, values) : values);
    });
  });
}

}  // namespace qj::host
