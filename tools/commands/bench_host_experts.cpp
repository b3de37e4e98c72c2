// `quantjit bench --host-experts`: times a feed-forward block on a GPU whose experts are in host memory.
// Its calls synchronize, so the clock is the host's. Runs with the share off and on alternate, as A B B A, so that a
// machine whose speed drifts favours neither.
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <quantjit/host_experts.hpp>
#include <stdexcept>
#include <system_error>

#include "tools/commands/commands.hpp"
#include "tools/floats.hpp"
#include "tools/text.hpp"
#include "tools/workload/operands.hpp"
#include "tools/workload/reference.hpp"

namespace qj::tools {
namespace {

/// `auto` has settled after these.
constexpr int kWarmingRounds = 8;
constexpr int kRounds = 12;

using HostMemory = std::shared_ptr<std::byte>;

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Pages of a file that lives in memory, as a model's are once the page cache has them.
HostMemory map_pages(std::size_t bytes) {
  const int file = memfd_create("quantjit-bench", MFD_CLOEXEC);
  const bool is_sized = file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0;
  void* const pages = is_sized ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  const int cause = errno;
  close(file);
  if (pages == MAP_FAILED) throw std::system_error(cause, std::generic_category(), "mapping " + size_text(bytes));
  return {static_cast<std::byte*>(pages), [bytes](std::byte* owned) { munmap(owned, bytes); }};
}

/// Copies of a block's matrices, which are used in turn so that none is in the CPU's cache. Each side has its own,
/// since the link copies more slowly what the CPU has lately read.
class Layers {
 public:
  Layers(const quantjit::Device& gpu, const std::vector<Matrix>& matrices, bool pinned, std::size_t cache_bytes) {
    for (const Matrix& matrix : matrices) starts_.push_back(starts_.back() + matrix.bytes());
    constexpr std::size_t kMostCopies = 8;
    count_ = std::min(8 * cache_bytes / bytes() + 1, kMostCopies);
    memory_ = pinned ? quantjit::alloc_pinned(gpu, count_ * bytes()) : map_pages(count_ * bytes());
    for (std::size_t index = 0; index < matrices.size(); ++index) {
      const std::vector<std::byte> rows = sample_rows(matrices[index], index);
      for (std::size_t copy = 0; copy < count_; ++copy)
        for (std::size_t at = 0, size = matrices[index].bytes(); at < size; at += rows.size())
          std::memcpy(matrix(copy, index) + at, rows.data(), std::min(rows.size(), size - at));
    }
  }

  [[nodiscard]] std::size_t bytes() const { return starts_.back(); }
  [[nodiscard]] std::size_t matrices() const { return starts_.size() - 1; }
  [[nodiscard]] std::byte* matrix(std::size_t run, std::size_t index) const {
    return memory_.get() + run % count_ * bytes() + starts_[index];
  }

 private:
  std::vector<std::size_t> starts_{0};
  std::size_t count_;
  HostMemory memory_;
};

/// The yardstick: one long copy from pinned memory.
class Link {
 public:
  Link(const quantjit::Device& gpu, std::size_t bytes)
      : to_(gpu.alloc(std::min(bytes, kMostBytes))), from_(quantjit::alloc_pinned(gpu, to_.size())) {}

  [[nodiscard]] double bytes_per_second() const {
    return static_cast<double>(to_.size()) / seconds_of([&] { to_.write(from_.get(), to_.size()); });
  }

 private:
  static constexpr std::size_t kMostBytes = std::size_t{256} << 20;

  quantjit::Buffer to_;
  HostMemory from_;
};

/// A block's two kernels under one share.
using Kernels = std::vector<quantjit::HostExpertsKernel>;

/// A block's buffers on the GPU, for one token count.
class Block {
 public:
  struct Outcome {
    double seconds;
    double copied_bytes;
  };

  Block(const quantjit::Device& gpu, const Projection& gated, const Projection& down, Types types, std::int64_t tokens,
        const Kernels& kernels, bool apart)
      : tokens_(tokens),
        apart_(apart),
        output_(types.output),
        x_(upload_repeated(gpu, sample_tokens(gated.shape.k, types.input),
                           tokens * gated.shape.k * bytes_of(types.input))),
        hidden_(gpu.alloc(gated.slots(tokens) * gated.shape.n * bytes_of(types.input))),
        y_(gpu.alloc(tokens * down.shape.n * bytes_of(types.output))),
        workspace_(gpu.alloc(std::max(kernels[0].workspace_bytes(tokens), kernels[1].workspace_bytes(tokens)))),
        routes_(gpu, down, even_routes(down, tokens)) {}

  Outcome run(const Kernels& kernels, const Layers& layers, std::size_t copy) const {
    const auto args = [&](std::size_t matrix, const quantjit::Buffer& x, const quantjit::Buffer& y) {
      return quantjit::MatmulArgs{.weights = layers.matrix(copy, matrix),
                                  .x = x.data(),
                                  .y = y.data(),
                                  .tokens = tokens_,
                                  .workspace = workspace_.data(),
                                  .workspace_bytes = workspace_.size()};
    };
    quantjit::MatmulArgs first = args(0, x_, hidden_);
    if (layers.matrices() > 2) first.up_weights = layers.matrix(copy, 1);
    const quantjit::MatmulArgs second = routes_.add_to(args(layers.matrices() - 1, hidden_, y_));
    first.ids = second.ids;

    std::uint64_t copied = 0;
    const double seconds = seconds_of([&] {
      if (apart_) copied = kernels[0].matmul(first).copied_bytes;
      copied += (apart_ ? kernels[1].matmul(second) : kernels[0].block(first, kernels[1], second)).copied_bytes;
      std::byte unused{};
      y_.read(&unused, 1);  // waits for the GPU
    });
    return {seconds, static_cast<double>(copied)};
  }

