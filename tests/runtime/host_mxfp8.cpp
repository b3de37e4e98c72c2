// MXFP8 on the host, at each instruction set. The expected values come from the format's definition, in doubles.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>

#include "codegen/sample.hpp"
#include "host_levels.hpp"
#include "operations/harness/mxfp8.hpp"
#include "support/catch.hpp"

namespace qj::host {
namespace {

using enum Activation;
using enum FloatType;
using test::value_of_code;

/// Matrices of one shape. The padding of their scales, and any of their rows, is poison.
struct Scaled {
  Scaled(std::int64_t matrices, std::int64_t height, std::int64_t length, bool is_tiled, std::int64_t padding = 0)
      : rows(height), width(length), stride(length + padding), tiled(is_tiled) {
    codes.assign(matrices * rows * stride, test::kPoison);
    scales.assign(matrices * matrix_scales(), test::kPoison);
  }

  [[nodiscard]] qj_scale_layout layout() const { return tiled ? QJ_SCALES_128X4 : QJ_SCALES_LINEAR; }
  [[nodiscard]] std::int64_t matrix_scales() const { return test::scale_bytes(layout(), width / 32, rows); }

  /// Of the i-th value, counting through all the matrices.
  [[nodiscard]] std::int64_t code_at(std::int64_t i) const { return i / width * stride + i % width; }
  [[nodiscard]] std::int64_t scale_at(std::int64_t i) const {
    return i / width / rows * matrix_scales() +
           test::scale_offset(layout(), width / 32, i / width % rows, i % width / 32);
  }

  void quantize(const std::vector<float>& values) {
    for (std::int64_t first = 0; first < std::ssize(values); first += 32) {
      const test::ScaledBlock block = test::quantized(std::span(values).subspan(first).first<32>());
      scales[scale_at(first)] = std::byte{block.scale};
      std::memcpy(&codes[code_at(first)], block.codes.data(), 32);
    }
  }

  [[nodiscard]] std::vector<float> values() const {
    std::vector<float> all(codes.size() / stride * width);
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      const int scale = std::to_integer<int>(scales[scale_at(i)]);
      const double factor = scale == 255 ? INFINITY : std::ldexp(1.0, scale - 127);
      all[i] = static_cast<float>(value_of_code(std::to_integer<int>(codes[code_at(i)])) * factor);
    }
    return all;
  }

  /// Finite codes, under scales near this one.
  void draw(test::Random& random, int scale) {
    for (std::int64_t i = 0; i < std::ssize(codes) / stride * width; ++i) {
      codes[code_at(i)] = static_cast<std::byte>(random.between(0, 126) + 128 * random.between(0, 1));
      if (i % 32 == 0) scales[scale_at(i)] = static_cast<std::byte>(scale + random.between(-2, 2));
    }
  }

  bool operator==(const Scaled&) const = default;

  std::int64_t rows, width, stride;
  bool tiled;
  Bytes codes, scales;
};

/// While it lasts, this thread reads and writes subnormal floats as zeros, as it would after -ffast-math.
class FlushToZero {
 public:
  FlushToZero() {
    std::fegetenv(&before_);
    std::fenv_t flushing = before_;
#if defined(__x86_64__)
    flushing.__mxcsr |= 0x8040;
#elif defined(__aarch64__)
    flushing.__fpcr |= 1 << 24;
#endif
    std::fesetenv(&flushing);
  }
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;
  ~FlushToZero() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

/// Blocks at every size that the type has: ties and their neighbours, under peaks at and beside a change of scale.
Bytes hard_inputs(FloatType type, std::int64_t count) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  test::Random random(7);
  Bytes x(count * bytes_of(type));
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t block = i / 32;
    const auto exponent = static_cast<int>(type == f16 ? block % 43 - 34 : block % 281 - 160);
    const auto code = static_cast<int>(random.between(0, 125));
    double size = random.between(0, 3) == 0 ? value_of_code(code) : (value_of_code(code) + value_of_code(code + 1)) / 2;
    if (i % 32 == block % 32) size = 448;
    auto value = static_cast<float>(std::ldexp(size, exponent));
    if (block % 5 == 0) value = std::ldexp(50 * random.bell(), exponent);
    if (block % 47 == 0) value = 0;
    if (random.between(0, 400) == 0) value = random.among(std::array{NAN, NAN, kInfinity, 0.0F});
    std::byte* at = &x[i * bytes_of(type)];
    test::store(public_type(type), at, random.between(0, 1) == 0 ? value : -value);
    if (block % 3 == 0 && block % 47 != 0) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, at, bytes_of(type));
      bits += random.between(-1, 1);
      std::memcpy(at, &bits, bytes_of(type));
    }
  }
  return x;
}

