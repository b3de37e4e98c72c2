// Host-resident experts inside a program that resets contexts, pins its own memory, runs out of it, or is busy.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <quantjit/host_experts.hpp>
#include <string>
#include <vector>

#include "cuda_process.hpp"
#include "cuda_work.hpp"
#include "runtime/cuda/driver.hpp"
#include "support/catch.hpp"
#include "support/files.hpp"

namespace qj::cuda {
namespace {

using quantjit::Device;
using quantjit::HostExperts;
using quantjit::HostExpertsKernel;
using quantjit::Library;
using test::driver_calls;
using test::emulated;
using test::on_each_gpu;
using test::says;

constexpr std::size_t kK = 64;
constexpr std::size_t kN = 16;
constexpr int kExperts = 8;
constexpr std::size_t kExpertBytes = kK * kN * sizeof(float);  // a page
constexpr std::size_t kWeightBytes = kExperts * kExpertBytes;
constexpr int kTokens = 24;

/// A library that keeps the last line of its log, and then calls `listen`.
struct Traced {
  std::string last;
  std::function<void()> listen = [] {};
  Library library{{{"QUANTJIT_TRACE", "1"}, {"QUANTJIT_THREADS", "8"}, {"QUANTJIT_INT8", "0"}},
                  {.size = 0,
                   .settings = nullptr,
                   .setting_count = 0,
                   .log =
                       [](void* self, qj_log_level, const char* text) {
                         static_cast<Traced*>(self)->last = text;
                         static_cast<Traced*>(self)->listen();
                       },
                   .progress = nullptr,
                   .user = this}};
};

/// One expert at a time is copied.
HostExpertsKernel prepare(const Device& device, qj_cpu_share share, double fraction = 0) {
  quantjit::Problem problem{
      .format = test::kF32, .k = kK, .n = kN, .layout = QJ_UNPACKED, .experts = kExperts, .top_k = 2, .combine = true};
  problem.plan = device.plans(problem, 1).front();
  return HostExperts(device, {share, fraction, 2 * kExpertBytes}).prepare(problem);
}

/// Every weight of an expert is its id, and x is ones. A token has 2 parts of one expert and 3 of the next.
class Mixture {
 public:
  Mixture(const Device& device, const HostExpertsKernel& kernel)
      : x_(device.upload(std::vector<float>(kTokens * kK, 1))),
        y_(device.alloc(kTokens * kN * sizeof(float))),
        workspace_(device.alloc(kernel.workspace_bytes(kTokens))) {
    for (int expert = 0; expert < kExperts; ++expert) std::fill_n(weights() + expert * kK * kN, kK * kN, expert);
    std::vector<std::int32_t> ids;
    std::vector<float> parts;
    for (int token = 0; token < kTokens; ++token) {
      const int first = token % kExperts;
      const int second = (token + 1) % kExperts;
      ids.insert(ids.end(), {first, second});
      parts.insert(parts.end(), {2, 3});
      expected_.insert(expected_.end(), kN, static_cast<float>(kK * (2 * first + 3 * second)));
    }
    ids_ = device.upload(ids);
    parts_ = device.upload(parts);
  }

  [[nodiscard]] float* weights() const { return weights_.get(); }

  /// Runs it on a y that holds something else.
  qj_host_experts_report expect_right(const HostExpertsKernel& kernel) const {
    y_.write(std::vector<float>(expected_.size(), -1).data(), y_.size());
    const auto report = kernel.matmul({.weights = weights(),
                                       .x = x_.data(),
                                       .y = y_.data(),
                                       .tokens = kTokens,
                                       .workspace = workspace_.data(),
                                       .workspace_bytes = workspace_.size(),
                                       .ids = reinterpret_cast<const std::int32_t*>(ids_.data()),
                                       .slot_weights = reinterpret_cast<const float*>(parts_.data())});
    CHECK(y_.download<float>() == expected_);
    return report;
  }

