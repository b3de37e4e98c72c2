#include "operations/harness/rig.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <stdexcept>

#include "operations/harness/driver.hpp"
#include "support/skip.hpp"

namespace qj::test {
namespace {

std::string variable(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : otherwise;
}

quantjit::Device open_device() {
  try {
    const quantjit::Device opened(quantjit::Library(), variable("QUANTJIT_TEST_DEVICE", "cpu"));
    const std::vector<std::string> plans = opened.plans({.k = 256, .n = 16}, 1);
    const qj_device_info info = opened.info();
    fmt::print("Testing on {} ({}, {}), seed {}\n", info.name, info.model, info.target, base_seed());
    return opened;
  } catch (const quantjit::Error& error) {
    if (error.status() != QJ_NO_DEVICE && error.status() != QJ_UNSUPPORTED) throw;
    note_skip(error.what());
    std::exit(kSkippedStatus);
  }
}

int ordinal() { return std::stoi(std::string(device().info().name).substr(std::strlen("cuda:"))); }

std::vector<quantjit::Device> open_cards() {
  if (!is_emulated()) return {device()};
  const quantjit::Library library;
  std::vector<quantjit::Device> opened;
  opened.reserve(library.gpu_count());
  for (int i = 0; i < library.gpu_count(); ++i) opened.emplace_back(library, fmt::format("cuda:{}", i));
  return opened;
}

std::shared_ptr<std::byte> before_guard_page(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t usable = (bytes + page - 1) / page * page;
  void* mapping = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::byte* start = static_cast<std::byte*>(mapping) + page;
  if (mapping == MAP_FAILED || mprotect(start, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return {start + usable - bytes, [=](std::byte*) { munmap(mapping, usable + 2 * page); }};
}

std::string layer_words(const Problem& problem) {
  std::string words;
  if (problem.activation != QJ_NOT_GATED)
    words = fmt::format("gated {} {} ", std::array{"swiglu", "geglu", "clamped"}.at(problem.activation - 1),
                        std::array{"two", "mixed", "fused"}.at(problem.gated_weights));
  if (problem.gated_weights == QJ_MIXED_WEIGHTS)
    words += fmt::format("up={} ", quantjit::format_by_id(problem.up_format).name);
  if (problem.experts > 0) words += fmt::format("experts={}x{} ", problem.experts, problem.top_k);
  for (const auto& [format, n] : problem.siblings)
    words += fmt::format("+{}:{} ", quantjit::format_by_id(format).name, n);
  return problem.combine ? words + "combine " : words;
}

bool is_wanted(const Problem& problem) {
  std::istringstream words(variable("QUANTJIT_TEST_ONLY", ""));
  const std::string text = " " + describe(problem);
  for (std::string word; words >> word;)
    if (text.find(" " + word) == std::string::npos) return false;
  return true;
}

}  // namespace

const quantjit::Device& device() {
  static const quantjit::Device opened = open_device();
  return opened;
}

const std::vector<quantjit::Device>& cards() {
  static const std::vector<quantjit::Device> opened = open_cards();
  return opened;
}

std::size_t my_card() { return is_emulated() ? ordinal() : 0; }
bool on_gpu() { return device().info().is_gpu != 0; }
bool is_emulated() { return variable("QUANTJIT_TEST_EMULATED", "0") == "1"; }
bool is_full() { return variable("QUANTJIT_TEST_FULL", "0") == "1"; }
bool is_narrowed() { return !variable("QUANTJIT_TEST_ONLY", "").empty(); }
std::uint64_t base_seed() { return std::stoull(variable("QUANTJIT_TEST_SEED", "1")); }

Memory::Memory(std::size_t bytes) : size_(bytes) {
  if (on_gpu()) {
    const auto buffer = std::make_shared<quantjit::Buffer>(device().alloc(bytes));
    data_ = {buffer, buffer->data()};
  } else {
    data_ = before_guard_page(bytes);
  }
}

void Memory::write(std::span<const std::byte> bytes) const {
  if (size_ > 0) device().copy(data(), bytes.data(), std::min(bytes.size(), size_));
}

void Memory::repeat(std::span<const std::byte> pattern) const {
  write(pattern);
  for (std::size_t done = pattern.size(); done < size_; done *= 2)
    device().copy(data() + done, data(), std::min(done, size_ - done));
}

void Memory::fill(std::byte value) const { repeat(Bytes(std::min<std::size_t>(size_, 1 << 20), value)); }

Bytes Memory::read() const {
  Bytes bytes(size_);
  if (size_ > 0) device().copy(bytes.data(), data(), size_);
  return bytes;
}

Stream::Stream() {
  if (!on_gpu()) return;
  int gpu = 0;
  void* context = nullptr;
  void* stream = nullptr;
  driver("cuDeviceGet", &gpu, ordinal());
  driver("cuDevicePrimaryCtxRetain", &context, gpu);
  driver("cuCtxPushCurrent_v2", context);
  driver("cuStreamCreate", &stream, 0U);
  stream_.reset(stream, [gpu](void* owned) {
    void* popped = nullptr;
    try_driver("cuStreamDestroy_v2", owned);
    try_driver("cuCtxPopCurrent_v2", &popped);
    try_driver("cuDevicePrimaryCtxRelease_v2", gpu);
  });
}

void Stream::wait() const {
  if (on_gpu()) driver("cuStreamSynchronize", get());
}

std::function<void()> Stream::capture(const std::function<void()>& work) const {
  if (!on_gpu()) return work;
  constexpr int kGlobalMode = 0;  // the strictest: a launch that allocates or synchronizes breaks the capture
  void* graph = nullptr;
  void* executable = nullptr;
  driver("cuStreamBeginCapture_v2", get(), kGlobalMode);
  work();
  driver("cuStreamEndCapture", get(), &graph);
  driver("cuGraphInstantiateWithFlags", &executable, graph, 0ULL);
  driver("cuGraphDestroy", graph);
  const std::shared_ptr<void> owned(executable, [](void* done) { try_driver("cuGraphExecDestroy", done); });
  return [this, owned] {
    driver("cuGraphLaunch", owned.get(), get());
    wait();
  };
}

Problem packing_of(const Problem& problem, bool up) {
  return {.operation = QJ_PACK,
          .format = up && problem.gated_weights == QJ_MIXED_WEIGHTS ? problem.up_format : problem.format,
          .k = problem.k,
          .n = problem.gated_weights == QJ_FUSED_WEIGHT ? 2 * problem.n : problem.n,
          .experts = problem.experts,
          .weight_scales = problem.weight_scales};
}

std::vector<Prepared> prepare(const std::vector<Problem>& problems) {
  std::vector<Prepared> prepared;
  for (const Problem& problem : problems)
    if (is_wanted(problem)) prepared.push_back({problem, {}, {}});
  // The emulation compiles kernels with one decoder together, if they are asked for at about the same time.
  std::vector<std::reference_wrapper<Prepared>> sorted(prepared.begin(), prepared.end());
  std::ranges::stable_sort(sorted, {},
                           [](const Prepared& one) { return std::pair(one.problem.format, one.problem.layout); });
  std::vector<Problem> all;
  for (const Prepared& one : sorted) {
    const Problem& problem = one.problem;
    all.push_back(problem);
    if (problem.layout == QJ_PACKED) all.insert(all.end(), {packing_of(problem), packing_of(problem, true)});
  }
  if (all.empty()) return {};
  const std::vector<quantjit::Kernel> kernels = device().prepare(all);
  auto next = kernels.begin();
  for (Prepared& one : sorted) {
    one.kernel = *next++;
    if (one.problem.layout == QJ_PACKED) one.packer = *next++, one.up_packer = *next++;
  }
  return prepared;
}

std::string describe(const Problem& problem) {
  const auto tiles = [](qj_scale_layout layout) { return layout == QJ_SCALES_128X4 ? "/128x4" : ""; };
  return fmt::format("{} {}{} {}x{} {} {}{}->{}{} {}{}",
                     std::array{"matmul", "pack", "unpack", "dequantize", "quantize"}.at(problem.operation),
                     quantjit::format_by_id(problem.format).name, tiles(problem.weight_scales), problem.k, problem.n,
                     problem.layout == QJ_PACKED ? "packed" : "unpacked", name_of(problem.input),
                     tiles(problem.input_scales), name_of(problem.output), tiles(problem.output_scales),
                     layer_words(problem), problem.plan);
}

qj_format format_id(const std::string& name) { return quantjit::format_by_name(name).id; }

}  // namespace qj::test
