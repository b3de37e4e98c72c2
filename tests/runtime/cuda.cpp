// The CUDA backend among other people's drivers, compilers, contexts, captures and processes.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <iterator>
#include <optional>
#include <quantjit/quantjit.hpp>
#include <set>
#include <sstream>
#include <thread>

#include "cuda_process.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "support/catch.hpp"
#include "support/scratch.hpp"

namespace qj::cuda {
namespace {

namespace fs = std::filesystem;
using quantjit::Buffer;
using quantjit::Device;
using quantjit::Library;
using test::emulated;
using test::kEmulation;
using test::on_each_gpu;
using test::says;

constexpr qj_format kF32 = 0;
const quantjit::Problem kCopy{.operation = QJ_DEQUANTIZE, .format = kF32, .k = 64, .n = 16};
const quantjit::Problem kMatmul{.format = kF32, .k = 64, .n = 16};

/// Dequantizing f32 weights copies them: the cheapest real work that shows where and whether a launch ran.
class Copier {
 public:
  explicit Copier(const Device& device)
      : values_(numbers()),
        kernel_(device.prepare(kCopy)),
        from_(device.upload(values_)),
        to_(device.upload(std::vector<float>(values_.size()))) {}

  void launch(qj_stream stream = nullptr) const {
    kernel_.dequantize({.weights = from_.data(), .y = to_.data()}, stream);
  }
  [[nodiscard]] bool arrived() const { return to_.download<float>() == values_; }
  [[nodiscard]] bool works() const { return launch(), arrived(); }

  static std::vector<float> numbers() {
    std::vector<float> values(kCopy.k * kCopy.n);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 7);
    return values;
  }

 private:
  std::vector<float> values_;
  quantjit::Kernel kernel_;
  Buffer from_;
  Buffer to_;
};

/// Multiplies Copier's numbers by tokens of ones.
class Multiplier {
 public:
  Multiplier(const Device& device, int tokens)
      : kernel_(device.prepare(kMatmul)),
        weights_(device.upload(Copier::numbers())),
        x_(device.upload(std::vector<float>(tokens * kMatmul.k, 1))),
        y_(device.alloc(tokens * kMatmul.n * sizeof(float))),
        workspace_(device.alloc(kernel_.workspace_bytes(tokens))) {}

  void launch(int tokens) const {
    kernel_.matmul({.weights = weights_.data(),
                    .x = x_.data(),
                    .y = y_.data(),
                    .tokens = tokens,
                    .workspace = workspace_.data(),
                    .workspace_bytes = workspace_.size()});
  }

  [[nodiscard]] bool is_right() const {
    const std::vector<float> weights = Copier::numbers();
    std::vector<float> expected(y_.size() / sizeof(float));
    for (std::size_t i = 0; i < expected.size(); ++i)
      for (int k = 0; k < kMatmul.k; ++k) expected[i] += weights[i % kMatmul.n * kMatmul.k + k];
    return y_.download<float>() == expected;
  }