int count_different(const std::vector<float>& got, const std::vector<float>& wanted) {
  int different = 0;
  for (std::size_t i = 0; i < got.size(); ++i)
    different +=
        std::isnan(wanted[i]) ? !std::isnan(got[i]) : std::bit_cast<int>(got[i]) != std::bit_cast<int>(wanted[i]);
  return different;
}

Problem conversion(Operation operation, const Scaled& weights, int experts) {
  return {.operation = operation,
          .format = find_format("MXFP8"),
          .k = weights.width,
          .n = weights.rows,
          .experts = experts,
          .tiled_weight_scales = weights.tiled};
}

Bytes pack(Device& device, Scaled weights, int experts) {
  const auto kernel = prepare(device, {conversion(Operation::pack, weights, experts)});
  Bytes packed(kernel->packed_bytes(), test::kPoison);
  kernel->convert(weights.codes.data(), packed.data(), weights.scales.data(), nullptr);
  return packed;
}

/// A matmul with MXFP8 in some places, and its twin, which has the same numbers there as f32. Widening is exact, so
/// their sums have the same bits; and other tests hold the twin to a reference.
class Twins {
 public:
  Twins(Device& device, const Problem& problem, std::int64_t tokens, bool per_slot)
      : device_(device), problem_(problem), tokens_(tokens), per_slot_(per_slot) {
    test::Random random(8);
    for (const Format* format : {problem.format, problem.fused_weight ? nullptr : problem.up_format})
      weights_.push_back(format != nullptr ? draw_weight(*format, random) : Weight{});
    x_.draw(random, 120);
    std::generate_n(std::back_inserter(bias_), problem.matrices() * problem.matrix_rows(),
                    [&] { return random.bell(); });
    for (std::int64_t slot = 0; slot < tokens * problem.top_k; ++slot) {
      ids_.push_back(static_cast<int>(random.between(-1, problem.experts - 1)));
      slot_weights_.push_back(random.bell());
    }
  }

  void check(const std::string& plan) const {
    Problem twin = problem_;
    twin.input = twin.output = f32;
    for (const Format** format : {&twin.format, &twin.up_format})
      if (*format != nullptr && (*format)->scales_apart) *format = find_format("F32");
    const std::vector<float> x = x_.values();
    std::vector<float> wanted(tokens_ * problem_.output_rows() * problem_.n);
    run_matmul(*prepare(device_, {twin, plan}),
               arguments(&Weight::wide, x.data(), problem_.k, wanted.data(), problem_.n));
    REQUIRE(std::ranges::all_of(wanted, [](float value) { return std::isfinite(value); }));

    const auto kernel = prepare(device_, {problem_, plan});
    const Scaled blank(1, tokens_ * problem_.output_rows(), problem_.n, problem_.tiled_output_scales, 3);
    Scaled quantized = blank;
    if (problem_.scaled_output()) quantized.quantize(wanted);
    for (const int slices : {0, 7}) {
      std::vector<float> y(wanted.size(), NAN);
      Scaled scaled_y = blank;
      quantjit::MatmulArgs args = arguments(&Weight::blocks, x.data(), problem_.k, y.data(), problem_.n);
      if (problem_.scaled_input()) std::tie(args.x, args.x_stride) = std::pair(x_.codes.data(), x_.stride);
      if (problem_.scaled_output()) std::tie(args.y, args.y_stride) = std::pair(scaled_y.codes.data(), blank.stride);
      args.y_scales = scaled_y.scales.data();
      run_matmul(*kernel, args, slices);
      CHECK((problem_.scaled_output() ? scaled_y == quantized : y == wanted));
    }
  }

