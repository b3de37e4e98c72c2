// What is particular to the host's kernels: each instruction set, slices, and sharing between shapes.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "codegen/field_access.hpp"
#include "codegen/reference.hpp"
#include "codegen/sample.hpp"
#include "host_levels.hpp"
#include "support/catch.hpp"
#include "watcher.hpp"

namespace qj::host {
namespace {

std::vector<float> decoded(const Problem& problem, const Bytes& weights) {
  std::vector<float> values(problem.k * problem.n);
  reference_decode(*problem.format, weights.data(), std::ssize(values), values.data());
  return values;
}

std::uint8_t* byte_at(Bytes& bytes, std::int64_t offset) { return reinterpret_cast<std::uint8_t*>(&bytes[offset]); }

/// One whole step and the longest tail that the format allows, for every format, with the types in rotation.
std::vector<Request> every_format(Operation operation, std::int64_t n, std::size_t turn = 0) {
  std::vector<Request> requests;
  for (const Format& format : formats()) {
    const auto type = [&](std::size_t period) { return static_cast<FloatType>((requests.size() / period + turn) % 3); };
    const std::int64_t k = format.block_weights == 256 ? 512 : 512 - format.block_weights;
    requests.push_back({{operation, &format, k, n, false, type(3), type(1)}, ""});
  }
  return requests;
}

/// A matmul whose activations int8 holds exactly, so that only f32, the output type and tiles round. Its first rows and
/// tokens hold the most extreme codes, which would saturate 16-bit sums.
struct Matmul {
  Matmul(Problem matmul, std::int64_t token_count) : problem(std::move(matmul)), tokens(token_count) {
    const Format& format = *problem.format;
    sample_weights(format, 1, problem.k * problem.n, weights.data());
    if (!std::holds_alternative<Float>(format.code)) {
      const Field& codes = format.field(code_field(format));
      const int top = 1 << (codes.width() - 1);
      const std::array extremes{0, top - 1, top, 2 * top - 1};
      for (std::int64_t block = 0; block < 4 * problem.k / format.block_weights; ++block)
        FieldAccess(codes).fill(byte_at(weights, block * format.block_bytes),
                                extremes.at(block * format.block_weights / problem.k));
    }
    test::Random random(2);
    for (std::int64_t i = 0; i < tokens * problem.k; ++i) {
      const std::int64_t peak = i / problem.k % 2 == 0 ? 127 : -127;
      const std::int64_t value = i < 2 * problem.k || i % problem.k % 32 == 0 ? peak : random.between(-127, 127);
      test::store(public_type(problem.input), &x[i * bytes_of(problem.input)], static_cast<float>(value) / 64);
    }
    for (float& value : bias) value = random.bell();
    for (std::size_t at = 0; at < old_y.size(); at += bytes_of(problem.output))
      test::store(public_type(problem.output), &old_y[at], random.bell());
  }

  [[nodiscard]] Bytes run(const Kernel& kernel, int slices = 0) const {
    Bytes y = old_y;
    run_matmul(kernel,
               {.weights = weights.data(),
                .x = x.data(),
                .y = y.data(),
                .tokens = tokens,
                .x_stride = problem.k,
                .y_stride = problem.n,
                .bias = bias.data(),
                .beta = 1,
                .multiplier = &multiplier,
                .weight_scales = weights.data() + problem.weight_bytes()},
               slices);
    return y;
  }

  [[nodiscard]] int count_wrong(const Kernel& kernel, const Bytes& y) const {
    const double rounding = weight_rounding(kernel.plan(tokens));
    const std::vector<float> w = decoded(problem, weights);
    const double unit = std::array{0x1p-24, 0x1p-11, 0x1p-8}.at(static_cast<std::size_t>(problem.output));
    int wrong = 0;
    for (std::int64_t token = 0; token < tokens; ++token) {
      std::vector<double> input(problem.k);
      for (std::int64_t k = 0; k < problem.k; ++k) input[k] = element(x, problem.input, token * problem.k + k);
      for (std::int64_t row = 0, at = token * problem.n; row < problem.n; ++row, ++at) {
        double sum = static_cast<double>(bias[row]) + element(old_y, problem.output, at);
        double size = 8;  // of the terms, counting those that a biased code or a minimum cancels
        double rounded = 0;
        for (std::int64_t k = 0; k < problem.k; ++k) {
          rounded += rounding * std::abs(multiplier * input[k] * w[row * problem.k + k]);
          sum += multiplier * input[k] * w[row * problem.k + k];
          size += std::abs(input[k]) * (std::abs(w[row * problem.k + k]) + 0.05);
        }
        wrong += !(std::abs(element(y, problem.output, at) - sum) <=
                   0x1p-20 * size + rounded + unit * (std::abs(sum) + rounded));
      }
    }
    return wrong;
  }

