// What is particular to the host's kernels: each instruction set, slices, and sharing between shapes.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "host_cases.hpp"
#include "support/catch.hpp"
#include "watcher.hpp"

namespace qj::host {

void check_matmuls(Device& device, const std::vector<Request>& requests) {
  const auto kernels = device.prepare(requests);
  for (int i = 0; i < std::ssize(requests); ++i) {
    const Problem& problem = requests[i].problem;
    REQUIRE(kernels[i]->plan(3) != kernels[i]->plan(19));
    std::vector counts{1 + i % 4, 17 + i % 3};
    if (has_tiles(device)) counts.push_back(40 + i);
    for (const int tokens : counts) {
      INFO(device.info().target << ": " << describe(problem) << ", " << tokens << " tokens");
      const Trial matmul(problem, tokens);
      CHECK(matmul.count_wrong(*kernels[i], matmul.run(*kernels[i])) == 0);
    }
  }
}

TEST_CASE("Every level multiplies every format, for few tokens and for many", "[host]") {
  for (const std::shared_ptr<Device>& device : every_level())
    check_matmuls(*device, every_format(Operation::matmul, 83));
}

TEST_CASE("The highest level multiplies each kind of code on any CPU with AVX2", "[host][twins]") {
  const std::shared_ptr<Device> device = open_level(isa_levels().back());
  if (!device) QJ_SKIP("this CPU cannot run the highest level or its twins");
  std::vector<Request> requests;
  for (const char* format : {"Q4_K", "MXFP4", "IQ2_XS", "IQ1_S", "TQ1_0"})
    requests.push_back({{Operation::matmul, find_format(format), 512, 83}});
  check_matmuls(*device, requests);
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
      Trial matmul(problem, tokens);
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
      INFO(device->info().target << ": " << describe(problem));
      CHECK(count_misdecoded(*kernels[i], problem, any_bits(problem, random), (i + turn) % 4 == 0 ? -0.3F : 1) == 0);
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
      Trial matmul(problem, 1);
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
        const Trial matmul(problem, tokens);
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
  const Trial last({Operation::matmul, find_format("Q8_0"), 4096, 64}, 1);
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