 private:
  struct Weight {
    Bytes blocks, scales, wide;
  };

  Weight draw_weight(const Format& format, test::Random& random) const {
    if (!format.scales_apart) {
      const std::int64_t count = problem_.matrices() * problem_.matrix_rows() * problem_.k;
      Bytes blocks(format.bytes(count));
      sample_weights(format, random.bits(), count, blocks.data());
      return {blocks, {}, blocks};
    }
    Scaled weights(problem_.matrices(), problem_.matrix_rows(), problem_.k, problem_.tiled_weight_scales);
    weights.draw(random, 116);
    const std::vector<float> values = weights.values();
    const std::span wide = std::as_bytes(std::span(values));
    if (problem_.packed) return {pack(device_, weights, problem_.experts), {}, {wide.begin(), wide.end()}};
    return {weights.codes, weights.scales, {wide.begin(), wide.end()}};
  }

  quantjit::MatmulArgs arguments(Bytes Weight::* form, const float* x, std::int64_t x_stride, float* y,
                                 std::int64_t y_stride) const {
    return {.weights = (weights_[0].*form).data(),
            .x = x,
            .y = y,
            .tokens = tokens_,
            .x_stride = x_stride,
            .y_stride = y_stride,
            .bias = bias_.data(),
            .flags = per_slot_ ? std::uint32_t{QJ_INPUT_PER_SLOT} : 0,
            .up_weights = (weights_[1].*form).data(),
            .ids = ids_.data(),
            .slot_weights = slot_weights_.data(),
            .weight_scales = weights_[0].scales.data(),
            .up_scales = weights_[1].scales.data(),
            .x_scales = x_.scales.data()};
  }

  Device& device_;
  Problem problem_;
  std::int64_t tokens_;
  bool per_slot_;
  Scaled x_{1, per_slot_ ? tokens_* problem_.top_k : tokens_, problem_.k, problem_.tiled_input_scales, 5};
  std::vector<Weight> weights_;
  std::vector<float> bias_, slot_weights_;
  std::vector<std::int32_t> ids_;
};

/// Every kind of matmul, with K and N that end within a step and a tile of scales.
std::vector<Problem> layers() {
  const auto layer = [](const char* format, const char* up, Activation activation, int experts, bool combine,
                        FloatType input, FloatType output) {
    return Problem{.format = find_format(format),
                   .k = 288,
                   .n = output == e4m3 ? 160 : 139,
                   .input = input,
                   .output = output,
                   .activation = activation,
                   .up_format = activation == none ? nullptr : find_format(up ? up : format),
                   .fused_weight = activation != none && !up,
                   .experts = experts,
                   .top_k = experts > 0 ? 2 : 0,
                   .combine = combine};
  };
  return {layer("MXFP8", nullptr, none, 0, false, f32, f32),     layer("Q8_0", nullptr, none, 0, false, e4m3, e4m3),
          layer("MXFP8", "MXFP8", swiglu, 0, false, e4m3, e4m3), layer("Q8_0", "MXFP8", geglu, 0, false, e4m3, f32),
          layer("MXFP8", nullptr, swiglu, 3, false, e4m3, e4m3), layer("MXFP8", nullptr, none, 3, true, f32, e4m3),
          layer("MXFP8", nullptr, swiglu, 3, true, e4m3, f32)};
}

}  // namespace