 private:
  quantjit::Kernel kernel_;
  Buffer weights_, x_, y_, workspace_;
};

template <class Action>
void check_fails(qj_status status, std::initializer_list<std::string> words, const Action& action) {
  try {
    action();
    FAIL("it succeeded");
  } catch (const quantjit::Error& error) {
    CHECK(error.status() == status);
    for (const std::string& word : words) CHECK_THAT(error.what(), says(word));
  }
}

void prepare_copy(const Library& library) { static_cast<void>(Device(library, "cuda:0").prepare(kCopy)); }

/// The stand-in driver's calls since the last time that this was asked.
std::string driver_calls() {
  std::string calls;
  platform::SharedLibrary("libcuda.so.1").function<void(std::string*)>("qj_emulation_take_calls")(&calls);
  return calls;
}

/// It becomes the current one.
CUcontext create_context(int ordinal) {
  return Entry<CUresult(CUcontext*, unsigned, CUdevice)>(driver().file, "cuCtxCreate_v2").get<CUcontext>(0U, ordinal);
}
void destroy_context(CUcontext context) { Entry<decltype(cuCtxDestroy)>(driver().file, "cuCtxDestroy_v2")(context); }
CUcontext current_context() { return driver().current_context.get<CUcontext>(); }

// ---- Finding NVRTC

TEST_CASE("an NVRTC that is newer than the driver is passed over or named", "[cuda]") {
  emulated({{"QJ_EMULATED_DRIVER", "12.4"}}, [] {
    const test::ScratchFolder cache;
    const Library only_13{{"QUANTJIT_NVRTC", kEmulation + "/nvrtc/libnvrtc.so.13"},
                          {"QUANTJIT_CACHE_DIR", cache.path()}};
    const auto check_refused = [&] {
      check_fails(QJ_NOT_CACHED, {"NVRTC 13.", "CUDA 12.4", "nvidia-cuda-nvrtc-cu12"}, [&] { prepare_copy(only_13); });
    };
    check_refused();
    // It may still prewarm for another machine, but this driver cannot load the result.
    CHECK(only_13.prewarm("sm_90a", std::array{kCopy}).compiled == 1);
    check_refused();

    CHECK(Copier(Device(Library{{"QUANTJIT_CACHE_DIR", cache.path()}}, "cuda:0")).works());
    CHECK(only_13.prewarm("sm_90a", std::array{kCopy}).compiled == 0);
    CHECK(Copier(Device(only_13, "cuda:0")).works());  // from NVRTC 12's entry
  });
}

TEST_CASE("a missing or incomplete NVRTC is named with the places searched", "[cuda]") {
  emulated({}, [] {
    const test::ScratchFolder folder;
    const Library library{{"QUANTJIT_NVRTC", folder.path()}, {"QUANTJIT_CACHE_DIR", folder / "cache"}};
    check_fails(QJ_NOT_CACHED, {"no usable NVRTC", folder.path(), "nvidia-cuda-nvrtc"}, [&] { prepare_copy(library); });

    fs::create_directories(folder / "cu13/lib");  // as in NVIDIA's wheel
    fs::copy_file(kEmulation + "/nvrtc/libnvrtc.so.13", folder / "cu13/lib/libnvrtc.so.13");
    check_fails(QJ_NOT_CACHED, {"libnvrtc-builtins.so.13.", folder / "cu13/lib"}, [&] { prepare_copy(library); });

    for (const fs::path& file : fs::directory_iterator(kEmulation + "/nvrtc"))
      if (file.filename().string().starts_with("libnvrtc-builtins"))
        fs::copy_symlink(file, folder / "cu13/lib" / file.filename());
    CHECK(Copier(Device(library, "cuda:0")).works());
  });
}

TEST_CASE("a cache prewarmed by name serves cards of any size without NVRTC", "[cuda]") {
  emulated({{"QJ_EMULATED_GPUS", "9.0:1,9.0:14,9.0:132"}}, [] {
    const auto report = Library().prewarm("sm_90a", std::array{kMatmul});
    CHECK(report.compiled + report.cached > 1);
    const test::ScratchFolder empty;
    for (const char* name : {"cuda:0", "cuda:1", "cuda:2"}) {
      const Device device(Library{{"QUANTJIT_NVRTC", empty.path()}}, name);
      for (const int tokens : {1, 40, 300}) {
        const Multiplier multiplier(device, tokens);
        multiplier.launch(tokens);
        CHECK(multiplier.is_right());
      }
    }
  });
}

TEST_CASE("the real NVRTC leaves the process as it was and its cubins are never confused with emulated ones",
          "[cuda]") {
  emulated({}, [] {
    unsetenv("QUANTJIT_NVRTC");
    const test::ScratchFolder cache;
    const Library real{{"QUANTJIT_CACHE_DIR", cache.path()}};
    const Library stand_in{{"QUANTJIT_CACHE_DIR", cache.path()}, {"QUANTJIT_NVRTC", kEmulation + "/nvrtc"}};
    driver_calls();
    CHECK(real.prewarm("sm_90a", std::array{kCopy}).compiled == 1);
    CHECK(real.emit("sm_90a", kCopy, 1, QJ_CUBIN).starts_with("\177ELF"));
    CHECK_THAT(real.emit("sm_90a", kCopy, 1, QJ_PTX),
               says(".target sm_90a") && !says(".ftz") && !says(std::string(1, 0)));
    CHECK_THAT(driver_calls(), !says("cuInit"));
    CHECK(stand_in.prewarm("sm_90a", std::array{kCopy}).compiled == 1);
  });
}

TEST_CASE("a kernel that does not compile gives the compiler's words", "[cuda]") {
  CHECK_THROWS_WITH(Nvrtc::find({}, {})->compile("broken", "int f() { return undeclared_name; }", {}, false),
                    says("could not compile broken") && says("undeclared_name"));
}

// ---- Cards

TEST_CASE("code for one architecture is never chosen on its neighbours", "[cuda]") {
  emulated({{"QJ_EMULATED_GPUS", "8.9:4,9.1:4,10.0:4,9.0:4"}}, [] {
    for (const char* name : {"cuda:0", "cuda:1", "cuda:2"}) {
      check_fails(QJ_UNSUPPORTED, {name, "Emulated GPU", "sm_90a"}, [&] { return Device(Library(), name); });
      check_fails(QJ_UNSUPPORTED, {name, "QUANTJIT_TARGET"},
                  [&] { return Device(Library{{"QUANTJIT_TARGET", "sm_90a"}}, name); });
    }
    const Device chosen{Library()};
    CHECK(std::string(chosen.info().name) == "cuda:3");
    CHECK(std::string(chosen.info().target) == "sm_90a");
    CHECK(chosen.info().processors == 4);
    check_fails(QJ_NO_DEVICE, {"cuda:4", "4 GPUs"}, [] { return Device(Library(), "cuda:4"); });
  });
}

TEST_CASE("without a working driver there are no GPUs and the reason is given", "[cuda]") {
  const auto check_no_gpus = [](const std::string& reason) {
    CHECK(Library().gpu_count() == 0);
    CHECK_THAT(Library().describe(), says(reason));
    check_fails(QJ_NO_DEVICE, {reason}, [] { return Device(Library(), "cuda:0"); });
  };
  emulated({{"QJ_EMULATED_GPUS", ""}}, [&] { check_no_gpus("CUDA_ERROR_NO_DEVICE"); });
  emulated({{"QJ_EMULATED_DRIVER", "11.8"}}, [&] { check_no_gpus("CUDA 11.8"); });
}

TEST_CASE("describing the machine creates no context", "[cuda]") {
  emulated({}, [] {
    driver_calls();
    CHECK_THAT(Library().describe(), says("Emulated GPU 9.0") && says("libnvrtc.so.13"));
    CHECK_THAT(driver_calls(), says("cuDeviceGetName") && !says("Ctx"));
  });
}

// ---- The host program's processes, contexts and captures

TEST_CASE("a child forked after loading and prewarming can use the GPU", "[cuda]") {
  emulated({}, [] {
    const Library library;
    library.prewarm("sm_90a", std::array{kCopy});
    const pid_t child = fork();
    if (child == 0) _exit(Copier(Device(library, "cuda:0")).works() ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
  });
}

TEST_CASE("calls run in the device's context and leave the current one as it was", "[cuda]") {
  on_each_gpu([] {
    const Device device(Library(), "cuda:0");
    CHECK(Copier(device).works());
    CHECK(current_context() == nullptr);

    auto* const other = create_context(0);
    CHECK(Copier(device).works());
    CHECK(current_context() == other);

    const Device borrowed = Device::from_context(Library(), other);
    bool worked = false;
    std::thread([&] { worked = Copier(borrowed).works() && current_context() == nullptr; }).join();
    CHECK(worked);
  });
  emulated({{"QJ_EMULATED_GPUS", "9.0:2,9.0:3"}}, [] {
    auto* const second = create_context(1);
    CHECK(std::string(Device::from_context(Library(), second).info().name) == "cuda:1");
    CHECK(Copier(Device(Library(), "cuda:0")).works());
    CHECK(current_context() == second);
  });
}

TEST_CASE("a capture survives preparing and destroying on any thread", "[cuda]") {
  on_each_gpu([] {
    auto* const context = create_context(0);
    const Device device = Device::from_context(Library(), context);
    const Copier copier(device);
    const Buffer buffer = device.alloc(100);
    const Owned<CUstream> stream(driver().create_stream.get<CUstream>(CU_STREAM_DEFAULT));
    const auto prepare_and_destroy = [&] {
      static_cast<void>(Device::from_context(Library(), context).prepare(kCopy));
    };

    driver().begin_capture(stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    prepare_and_destroy();
    std::thread(prepare_and_destroy).join();
    device.sweep(buffer.data(), buffer.size(), stream.get());  // loads its kernel
    copier.launch(stream.get());
    CUgraph graph = nullptr;
    driver().end_capture(stream.get(), &graph);

    CHECK_FALSE(copier.arrived());
    driver().launch_graph(driver().instantiate_graph.get<CUgraphExec>(graph, 0ULL), stream.get());
    CHECK(copier.arrived());
  });
}

TEST_CASE("handles may outlive their context and the end of main", "[cuda]") {
  on_each_gpu([] {
    static std::optional<Copier> until_exit;  // made before the driver starts, so destroyed after it ends
    CHECK(until_exit.emplace(Device(Library(), "cuda:0")).works());

    auto* const context = create_context(0);
    const Device device = Device::from_context(Library(), context);
    const quantjit::Kernel kernel = device.prepare(kCopy);
    CHECK(Copier(device).works());
    destroy_context(context);
  });
}

TEST_CASE("a launch asks the driver for nothing but the context and the launch", "[cuda]") {
  emulated({}, [] {
    const Device device = Device::from_context(Library(), create_context(0));
    constexpr int kMostTokens = 300;
    const Multiplier multiplier(device, kMostTokens);
    driver_calls();
    multiplier.launch(1);
    CHECK(driver_calls() == "cuCtxGetCurrent cuLaunchKernelEx ");
    for (int tokens = 2; tokens <= kMostTokens; tokens += tokens < 20 ? 1 : 20) multiplier.launch(tokens);
    std::istringstream calls(driver_calls());
    CHECK(std::set<std::string>(std::istream_iterator<std::string>(calls), {}) ==
          std::set<std::string>{"cuCtxGetCurrent", "cuLaunchKernelEx", "cuTensorMapEncodeTiled"});
    CHECK(multiplier.is_right());

    static_cast<void>(device.prepare(kMatmul));
    CHECK_THAT(driver_calls(), !says("cuLibraryLoadData"));
  });
}

// ---- Memory and timing

TEST_CASE("running out of memory says so and harms nothing", "[cuda]") {
  on_each_gpu([] {
    const Device device(Library(), "cuda:0");
    check_fails(QJ_OUT_OF_MEMORY, {"1099511627776 bytes", "nvidia-smi"}, [&] { return device.alloc(1ULL << 40); });
    CHECK(Copier(device).works());
  });
}

TEST_CASE("timing replays the work and a sweep stays inside its buffer", "[cuda]") {
  on_each_gpu([] {
    const Device device(Library(), "cuda:0");
    const Copier copier(device);
    for (const std::size_t bytes : {1, 15, 17, 32768, 100003, 1 << 20}) device.sweep(device.alloc(bytes).data(), bytes);
    CHECK_THROWS_WITH(device.time([](qj_stream) { throw std::runtime_error("given up"); }), "given up");

    int captures = 0;
    CHECK(device.time([&](qj_stream stream) { ++captures, copier.launch(stream); }) > 0);
    CHECK(captures == 1);
    CHECK(copier.arrived());
  });
  // Each shows that the sweep reads what it is given: first the last whole vector, then the bytes after that.
  for (const std::size_t beyond : {16, 1})
    test::emulation_aborts("past the end of an allocation", [&] {
      const Device device(Library(), "cuda:0");
      const Buffer buffer = device.alloc(1 << 20);
      device.sweep(buffer.data(), buffer.size() + beyond);
    });
}

}  // namespace
}  // namespace qj::cuda