  [[nodiscard]] std::vector<float> result() const { return load_floats(output_, y_.download()); }

 private:
  std::int64_t tokens_;
  bool apart_;  // as two calls
  qj_type output_;
  quantjit::Buffer x_, hidden_, y_, workspace_;
  DeviceRoutes routes_;  // of the down matmul
};

double nmse(const std::vector<float>& got, const std::vector<float>& wanted) {
  Reference::Errors errors;
  for (std::size_t i = 0; i < got.size(); ++i) {
    errors.squared_error += std::pow(double{got[i]} - wanted[i], 2);
    errors.squared_expected += std::pow(double{wanted[i]}, 2);
  }
  return errors.nmse();
}

/// The cells from `off_us` to `nmse`. The share is off in the first of `sides`.
std::vector<std::string> compare(const Block& block, const std::array<Kernels, 2>& sides,
                                 const std::array<Layers, 2>& layers, const Link& link) {
  std::array<std::vector<double>, 2> times;
  std::array<std::vector<double>, 2> copied;
  std::array<std::vector<float>, 2> results;
  std::array<std::size_t, 2> times_run{};
  std::vector<double> link_rates;
  for (int round = -kWarmingRounds; round < kRounds; ++round) {
    if (round >= 0) link_rates.push_back(link.bytes_per_second());
    for (const int side : {0, 1, 1, 0}) {
      const Block::Outcome outcome = block.run(sides.at(side), layers.at(side), times_run.at(side)++);
      if (round == -1) results.at(side) = block.result();
      if (round < 0) continue;
      times.at(side).push_back(outcome.seconds);
      copied.at(side).push_back(outcome.copied_bytes);
    }
  }
  const double off = median(times[0]);
  const double on = median(times[1]);
  const double rate = median(copied[0]) / off;
  return {fmt::format("{:.0f}", off * 1e6),
          fmt::format("{:.1f}", rate / 1e9),
          fmt::format("{:.1f}", median(link_rates) / 1e9),
          fmt::format("{:.3f}", rate / median(link_rates)),
          fmt::format("{:.0f}", on * 1e6),
          fmt::format("{:.3f}", on / off),
          fmt::format("{:.3f}", 1 - median(copied[1]) / median(copied[0])),
          fmt::format("{:.1e}", nmse(results[1], results[0]))};
}

quantjit::HostExpertsOptions options_for(std::optional<double> fraction) {
  return {.cpu_share = fraction ? QJ_SHARE_FRACTION : QJ_SHARE_AUTO, .fraction = fraction.value_or(0)};
}

}  // namespace

void bench_host_experts(const BenchOptions& options) {
  Selection selection = options.selection;
  selection.activations = or_default(selection.activations, {QJ_SWIGLU});
  const std::vector<Projection> projections = select_projections(selection).chosen;
  const quantjit::Library library = open_library(options.device.threads);
  const quantjit::Device gpu(library, options.device.name);
  const qj_device_info cpu = quantjit::Device(library, "cpu").info();
  if (gpu.info().is_gpu == 0) throw std::runtime_error("--host-experts needs a GPU");
  for (const Projection& gated : projections)
    if (!gated.routed() || !gated.gated())
      throw std::runtime_error("--host-experts needs an activation, and shapes with experts, such as 2048x768x128x8");
  const quantjit::HostExperts off(gpu, {.cpu_share = QJ_SHARE_OFF});
  const quantjit::HostExperts on(gpu, options_for(options.cpu_share));
  fmt::print(stderr, "Timing on {} and {}\n", device_text(gpu), count_text(cpu.processors, "thread"));
  const Table table({{"format", -7},
                     {"shape", -15},
                     {"tokens", 6},
                     {"off_us", 7},
                     {"gb_per_s", 8},
                     {"link_gb_per_s", 5},
                     {"link_share", 5},
                     {"shared_us", 7},
                     {"time_ratio", 5},
                     {"cpu_share", 5},
                     {"nmse", 7},
                     {"memory", -6},
                     {"types", -5}},
                    options.csv);

  for (const Projection& gated : projections) {
    const Shape& shape = gated.shape;
    const Projection down = make_projection(gated.format, {shape.n, shape.k, shape.experts, shape.top_k},
                                            {.per_slot = true, .combine = true});
    std::vector<Matrix> matrices = gated.matrices();
    matrices.push_back(down.matrices().front());
    for (const Types types : or_default(selection.types, {Types{}})) {
      const std::array problems{gated.problem(QJ_MATMUL, QJ_UNPACKED, {types.input, types.input}),
                                down.problem(QJ_MATMUL, QJ_UNPACKED, types)};
      const std::array sides{off.prepare(problems), on.prepare(problems)};
      const Link link(gpu, gated.bytes() + down.bytes());
      for (const bool pinned : {true, false}) {
        const std::array layers{Layers(gpu, matrices, pinned, cpu.cache_bytes),
                                Layers(gpu, matrices, pinned, cpu.cache_bytes)};
        for (const std::int64_t tokens : or_default(selection.tokens, {1, 128, 512, 2048})) {
          const Block block(gpu, gated, down, types, tokens, sides[0], options.two_calls);
          std::vector<std::string> row = compare(block, sides, layers, link);
          row.insert(row.begin(), {gated.format_text(), shape.text(), std::to_string(tokens)});
          row.insert(row.end(), {pinned ? "pinned" : "mapped",
                                 fmt::format("{}:{}", kTypeNames.at(types.input), kTypeNames.at(types.output))});
          table.print(row);
        }
      }
    }
  }
}

}  // namespace qj::tools