TEST_CASE("Every level quantizes bit for bit, whether or not subnormals are flushed", "[host][mxfp8]") {
  constexpr std::int64_t kTokens = 131;
  constexpr std::int64_t kWidth = 23 * 32;
  constexpr std::int64_t kStride = kWidth + 32;
  std::vector<std::shared_ptr<Device>> devices = every_level();
  devices.push_back(open_device(library_for("cpu", "3")));
  for (const FloatType type : {f32, f16, bf16}) {
    const Bytes x = hard_inputs(type, kTokens * kStride);
    std::vector<float> values(kTokens * kWidth);
    for (std::int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = element(x, type, i / kWidth * kStride + i % kWidth);
    for (const bool tiled : {false, true}) {
      const Problem problem{
          .operation = Operation::quantize, .k = kWidth, .input = type, .output = e4m3, .tiled_output_scales = tiled};
      const Scaled blank(1, kTokens, kWidth, tiled, 7);
      Scaled wanted = blank;
      wanted.quantize(values);
      for (const std::shared_ptr<Device>& device : devices) {
        INFO(device->info().target << ": " << describe(problem));
        const auto kernel = prepare(*device, {problem});
        const auto quantized = [&] {
          Scaled y = blank;
          kernel->quantize(
              {sizeof(qj_quantize_args), x.data(), y.codes.data(), y.scales.data(), kTokens, kStride, y.stride},
              nullptr);
          return y;
        };
        CHECK((quantized() == wanted));
        const FlushToZero mode;
        CHECK((quantized() == wanted));
      }
    }
  }
}

TEST_CASE("Every level decodes every code under every scale", "[host][mxfp8]") {
  int turn = 0;
  for (const std::shared_ptr<Device>& device : every_level()) {
    Scaled weights(1, 256, 288, ++turn % 2 == 0);
    for (std::int64_t i = 0; i < std::ssize(weights.codes); ++i) {
      weights.codes[i] = static_cast<std::byte>(i);
      weights.scales[weights.scale_at(i)] = static_cast<std::byte>(i / 256);
    }
    Problem problem = conversion(Operation::dequantize, weights, 0);
    INFO(device->info().target << ": " << describe(problem));
    const std::vector<float> wanted = weights.values();
    const auto decoded = [&](const Bytes& blocks, const void* scales) {
      std::vector<float> y(wanted.size());
      prepare(*device, {problem})
          ->dequantize({sizeof(qj_dequantize_args), blocks.data(), y.data(), problem.k, nullptr, 0, nullptr, scales},
                       nullptr);
      return y;
    };
    CHECK(count_different(decoded(weights.codes, weights.scales.data()), wanted) == 0);
    problem.packed = true;
    problem.tiled_weight_scales = false;
    CHECK(count_different(decoded(pack(*device, weights, 0), nullptr), wanted) == 0);
  }
}

TEST_CASE("Packing joins each matrix to its scales, and unpacking leaves their padding", "[host][mxfp8]") {
  const auto device = open_device(library_for("cpu"));
  test::Random random(9);
  for (const bool tiled : {false, true}) {
    Scaled weights(3, 131, 160, tiled);
    Scaled back = weights;
    weights.draw(random, 127);
    Bytes wanted;
    for (std::int64_t first = 0, size = weights.rows * weights.width; first < 3 * size; first += size) {
      std::copy_n(&weights.codes[first], size, std::back_inserter(wanted));
      for (std::int64_t i = first; i < first + size; i += 32) wanted.push_back(weights.scales[weights.scale_at(i)]);
      wanted.resize(round_up(wanted.size(), 16));
    }
    CHECK((pack(*device, weights, 3) == wanted));
    prepare(*device, {conversion(Operation::unpack, weights, 3)})
        ->convert(wanted.data(), back.codes.data(), back.scales.data(), nullptr);
    CHECK((back == weights));
  }
}

TEST_CASE("Every level's MXFP8 matmuls equal those of the same numbers in f32", "[host][mxfp8]") {
  int level = 0;
  for (const std::shared_ptr<Device>& device : every_level()) {
    int turn = level++;
    for (Problem& problem : layers()) {
      ++turn;
      problem.packed = turn % 3 == 0;
      problem.tiled_weight_scales = turn % 3 == 1;
      problem.tiled_input_scales = problem.scaled_input() && turn % 2 == 0;
      problem.tiled_output_scales = problem.scaled_output() && turn / 2 % 2 == 0;
      const int tokens = turn % 4 == 0 ? 133 : turn % 7 + 1;
      const Twins twins(*device, problem, tokens, problem.combine);
      for (const char* plan : {"host-stream", "host-panel", "host-tiles"}) {
        if (plan == std::string_view("host-tiles") && (!has_tiles(*device) || problem.format->scales_apart)) continue;
        INFO(device->info().target << ": " << describe(problem) << ", " << plan << ", " << tokens << " tokens");
        twins.check(plan);
      }
    }
  }
}

}  // namespace qj::host