  Problem problem;
  std::int64_t tokens;
  float multiplier = -0.75F;
  Bytes weights = Bytes(problem.format->bytes(problem.n * problem.k));
  Bytes x = Bytes(tokens * problem.k * bytes_of(problem.input));
  Bytes old_y = Bytes(tokens * problem.n * bytes_of(problem.output));
  std::vector<float> bias = std::vector<float>(problem.n);
};

/// How many values differ from the reference's, rounded to the output type.
int count_misdecoded(const Kernel& kernel, const Problem& problem, const Bytes& weights, float multiplier = 1) {
  Bytes y(problem.k * problem.n * bytes_of(problem.output));
  kernel.dequantize({sizeof(qj_dequantize_args), weights.data(), y.data(), problem.k, nullptr, 0, &multiplier,
                     weights.data() + problem.weight_bytes()},
                    nullptr);
  int wrong = 0;
  std::int64_t i = 0;
  for (const float exact : decoded(problem, weights)) {
    const float wanted = test::rounded(public_type(problem.output), exact * multiplier);
    const float got = element(y, problem.output, i++);
    wrong += std::isnan(wanted) ? !std::isnan(got) : std::bit_cast<int>(got) != std::bit_cast<int>(wanted);
  }
  return wrong;
}

}  // namespace

TEST_CASE("Every level multiplies every format, for few tokens and for many", "[host]") {
  const std::vector<Request> requests = every_format(Operation::matmul, 83);
  for (const std::shared_ptr<Device>& device : every_level()) {
    const auto kernels = device->prepare(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const Problem& problem = requests[i].problem;
      REQUIRE(kernels[i]->plan(3) != kernels[i]->plan(19));
      for (const int tokens : {1 + static_cast<int>(i) % 4,
                               has_tiles(*device) ? 40 + static_cast<int>(i) : 17 + static_cast<int>(i) % 3}) {
        INFO(device->info().target << ": " << describe(problem) << ", " << tokens << " tokens");
        const Matmul matmul(problem, tokens);
        CHECK(matmul.count_wrong(*kernels[i], matmul.run(*kernels[i])) == 0);
      }
    }
  }
}

TEST_CASE("Without 8-bit activations, every format is multiplied in f32", "[host]") {
  const std::vector<std::shared_ptr<Device>> devices = every_level();
  test::Random random(4);
  int turn = 0;
  for (Request& request : every_format(Operation::matmul, 83)) {
    if (request.problem.format->block_weights == 1) continue;
    request.preferences.int8 = false;
    Device& device = *devices[++turn % devices.size()];
    const auto kernel = std::move(device.prepare(std::span(&request, 1)).front());
    for (const int tokens : {1 + turn % 4, 17 + turn % 3}) {
      const Problem& problem = request.problem;
      INFO(device.info().target << ": " << describe(problem) << ", " << tokens << " tokens");
      CHECK(kernel->plan(tokens).ends_with("with=f32"));
      Matmul matmul(problem, tokens);
      for (std::size_t at = 0; at < matmul.x.size(); at += bytes_of(problem.input))
        test::store(public_type(problem.input), &matmul.x[at], random.bell());
      CHECK(matmul.count_wrong(*kernel, matmul.run(*kernel)) == 0);
    }
  }
}

TEST_CASE("Every level decodes any bits as the reference does", "[host]") {
  test::Random random(3);
  std::size_t turn = 0;
  for (const std::shared_ptr<Device>& device : every_level()) {
    const std::vector<Request> requests = every_format(Operation::dequantize, 128, ++turn);
    const auto kernels = device->prepare(requests);
    for (std::size_t i = 0; i < requests.size(); ++i) {
      const Problem& problem = requests[i].problem;
      const Format& format = *problem.format;
      INFO(device->info().target << ": " << describe(problem));
      Bytes weights(format.bytes(problem.n * problem.k));
      std::ranges::generate(weights, [&] { return static_cast<std::byte>(random.bits()); });
      if (format.scale && !format.scales_apart) {  // every value of its top byte, and so both zeros and both infinities
        const Field& scales = format.field(format.scale->real.field);
        for (std::int64_t top = 0; top < 256; ++top)
          FieldAccess(scales).write(byte_at(weights, top * format.block_bytes), 0, top << (scales.width() - 8));
      }
      CHECK(count_misdecoded(*kernels[i], problem, weights, (i + turn) % 4 == 0 ? -0.3F : 1) == 0);
    }
  }
}

TEST_CASE("E8M0 scales at the ends of their range multiply without overflow", "[host]") {
  const auto device = open_device(library_for("cpu"));
  const Problem problem{Operation::matmul, find_format("MXFP4"), 32, 4};
  for (const std::string& plan : device->plans({problem}, 1)) {
    const auto kernels = device->prepare(std::array{Request{problem, plan}});
    for (const auto& [scale, power] : {std::pair{255, -7}, std::pair{0, 100}}) {
      INFO(plan << ", scale " << scale);
      Matmul matmul(problem, 1);
      std::ranges::fill(matmul.weights, std::byte{0x11});  // one half
      matmul.weights[0] = static_cast<std::byte>(scale);
      std::ranges::fill(matmul.x, std::byte{0});
      test::store(QJ_F32, matmul.x.data(), std::ldexp(127.0F, power));
      matmul.bias[0] = 0;
      std::ranges::fill(matmul.old_y, std::byte{0});
      const float wanted = matmul.multiplier * std::ldexp(127.0F, scale - 128 + power);
      CHECK(element(matmul.run(*kernels[0]), FloatType::f32, 0) == wanted);
    }
  }
}

TEST_CASE("Every level rounds to 16 bits at and beside each tie", "[host]") {
  for (const FloatType type : {FloatType::f16, FloatType::bf16}) {
    // Patterns of the bits that are kept and the one below, alone and with a neighbour on either side.
    std::vector<std::uint32_t> values;
    const int spacing = type == FloatType::f16 ? 12 : 15;
    for (std::uint64_t bits = 0; bits <= UINT32_MAX; bits += 1U << spacing)
      for (const int beside : {-1, 0, 1})
        if (type == FloatType::bf16 || bits % 7 == 0) values.push_back(bits + beside);
    Bytes weights(4 * values.size());
    std::memcpy(weights.data(), values.data(), weights.size());
    const std::array request{
        Request{{Operation::dequantize, find_format("F32"), std::ssize(values), 1, false, {}, type}, ""}};
    for (const std::shared_ptr<Device>& device : every_level()) {
      INFO(device->info().target << " to " << name_of(type));
      CHECK(count_misdecoded(*device->prepare(request).front(), request[0].problem, weights) == 0);
    }
  }
}

TEST_CASE("Results have the same bits for any slices and threads", "[host]") {
  const auto alone = open_device(library_for("cpu"));
  const auto pooled = open_device(library_for("cpu", "5"));
  for (const char* format : {"Q5_K", "BF16"}) {
    const Problem problem{Operation::matmul, find_format(format), 1024, 203};
    for (const std::string& plan : alone->plans({problem}, 1)) {
      const std::array request{Request{problem, plan}};
      const auto kernel = std::move(alone->prepare(request).front());
      for (const int tokens : {1, 7, 261}) {
        INFO(format << ", " << plan << ", " << tokens << " tokens");
        CHECK(kernel->plan(tokens) == plan);
        const Matmul matmul(problem, tokens);
        const Bytes expected = matmul.run(*kernel);
        if (tokens < 10) CHECK(matmul.count_wrong(*kernel, expected) == 0);
        CHECK((matmul.run(*pooled->prepare(request).front()) == expected));
        for (const int slices : {1, 2, 3, 16, 1000}) CHECK((matmul.run(*kernel, slices) == expected));
      }
    }
  }
}

TEST_CASE("Rows that lie beyond 4 GiB are reached", "[host]") {
  // Only the last slice runs, so only its pages exist.
  constexpr int kSlices = 1 << 15;
  const Matmul last({Operation::matmul, find_format("Q8_0"), 4096, 64}, 1);
  Problem whole = last.problem;
  whole.n *= kSlices;
  const std::size_t bytes = whole.n * whole.row_bytes();
  void* weights = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(weights != MAP_FAILED);
  std::ranges::copy_backward(last.weights, static_cast<std::byte*>(weights) + bytes);

  const auto device = open_device(library_for("cpu"));
  for (const std::string& plan : device->plans({whole}, 1)) {
    const auto kernels = device->prepare(std::array{Request{whole, plan}});
    Bytes y(4 * whole.n);
    Bytes bias(4 * whole.n);
    std::ranges::copy_backward(last.old_y, y.end());
    std::ranges::copy_backward(std::as_bytes(std::span(last.bias)), bias.end());
    Bytes workspace(kernels[0]->workspace_bytes(1));
    const qj_matmul_args args =
        quantjit::detail::to_c(quantjit::MatmulArgs{.weights = weights,
                                                    .x = last.x.data(),
                                                    .y = y.data(),
                                                    .tokens = 1,
                                                    .x_stride = whole.k,
                                                    .y_stride = whole.n,
                                                    .bias = reinterpret_cast<float*>(bias.data()),
                                                    .beta = 1,
                                                    .workspace = workspace.data(),
                                                    .workspace_bytes = workspace.size(),
                                                    .multiplier = &last.multiplier});
    kernels[0]->matmul_slice(args, 0, 0, 1);
    kernels[0]->matmul_slice(args, 1, kSlices - 1, kSlices);
    CHECK(last.count_wrong(*kernels[0], {y.end() - std::ssize(last.old_y), y.end()}) == 0);
  }
  munmap(weights, bytes);
}

TEST_CASE("Shapes that differ only in N share their kernels, and levels do not", "[host]") {
  const auto recipes = [](const std::string& target, std::int64_t n) {
    std::vector<std::string> keys;
    const Request request{{Operation::matmul, find_format("Q4_K"), 4096, n}, ""};
    for (const Recipe& recipe : open_toolchain(library_for(target), target)->recipes(request))
      keys.push_back(recipe.context + recipe.source);
    return keys;
  };
  CHECK((recipes("cpu", 1024) == recipes("cpu", 128256)));
  for (const Isa& isa : isa_levels())
    CHECK((recipes(std::string(isa.name), 1024).back() != recipes("cpu", 1024).back()));
}

TEST_CASE("Foreign targets, plans and forms of code are refused by name", "[host]") {
  const auto library = library_for("cpu");
  CHECK(open_toolchain(library, "sm_90a") == nullptr);
  CHECK(open_device(library_for("sm_90a"))->info().target == "cpu");

  const auto message = [&](const std::string& plan, qj_code_form form) -> std::string {
    try {
      return open_toolchain(library, "cpu")->emit({{Operation::matmul, find_format("Q8_0"), 64, 64}, plan}, 1, form);
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  };
  CHECK(message("", QJ_LLVM_IR).find("define void @stream_") != std::string::npos);
  CHECK(message("", QJ_PTX).starts_with("cpu is a CPU target"));
  CHECK(message("host-panel rows=3 tokens=4", QJ_SOURCE).starts_with("'host-panel rows=3 tokens=4' is not a plan"));
}

TEST_CASE("A level that this CPU cannot run warns once and gives way to the detected one", "[host]") {
  test::Watcher watcher;
  const Log log(QJ_LOG_WARN, watcher.options());
  Isa isa = isa_levels().front();
  const Target wanted{"future", &isa, "", ""};
  CHECK(device_target(wanted, log).name == "future");
  isa.features = "no-such-feature";
  for (int repeat = 0; repeat < 2; ++repeat) CHECK(device_target(wanted, log).name == "cpu");
  REQUIRE(watcher.messages.size() == 1);
  CHECK_THAT(watcher.messages[0], test::says("QUANTJIT_TARGET") && test::says("lacks no-such-feature"));
}

}  // namespace qj::host
