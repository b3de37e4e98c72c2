#include "runtime/host/backend.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <new>
#include <set>

#include "runtime/host/compiler.hpp"
#include "runtime/host/kernel.hpp"
#include "runtime/host/listing.hpp"
#include "runtime/host/loader.hpp"
#include "runtime/library.hpp"

namespace qj::host {
namespace {

std::string model_name(const Target& target) {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line);)
    if (const auto colon = line.find(": "); line.starts_with("model name") && colon != std::string::npos)
      return line.substr(colon + 2);
  return target.cpu;  // Arm's kernels give none
}

/// The largest that Linux lists, as "32768K". On Arm, sysconf knows of none.
std::uint64_t listed_cache_bytes() {
  std::uint64_t largest = 0;
  std::uint64_t kib = 0;
  for (int index = 0; std::ifstream(fmt::format("/sys/devices/system/cpu/cpu0/cache/index{}/size", index)) >> kib;
       ++index)
    largest = std::max(largest, kib << 10);
  return largest;
}

DeviceInfo describe_cpu(const Target& target, int threads) {
  const auto amount = [](int name) { return static_cast<std::uint64_t>(std::max(sysconf(name), 0L)); };
  return {.name = std::string(kThisMachine),
          .model = model_name(target),
          .target = target.name,
          .is_gpu = false,
          .processors = threads,
          .cache_bytes = std::max({amount(_SC_LEVEL2_CACHE_SIZE), amount(_SC_LEVEL3_CACHE_SIZE), listed_cache_bytes()}),
          .memory_bytes = amount(_SC_PHYS_PAGES) * amount(_SC_PAGESIZE)};
}

std::vector<std::string> plan_lines(const Request& request, const Target& target, std::int64_t tokens) {
  std::vector<std::string> lines;
  for (const Plan& plan :
       candidates(request.problem, *target.isa, tokens_per_matrix(request.problem, tokens), request.preferences))
    lines.push_back(plan.text());
  return lines;
}

class HostDevice final : public Device {
 public:
  HostDevice(std::shared_ptr<Library> library, int threads)
      : library_(std::move(library)),
        target_(device_target(find_target(library_->settings().target), library_->log())),
        pool_(threads),
        info_(describe_cpu(target_, pool_.threads())) {}

  [[nodiscard]] const DeviceInfo& info() const override { return info_; }

  std::vector<std::unique_ptr<Kernel>> prepare(std::span<const Request> requests) override {
    const std::vector<Recipe> recipes = recipes_not_loaded(requests);
    const std::vector<std::string> objects = library_->build(recipes);
    pool_.start();

    const std::scoped_lock lock(mutex_);
    for (std::size_t i = 0; i < recipes.size(); ++i)
      if (const std::string& name = recipes[i].name; !loaded_.contains(name))
        loaded_.emplace(name, loader_.load(name, objects[i]));
    std::vector<std::unique_ptr<Kernel>> kernels;
    const auto find = [&](const Program& program) { return loaded_.at(program.name); };
    for (const Request& request : requests)
      kernels.push_back(std::make_unique<HostKernel>(request, *target_.isa, pool_, find));
    return kernels;
  }

  [[nodiscard]] std::vector<std::string> plans(const Request& request, std::int64_t tokens) const override {
    return plan_lines(request, target_, tokens);
  }

  [[nodiscard]] std::unique_ptr<const Kernel> outline(const Request& request) const override {
    return std::make_unique<HostKernel>(request, *target_.isa, pool_, [](const Program&) { return Entry{}; });
  }

  // Unlike sysconf's figure, this one counts the page cache, which the kernel gives up when asked.
  [[nodiscard]] std::uint64_t free_bytes() const override {
    constexpr std::string_view kLabel = "MemAvailable:";
    std::ifstream amounts("/proc/meminfo");
    for (std::string line; std::getline(amounts, line);)
      if (line.starts_with(kLabel)) return std::stoull(line.substr(kLabel.size())) << 10;
    return info_.memory_bytes;
  }

  void* alloc(std::size_t bytes) override { return operator new(bytes, std::align_val_t{kCacheLine}); }
  void free(void* memory) noexcept override { operator delete(memory, std::align_val_t{kCacheLine}); }
  void copy(void* to, const void* from, std::size_t bytes) override { std::memmove(to, from, bytes); }

