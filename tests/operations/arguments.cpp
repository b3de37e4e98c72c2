// Bad arguments are refused with a message that names the cause, before anything is written.
#include <functional>

#include "operations/configured.hpp"
#include "operations/harness/selection.hpp"
#include "operations/layers.hpp"

namespace qj::test {
namespace {

using quantjit::MatmulArgs;

void expect_refusal(const std::string& cause, const std::function<void()>& call,
                    qj_status status = QJ_INVALID_ARGUMENT) {
  INFO("the cause is " << cause);
  try {
    call();
    FAIL_CHECK("the call was accepted");
  } catch (const quantjit::Error& error) {
    CHECK(error.status() == status);
    CHECK_THAT(error.what(), says(cause));
  }
}

template <class Pointer>
void misalign(Pointer*& pointer, int bytes) {
  pointer = reinterpret_cast<Pointer*>(reinterpret_cast<std::uintptr_t>(pointer) + bytes);
}

TEST_CASE("Bad problems are refused", "[arguments]") {
  const auto refuse = [](const std::string& cause, const std::function<void(Problem&)>& spoil,
                         qj_status status = QJ_INVALID_ARGUMENT) {
    Problem problem{.format = format_id("Q4_K"), .k = 256, .n = 20};
    spoil(problem);
    const quantjit::Device& opened = device();
    expect_refusal(cause, [&] { static_cast<void>(opened.prepare(problem)); }, status);
  };
  refuse("256", [](Problem& problem) { problem.k = 300; });
  refuse("-256", [](Problem& problem) { problem.k = -256; });
  refuse("0", [](Problem& problem) { problem.n = 0; });
  refuse("1099511627776", [](Problem& problem) { problem.n = std::int64_t{1} << 40; });
  refuse("9999", [](Problem& problem) { problem.format = 9999; }, QJ_UNSUPPORTED);
  refuse("output", [](Problem& problem) { problem.output = QJ_MXFP8, problem.operation = QJ_DEQUANTIZE; });
  refuse("nonsense", [](Problem& problem) { problem.plan = "nonsense rows=3"; });
}

TEST_CASE("Bad launches are refused, and write nothing", "[arguments]") {
  for (const Prepared& prepared : prepare(on_every_path({format_id("Q4_K")}, 256, 20))) {
    const Weights weights(prepared);
    const Trial trial(weights, {.tokens = 40, .bias = true});
    const auto refuse = [&](const std::string& cause, const std::function<void(MatmulArgs&)>& spoil) {
      INFO(trial.describe());
      MatmulArgs args = trial.args();
      spoil(args);
      expect_refusal(cause, [&] { prepared.kernel.matmul(args); });
    };
    refuse("weights", [](MatmulArgs& args) { args.weights = nullptr; });
    refuse("x ", [](MatmulArgs& args) { args.x = nullptr; });
    refuse("y ", [](MatmulArgs& args) { args.y = nullptr; });
    refuse("align", [](MatmulArgs& args) { misalign(args.x, 2); });
    refuse("align", [](MatmulArgs& args) { misalign(args.y, 1); });
    refuse("bias", [](MatmulArgs& args) { misalign(args.bias, 2); });
    refuse("multiplier", [](MatmulArgs& args) { misalign(args.multiplier = args.bias, 2); });
    refuse("y overlaps multiplier", [](MatmulArgs& args) { args.multiplier = static_cast<const float*>(args.y); });
    if (on_gpu()) refuse("align", [](MatmulArgs& args) { misalign(args.weights, 8); });
    refuse("token", [](MatmulArgs& args) { args.tokens = -1; });
    refuse("token", [](MatmulArgs& args) { args.tokens = std::int64_t{1} << 40; });
    refuse("x_stride", [](MatmulArgs& args) { args.x_stride = 255; });
    refuse("y_stride", [](MatmulArgs& args) { args.y_stride = -20; });
    refuse("beta", [](MatmulArgs& args) { args.beta = 0.5; });
    refuse("flags", [](MatmulArgs& args) { args.flags = 1U << 31; });
    refuse("max_blocks", [](MatmulArgs& args) { args.max_blocks = -1; });
    if (trial.args().workspace_bytes > 0) {
      refuse("workspace", [](MatmulArgs& args) { args.workspace = nullptr; });
      refuse("workspace", [](MatmulArgs& args) { misalign(args.workspace, 8); });
    }
    expect_refusal("matmul", [&] { prepared.kernel.pack(weights.unpacked().data(), trial.y().data()); });
    expect_refusal("matmul", [&] { prepared.kernel.dequantize({weights.memory().data(), trial.y().data()}); });

    CHECK((trial.y().memory().read() == Bytes(trial.y().memory().size(), kPoison)));
    expect_right(trial);
  }
}

TEST_CASE("MXFP8 comes in whole blocks", "[arguments][mxfp8]") {
  const auto refuse = [](const std::string& cause, const Problem& problem) {
    expect_refusal(cause, [&] { static_cast<void>(device().prepare(problem)); });
  };
  refuse("k is 48", {.format = format_id("F16"), .k = 48, .n = 32, .input = QJ_MXFP8});
  refuse("n is 48", {.format = format_id("F16"), .k = 32, .n = 48, .output = QJ_MXFP8});
  refuse("k is 48", {.operation = QJ_QUANTIZE, .k = 48});
  refuse("input type", {.operation = QJ_QUANTIZE, .k = 32, .input = QJ_MXFP8});
  expect_refusal("width is 48", [] { quantjit::scale_bytes(QJ_SCALES_LINEAR, 1, 48); });
}

TEST_CASE("Scales are required where they are used, and refused elsewhere", "[arguments][mxfp8]") {
  if (!has_turn()) return;
  Problem scaled = gated({.format = QJ_FORMAT_MXFP8, .k = 64, .n = 32, .input = QJ_MXFP8, .output = QJ_MXFP8});
  scaled.weight_scales = scaled.output_scales = QJ_SCALES_128X4;
  for (const Prepared& prepared : prepare({on_one_kernel(scaled), on_one_kernel(gated(packed("MXFP8", 64, 32)))})) {
    const Layer layer(prepared);
    const LayerTrial trial(layer, {.tokens = 8});
    const auto refuse = [&](const std::string& cause, const std::function<void(MatmulArgs&)>& spoil) {
      INFO(trial.describe());
      MatmulArgs args = trial.args();
      spoil(args);
      expect_refusal(cause, [&] { prepared.kernel.matmul(args); });
    };
    const bool uses = prepared.problem.layout == QJ_UNPACKED;
    for (const auto& read :
         {std::pair{"weight_scales", &MatmulArgs::weight_scales}, std::pair{"up_scales", &MatmulArgs::up_scales},
          std::pair{"x_scales", &MatmulArgs::x_scales}}) {
      const std::string name = read.first;
      refuse(uses ? "y overlaps " + name : name + " is set", [&](MatmulArgs& args) { args.*read.second = args.y; });
      if (!uses) continue;
      refuse(name + " is NULL", [&](MatmulArgs& args) { args.*read.second = nullptr; });
      refuse(name + " (0x", [&](MatmulArgs& args) { misalign(args.*read.second, 8); });
      // The last bytes of a tile are padding, and belong to it all the same.
      refuse("y_scales overlaps " + name, [&](MatmulArgs& args) { misalign(args.*read.second = args.y_scales, 496); });
    }
    refuse(uses ? "y_scales overlaps " : "y_scales is set", [](MatmulArgs& args) { args.y_scales = args.y; });
    if (uses) {
      refuse("y_scales is NULL", [](MatmulArgs& args) { args.y_scales = nullptr; });
      refuse("y_scales (0x", [](MatmulArgs& args) { misalign(args.y_scales, 4); });
      refuse("beta", [](MatmulArgs& args) { args.beta = 1; });
      if (trial.args().workspace_bytes > 0)
        refuse("workspace overlaps y_scales",
               [](MatmulArgs& args) { args.workspace = args.y_scales, args.workspace_bytes = QJ_ALIGNMENT; });
    }
    CHECK((trial.y().memory().read() == Bytes(trial.y().memory().size(), kPoison)));
    expect_right(trial);
  }
}

TEST_CASE("Conversions check their scales", "[arguments][mxfp8]") {
  if (!has_turn()) return;
  const auto kernel = [](qj_operation operation, const char* format) {
    return device().prepare({.operation = operation, .format = format_id(format), .k = 32, .n = 16});
  };
  const std::array<Memory, 3> memory{Memory(1 << 16), Memory(1 << 16), Memory(1 << 16)};
  std::byte* const a = memory[0].data();
  std::byte* const b = memory[1].data();
  std::byte* const c = memory[2].data();

  const quantjit::Kernel pack = kernel(QJ_PACK, "MXFP8");
  expect_refusal("scales is NULL", [&] { pack.pack(a, b); });
  expect_refusal("aligned", [&] { pack.pack_with_scales(a, c + 1, b); });
  expect_refusal("packed overlaps scales", [&] { pack.pack_with_scales(a, b, b); });
  expect_refusal("packed overlaps unpacked", [&] { pack.pack_with_scales(a, c, a); });
  expect_refusal("unpacked overlaps scales", [&] { kernel(QJ_UNPACK, "MXFP8").unpack_with_scales(a, b, b); });
  expect_refusal("scales is set", [&] { kernel(QJ_PACK, "Q8_0").pack_with_scales(a, c, b); });

  const quantjit::Kernel dequantize = kernel(QJ_DEQUANTIZE, "MXFP8");
  expect_refusal("weight_scales is NULL", [&] { dequantize.dequantize({.weights = a, .y = b}); });
  expect_refusal("y overlaps weight_scales",
                 [&] { dequantize.dequantize({.weights = a, .y = b, .weight_scales = b}); });
  expect_refusal("weight_scales is set",
                 [&] { kernel(QJ_DEQUANTIZE, "Q8_0").dequantize({.weights = a, .y = b, .weight_scales = c}); });

  const quantjit::Kernel quantize = kernel(QJ_QUANTIZE, "F32");
  expect_refusal("y_scales is NULL", [&] { quantize.quantize({a, b, nullptr, 2}); });
  expect_refusal("y_scales overlaps x", [&] { quantize.quantize({a, b, a, 2}); });
  expect_refusal("y overlaps x", [&] { quantize.quantize({a, a, c, 2}); });
  expect_refusal("y_stride", [&] { quantize.quantize({a, b, c, 2, 0, 31}); });
}

TEST_CASE("Bad gated problems and mixtures of experts are refused", "[arguments]") {
  const auto refuse = [](const std::string& cause, const std::function<void(Problem&)>& spoil,
                         qj_status status = QJ_INVALID_ARGUMENT) {
    Problem problem = routed(gated(packed("Q8_0", 96, 20)), 4, 2);
    spoil(problem);
    expect_refusal(cause, [&] { static_cast<void>(device().prepare(problem)); }, status);
  };
  const auto mix = [](qj_format up) {
    return [up](Problem& problem) { problem.gated_weights = QJ_MIXED_WEIGHTS, problem.up_format = up; };
  };
  refuse("gated_weights is 3", [](Problem& problem) { problem.gated_weights = static_cast<qj_gated_weights>(3); });
  refuse("no activation", [](Problem& problem) { problem = gated(problem, QJ_NOT_GATED, QJ_FUSED_WEIGHT); });
  refuse("not QJ_MIXED_WEIGHTS", [](Problem& problem) { problem.up_format = format_id("Q4_0"); });
  refuse("Q4_K's block of 256", mix(format_id("Q4_K")));
  refuse("9999", mix(9999), QJ_UNSUPPORTED);
  refuse("n of a fused weight is 8388609",
         [](Problem& problem) { problem.gated_weights = QJ_FUSED_WEIGHT, problem.n = (1 << 23) + 1; });
  refuse("experts is -1", [](Problem& problem) { problem.experts = -1; });
  refuse("experts is 4097", [](Problem& problem) { problem.experts = QJ_MAX_EXPERTS + 1; });
  refuse("top_k is 0", [](Problem& problem) { problem.top_k = 0; });
  refuse("top_k is 257", [](Problem& problem) { problem.top_k = QJ_MAX_TOP_K + 1; });
  refuse("top_k is set", [](Problem& problem) { problem.experts = 0; });
  refuse("combine is set", [](Problem& problem) { problem = routed(problem, 0, 0, true); });
  refuse("dequantize takes none", [](Problem& problem) { problem.operation = QJ_DEQUANTIZE; });
  refuse("dequantize takes one matrix",
         [](Problem& problem) { problem.operation = QJ_DEQUANTIZE, problem.activation = QJ_NOT_GATED; });
  if (!on_gpu()) return;
  refuse("cuBLAS serves no gated matmul", [](Problem& problem) { problem.plan = "cublas"; });
  refuse("has 2040 bytes, and a GPU needs a multiple of 16: pack",
         [](Problem& problem) { problem.layout = QJ_UNPACKED; });
}

TEST_CASE("Bad launches with a gate or experts are refused, and write nothing", "[arguments]") {
  if (!has_turn()) return;
  const Problem whole = routed(gated(packed("Q8_0", 96, 20), QJ_SWIGLU_CLAMPED), 4, 2, true);
  for (const Prepared& prepared : prepare({on_one_kernel(whole)})) {
    const Layer layer(prepared);
    const LayerTrial trial(layer, {.tokens = 5, .biases = 3, .multipliers = 3, .per_slot = true});
    const auto refuse = [&](const std::string& cause, const std::function<void(MatmulArgs&)>& spoil) {
      MatmulArgs args = trial.args();
      spoil(args);
      expect_refusal(cause, [&] { prepared.kernel.matmul(args); });
    };
    refuse("up_weights is NULL", [](MatmulArgs& args) { args.up_weights = nullptr; });
    refuse("ids is NULL", [](MatmulArgs& args) { args.ids = nullptr; });
    refuse("slot_weights is NULL", [](MatmulArgs& args) { args.slot_weights = nullptr; });
    refuse("ids (", [](MatmulArgs& args) { misalign(args.ids, 2); });
    refuse("up_bias (", [](MatmulArgs& args) { misalign(args.up_bias, 2); });
    if (on_gpu()) refuse("up_weights (", [](MatmulArgs& args) { misalign(args.up_weights, 8); });
    refuse("top_k is 2", [](MatmulArgs& args) { args.tokens = (1 << 23) + 1; });
    expect_refusal("top_k is 2", [&] { static_cast<void>(prepared.kernel.workspace_bytes((1 << 23) + 1)); });
    for (const qj_clamp& clamp : {qj_clamp{-1, 1, 1}, {NAN, 1, 1}, {7, INFINITY, 1}, {7, 1, NAN}})
      refuse("the clamp's", [&](MatmulArgs& args) { args.clamp = &clamp; });
    // Each of these ends in y's first element, and so is refused only if it is counted in full.
    const auto ending_in_y = [&]<class T>(const T*& pointer, int count) {
      pointer = static_cast<const T*>(trial.args().y) - (count - 1);
    };
    refuse("y overlaps ids", [&](MatmulArgs& args) { ending_in_y(args.ids, 5 * 2); });
    refuse("y overlaps slot_weights", [&](MatmulArgs& args) { ending_in_y(args.slot_weights, 5 * 2); });
    refuse("y overlaps bias", [&](MatmulArgs& args) { ending_in_y(args.bias, 4 * 20); });
    refuse("y overlaps up_bias", [&](MatmulArgs& args) { ending_in_y(args.up_bias, 4 * 20); });
    refuse("y overlaps up_multiplier", [&](MatmulArgs& args) { ending_in_y(args.up_multiplier, 4); });
    refuse("y overlaps x", [](MatmulArgs& args) { args.x = static_cast<const float*>(args.y) - (5 * 2 * 96 - 1); });
    refuse("workspace overlaps ids", [](MatmulArgs& args) { args.ids = static_cast<std::int32_t*>(args.workspace); });

    CHECK((trial.y().memory().read() == Bytes(trial.y().memory().size(), kPoison)));
    expect_right(trial);
  }
}

TEST_CASE("Arguments that the problem has no use for are refused", "[arguments]") {
  if (!has_turn()) return;
  for (const Prepared& prepared : prepare({on_one_kernel(gated(packed("Q8_0", 96, 32), QJ_SWIGLU, QJ_FUSED_WEIGHT))})) {
    const auto refuse = [&](const std::string& name, const MatmulArgs& args) {
      expect_refusal(name + " is set, and matmul Q8_0 96x32 packed f32->f32 swiglu fused-weight has no use for it",
                     [&] { prepared.kernel.matmul(args); });
    };
    const float number = 1;
    const std::int32_t id = 0;
    const qj_clamp clamp{1, 1, 1};
    refuse("up_weights", {.up_weights = &number});
    refuse("up_bias", {.up_bias = &number});
    refuse("up_multiplier", {.up_multiplier = &number});
    refuse("clamp", {.clamp = &clamp});
    refuse("ids", {.ids = &id});
    refuse("slot_weights", {.slot_weights = &number});
    refuse("QJ_INPUT_PER_SLOT", {.flags = QJ_INPUT_PER_SLOT});
  }
}

}  // namespace
}  // namespace qj::test