 private:
  std::shared_ptr<float> weights_{static_cast<float*>(std::aligned_alloc(kExpertBytes, kWeightBytes)), std::free};
  quantjit::Buffer x_, y_, workspace_, ids_, parts_;
  std::vector<float> expected_;
};

CUcontext create_context() {
  return Entry<CUresult(CUcontext*, unsigned, CUdevice)>(driver().file, "cuCtxCreate_v2").get<CUcontext>(0U, 0);
}

/// The last handle of a station that has used all its kinds of memory.
std::optional<HostExpertsKernel> used_kernel(const Device& device) {
  HostExpertsKernel kernel = prepare(device, QJ_SHARE_FRACTION, 0.5);
  Mixture(device, kernel).expect_right(kernel);
  return kernel;
}

TEST_CASE("Host-resident experts leave alone what went with their context", "[host-experts]") {
  const auto outlive_contexts = [](const std::function<void(std::optional<HostExpertsKernel>&)>& drop) {
    Traced traced;
    auto* const context = create_context();
    std::optional<HostExpertsKernel> kernel = used_kernel(Device::from_context(traced.library, context));
    Entry<decltype(cuCtxDestroy)>(driver().file, "cuCtxDestroy_v2")(context);
    drop(kernel);

    kernel = used_kernel(Device(traced.library, "cuda:0"));
    Entry<decltype(cuDevicePrimaryCtxReset)>(driver().file, "cuDevicePrimaryCtxReset_v2")(0);
    const Device again(traced.library, "cuda:0");  // a new context, at the same address
    const test::Copier copier(again);
    drop(kernel);
    CHECK(copier.works());
  };
  on_each_gpu([&] { outlive_contexts([](auto& kernel) { kernel.reset(); }); });
  emulated({}, [&] {
    outlive_contexts([](auto& kernel) {
      driver_calls();
      kernel.reset();
      CHECK_THAT(driver_calls(), !says("cuStream") && !says("cuEvent") && !says("cuMemFree"));
    });
    Traced traced;
    std::optional<HostExpertsKernel> kernel = used_kernel(Device(traced.library, "cuda:0"));
    driver_calls();
    kernel.reset();
    CHECK_THAT(driver_calls(), says("cuStreamDestroy") && says("cuEventDestroy") && says("cuMemFreeHost"));
  });
}

TEST_CASE("Weights are pinned only if one range holds them all", "[host-experts]") {
  on_each_gpu([] {
    Traced traced;
    const Device device = Device::from_context(traced.library, create_context());
    const HostExpertsKernel kernel = prepare(device, QJ_SHARE_OFF);
    const auto pin = [](const Mixture& mixture, std::size_t first, std::size_t experts) {
      const Entry<decltype(cuMemHostRegister)> register_range(driver().file, "cuMemHostRegister_v2");
      register_range(mixture.weights() + first * kK * kN, experts * kExpertBytes, 0);
    };
    const Mixture whole(device, kernel);
    pin(whole, 0, kExperts);
    CHECK(whole.expect_right(kernel).pinned == 1);
    const Mixture pieces(device, kernel);
    pin(pieces, 0, 1);
    pin(pieces, kExperts - 1, 1);
    CHECK(pieces.expect_right(kernel).pinned == 0);
    pin(pieces, 1, kExperts - 2);
    CHECK(pieces.expect_right(kernel).pinned == 0);
  });
}

TEST_CASE("Auto takes no share where a fraction fails for lack of memory", "[host-experts]") {
  emulated({}, [] {
    Traced traced;
    const Device device(traced.library, "cuda:0");
    const HostExpertsKernel automatic = prepare(device, QJ_SHARE_AUTO);
    const HostExpertsKernel fixed = prepare(device, QJ_SHARE_FRACTION, 0.5);
    const Mixture mixture(device, automatic);
    for (int call = 0; call < 3; ++call) mixture.expect_right(automatic);
    REQUIRE_THAT(traced.last, says("measuring the copies"));

    const auto limit_pinned = driver().file.function<void(std::size_t)>("qj_emulation_limit_pinned");
    limit_pinned(kTokens * kK * sizeof(float) - 1);
    for (const bool is_first : {true, false}) {
      driver_calls();
      CHECK(mixture.expect_right(automatic).cpu_experts == 0);
      CHECK_THAT(traced.last, says("takes 0 of 8 experts") && says("ran out of memory"));
      CHECK((driver_calls().find("cuMemHostAlloc") != std::string::npos) == is_first);
    }
    test::check_fails(QJ_OUT_OF_MEMORY, {"cannot pin"}, [&] { mixture.expect_right(fixed); });
    limit_pinned(SIZE_MAX);
    CHECK(mixture.expect_right(fixed).cpu_experts == 4);
  });
}

TEST_CASE("A quarter of the threads fill the ring while the pool is busy", "[host-experts]") {
  on_each_gpu([] {
    Traced traced;
    const Device device(traced.library, "cuda:0");
    const HostExpertsKernel kernel = prepare(device, QJ_SHARE_OFF);
    const Mixture mixture(device, kernel);
    for (int round = 0; round < 20; ++round) {
      const bool busy = round % 4 > 0;
      quantjit::mark_pool_busy(traced.library, busy);
      mixture.expect_right(kernel);
      CHECK_THAT(traced.last, says(busy ? "2 of 8 threads" : "8 of 8 threads"));
    }
  });
}

TEST_CASE("A handle that shares with the CPU starts one pool of threads", "[host-experts]") {
  emulated({}, [] {
    const auto threads = [] { return test::names_in("/proc/self/task").size(); };
    Traced traced;
    const Device device(traced.library, "cuda:0");
    const auto first = used_kernel(device);  // after which the driver has any threads of its own
    const std::size_t before = threads();
    const auto second = used_kernel(device);
    // A pool has 7 helpers. A thread that has just ended may still be listed.
    CHECK(threads() > before);
    CHECK(threads() < before + 14);
  });
}

TEST_CASE("A call has no turn while it waits for its stream or for the log's callback", "[host-experts]") {
  emulated({}, [] {
    Traced traced;
    const Device device(traced.library, "cuda:0");
    const HostExpertsKernel kernel = prepare(device, QJ_SHARE_OFF);
    const Mixture outer(device, kernel);
    const Mixture inner(device, kernel);
    int traces = 0;
    traced.listen = [&] {
      if (++traces == 1) inner.expect_right(kernel);
    };
    driver_calls();
    outer.expect_right(kernel);
    CHECK(traces == 2);
    const std::string calls = driver_calls();
    CHECK(calls.find("cuStreamSynchronize") < calls.find("cuEventSynchronize"));  // with which a turn begins
  });
}

}  // namespace
}  // namespace qj::cuda