  // One byte brings its whole cache line. A core's prefetchers fetch far more from several streams than from one.
  void sweep(const void* memory, std::size_t bytes, qj_stream /*stream*/) override {
    constexpr int kSweptStreams = 8;
    pool_.start();
    const auto size = static_cast<std::int64_t>(bytes);
    const int slices = slices_for(pool_, size);
    pool_.run(slices, [&](int slice) {
      const Interval share = share_of(size, slice, slices);
      const std::int64_t length = round_up(ceil_div(share.size(), kSweptStreams), kCacheLine);
      for (std::int64_t first = share.first; first < share.first + length; first += kCacheLine)
        for (std::int64_t at = first; at < share.end; at += length)
          std::ignore = +static_cast<const volatile char*>(memory)[at];
    });
  }

  double time(const std::function<void(qj_stream)>& work) override {
    constexpr std::size_t kLeastRuns = 3;
    constexpr std::size_t kMostRuns = 101;
    constexpr double kEnoughSeconds = 0.2;
    work(nullptr);  // touches the pages and wakes the pool
    std::vector<double> runs;
    for (double total = 0; runs.size() < kLeastRuns || (runs.size() < kMostRuns && total < kEnoughSeconds);
         total += runs.back()) {
      const auto start = std::chrono::steady_clock::now();
      work(nullptr);
      runs.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::ranges::sort(runs);
    return runs[runs.size() / 2];
  }

 private:
  std::vector<Recipe> recipes_not_loaded(std::span<const Request> requests) {
    const std::scoped_lock lock(mutex_);
    std::vector<Recipe> recipes;
    std::set<std::string> names;
    for (const Request& request : requests)
      for (const Program& program : programs(request, *target_.isa))
        if (!loaded_.contains(program.name) && names.insert(program.name).second)
          recipes.push_back(make_recipe(target_, program));
    return recipes;
  }

  std::shared_ptr<Library> library_;
  Target target_;
  std::mutex mutex_;  // of the next two
  Loader loader_;
  std::map<std::string, Entry> loaded_;
  ThreadPool pool_;
  DeviceInfo info_;
};

class HostToolchain final : public Toolchain {
 public:
  explicit HostToolchain(Target target) : target_(std::move(target)) {}

  std::vector<Recipe> recipes(const Request& request) override {
    std::vector<Recipe> all;
    for (const Program& program : programs(request, *target_.isa)) {
      if (!written_.contains(program.name)) written_.emplace(program.name, make_recipe(target_, program));
      all.push_back(written_.at(program.name));
    }
    return all;
  }

  [[nodiscard]] std::vector<std::string> plans(const Request& request, std::int64_t tokens) const override {
    return plan_lines(request, target_, tokens);
  }

  std::string emit(const Request& request, std::int64_t tokens, qj_code_form form) override {
    const Problem& problem = request.problem;
    if (form != QJ_LLVM_IR && form != QJ_SOURCE)
      throw std::invalid_argument(
          fmt::format("{} is a CPU target: its code is LLVM IR, not PTX or a cubin", target_.name));
    if (problem.operation == Operation::dequantize) return dequantize_program(problem, *target_.isa).write();
    if (problem.operation == Operation::quantize) return quantize_program(problem, *target_.isa).write();
    if (problem.operation != Operation::matmul)
      throw std::invalid_argument(
          fmt::format("on the CPU, {} is a plain copy and has no kernel", name_of(problem.operation)));
    return matmul_listing(request, *target_.isa, tokens);
  }

 private:
  Target target_;
  std::map<std::string, Recipe> written_;  // shapes that differ only in N share theirs
};

}  // namespace

std::shared_ptr<Device> open_device(std::shared_ptr<Library> library) {
  const int threads = library->settings().threads;
  return std::make_shared<HostDevice>(std::move(library), threads);
}

std::shared_ptr<Device> open_device_without_pool(std::shared_ptr<Library> library) {
  return std::make_shared<HostDevice>(std::move(library), 1);
}

std::unique_ptr<Toolchain> open_toolchain(const std::shared_ptr<Library>& /*library*/, std::string_view target) {
  std::optional<Target> found = find_target(target);
  return found ? std::make_unique<HostToolchain>(std::move(*found)) : nullptr;
}

}  // namespace qj::host
