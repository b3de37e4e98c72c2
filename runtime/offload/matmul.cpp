#include "runtime/offload/matmul.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <utility>

#include "codegen/cuda/offload.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::offload {
namespace {

std::vector<Source> sources_of(const Problem& problem, const qj_matmul_args& args) {
  const auto source = [&](const void* weights, const Format& format) {
    return Source{static_cast<const std::byte*>(weights),
                  static_cast<std::size_t>(problem.matrix_rows() * format.bytes_in_line(problem.k))};
  };
  std::vector<Source> sources{source(args.weights, *problem.format)};
  if (problem.gated() && !problem.fused_weight) sources.push_back(source(args.up_weights, *problem.up_format));
  return sources;
}

std::size_t expert_bytes(const Problem& problem) {
  std::size_t bytes = 0;
  for (const Source& source : sources_of(problem, {})) bytes += source.expert_bytes;
  return bytes;
}

void require_not_capturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = cuda::driver().capture_status.attempt(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE)
    throw std::invalid_argument(
        "the stream is capturing, or waits for one that is, and a matmul on host-resident experts must read its ids");
  if (result != CUDA_SUCCESS) cuda::fail("cuStreamIsCapturing", result);
}

void require_right_spaces(const qj_matmul_args& args) {
  using Named = std::pair<const char*, const void*>;
  for (const auto& [name, address] : {Named{"weights", args.weights}, Named{"up_weights", args.up_weights},
                                      Named{"bias", args.bias}, Named{"up_bias", args.up_bias},
                                      Named{"multiplier", args.multiplier}, Named{"up_multiplier", args.up_multiplier}})
    if (address != nullptr && space_of(address) == Space::gpu)
      throw std::invalid_argument(fmt::format("{} is in a GPU's memory, and must be in the host's", name));
  for (const auto& [name, address] :
       {Named{"x", args.x}, Named{"y", args.y}, Named{"ids", args.ids}, Named{"slot_weights", args.slot_weights}})
    if (address != nullptr && space_of(address) == Space::pageable)
      throw std::invalid_argument(fmt::format("{} is in the host's memory, and must be in the GPU's", name));
}

}  // namespace

class Matmul::Call {
 public:
  /// Waits for the stream.
  Call(const Matmul& matmul, const qj_matmul_args& args, CUstream stream)
      : matmul_(matmul), args_(args), stream_(stream) {}

  qj_host_experts_report run() {
    const Decision decision = decide();
    const std::span cpu_experts = census_.order().first(decision.cpu_experts);
    std::vector<int> gpu_experts(census_.order().begin() + decision.cpu_experts, census_.order().end());
    std::ranges::sort(gpu_experts);
    const qj_host_experts_report report{.size = 0,
                                        .routed_experts = census_.routed(),
                                        .cpu_experts = decision.cpu_experts,
                                        .cpu_slots = census_.slots_of_first(decision.cpu_experts),
                                        .copied_bytes = gpu_experts.size() * expert_bytes(problem_),
                                        .pinned = pinned_ ? 1 : 0};
    if (station_.library->settings().trace) trace(decision, report);
    try {
      multiply(gpu_experts, cpu_experts);
    } catch (...) {
      station_.drain();
      throw;
    }
    return report;
  }

 private:
  [[nodiscard]] bool are_weights_pinned() const {
    return std::ranges::all_of(sources_, [&](const Source& source) {
      return space_of(source.first) == Space::pinned &&
             space_of(source.first + problem_.experts * source.expert_bytes - 1) == Space::pinned;
    });
  }

  [[nodiscard]] Routes read_routes() const {
    station_.settle();
    const std::size_t slots = args_.tokens * problem_.top_k;
    auto* const ids = reinterpret_cast<std::int32_t*>(station_.routes.about(slots * (sizeof(int) + sizeof(float))));
    const std::span weights(reinterpret_cast<float*>(ids + slots), problem_.combine && matmul_.cpu_ ? slots : 0);
    queue_copy(ids, args_.ids, slots * sizeof(int), stream_);
    if (!weights.empty()) queue_copy(weights.data(), args_.slot_weights, weights.size_bytes(), stream_);
    cuda::driver().synchronize_stream(stream_);
    return {{ids, slots}, weights};
  }

  Decision decide() {
    const CpuShare& share = station_.share;
    if (share.is_off()) return {0, "the share is off"};
    if (station_.library->is_pool_busy()) return {0, "the pool is busy"};
    if (!share.automatic)
      return {static_cast<int>(std::lround(share.fraction * census_.routed())), "the share is fixed"};
    if (census_.routed() == 0) return {0, "there are none"};
    const auto octave = static_cast<int>(std::bit_width<std::uint64_t>(args_.tokens));
    std::shared_ptr<Balance>& kept = matmul_.balances_[{pinned_, (args_.flags & QJ_INPUT_PER_SLOT) != 0, octave}];
    if (!kept) kept = std::make_shared<Balance>();
    balance_ = kept;
    return balance_->decide(census_, problem_.combine ? problem_.top_k : 1);
  }

  void trace(const Decision& decision, const qj_host_experts_report& report) const {
    const std::string expected = decision.seconds > 0
                                     ? fmt::format(" (expecting {:.0f} us, or {:.0f} with none)",
                                                   decision.seconds * 1e6, decision.seconds_alone * 1e6)
                                     : "";
    station_.library->log().trace(fmt::format(
        "{}: {} tokens={}, the CPU takes {} of {} experts and {} of {} slots, since {}{}; {} bytes of {} memory are "
        "copied, {} experts at a time: {}",
        station_.gpu.info().name, describe(problem_), args_.tokens, report.cpu_experts, report.routed_experts,
        report.cpu_slots, census_.slots_of_first(census_.routed()), decision.reason, expected, report.copied_bytes,
        pinned_ ? "pinned" : "pageable", matmul_.batch_experts_, matmul_.plan(args_.tokens)));
  }

  /// When auto is to learn from the call.
  void mark(const Event& event) const {
    if (balance_) event.record(station_.kernels.get());
  }

  void multiply(std::span<const int> gpu_experts, std::span<const int> cpu_experts) {
    Timings& timings = station_.timings;
    const std::size_t reserved = station_.reserved_bytes();
    const auto start = std::chrono::steady_clock::now();
    mark(timings.start);
    std::optional<CpuPart> cpu;
    if (!cpu_experts.empty()) cpu.emplace(station_, *matmul_.cpu_, problem_, args_, routes_, cpu_experts);
    GpuPart gpu(station_, matmul_.gpu_, problem_, args_, routes_, gpu_experts, cpu ? &*cpu : nullptr);
    Feed feed(station_, sources_, pinned_, gpu_experts, matmul_.batch_experts_, [&](const Batch& batch) {
      gpu.multiply(batch);
      if (batch.first + batch.count == std::ssize(gpu_experts)) mark(timings.multiplied);
    });
    if (cpu) gpu.gather();
    if (gpu_experts.empty() || std::ssize(gpu_experts) > matmul_.batch_experts_) gpu.blank();
    feed.prime();
    work(feed, cpu ? &*cpu : nullptr);

    if (cpu) {
      mark(timings.merging);
      gpu.merge();
      mark(timings.merged);
    }
    if (problem_.combine) gpu.combine();
    station_.done.record(station_.kernels.get());
    station_.done.hold(stream_);

    if (!balance_ || station_.reserved_bytes() != reserved) return;
    timings.balance = balance_;
    timings.gpu_experts = static_cast<int>(gpu_experts.size());
    timings.merged_rows = cpu ? std::ssize(cpu->results()) : 0;
    if (const auto count = static_cast<int>(cpu_experts.size()); cpu)
      balance_->record_cpu(std::chrono::duration<double>(cpu->finish_time() - start).count(), count,
                           census_.slots_of_first(count));
  }

  /// Feeders join the CPU's part when they are done.
  void work(Feed& feed, CpuPart* cpu) const {
    const int threads = station_.pool.threads();
    const int feeders = pinned_ ? 1 : std::clamp(cpu != nullptr ? threads / 2 : threads, 1, kMostFeeders);
    const int members = cpu != nullptr ? threads : feeders;
    if (members > 1) station_.pool.start();
    Crew crew;
    crew.run(station_.gpu, station_.pool, members, [&](int member) {
      if (member < feeders) feed.work(crew, member);
      if (cpu != nullptr) cpu->work(crew);
    });
  }

  const Matmul& matmul_;
  const qj_matmul_args& args_;
  CUstream stream_;
  Station& station_ = *matmul_.station_;
  const Problem& problem_ = matmul_.problem_;
  std::vector<Source> sources_ = sources_of(problem_, args_);
  bool pinned_ = are_weights_pinned();
  Routes routes_ = read_routes();
  Census census_{routes_.ids, problem_.experts};
  std::shared_ptr<Balance> balance_;  // if auto decided
};

std::vector<std::unique_ptr<Kernel>> Matmul::prepare(const std::shared_ptr<Station>& station,
                                                     std::span<const Request> requests) {
  std::vector<Request> for_gpu(requests.begin(), requests.end());
  std::vector<Request> for_cpu = for_gpu;
  std::vector<cuda::Program> programs;
  std::vector<std::size_t> ends{0};  // of each request's
  std::size_t staging_bytes = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Problem& problem = requests[i].problem;
    if (const std::string_view reason = cuda::why_not_offloaded(problem); !reason.empty())
      throw Error(QJ_UNSUPPORTED,
                  fmt::format("{} cannot have its experts in host memory: {}", describe(problem), reason));
    const std::size_t bytes = expert_bytes(problem);
    staging_bytes = std::max(staging_bytes, 2 * bytes * station->batch_experts(problem, bytes));
    for_gpu[i].problem = cuda::batch_problem(problem);
    for_cpu[i].problem.output = FloatType::f32;
    for_cpu[i].plan.clear();
    std::ranges::move(cuda::offload_programs(problem), std::back_inserter(programs));
    ends.push_back(programs.size());
  }
  std::vector<std::unique_ptr<Kernel>> on_gpu = station->device->prepare(for_gpu);
  const std::vector<cuda::Function> steps = station->gpu.load(programs);
  std::vector<std::unique_ptr<Kernel>> on_cpu(requests.size());
  if (station->cpu) on_cpu = station->cpu->prepare(for_cpu);

  // Now, so that a card which lacks the room says so before a prompt comes.
  const std::scoped_lock lock(station->turn);
  station->drain();
  static_cast<void>(station->staging.at_least(staging_bytes));
  std::vector<std::unique_ptr<Kernel>> kernels;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    GpuCode code{std::move(on_gpu[i]), {steps.begin() + ends[i], steps.begin() + ends[i + 1]}};
    kernels.push_back(std::make_unique<Matmul>(station, requests[i].problem, std::move(code), std::move(on_cpu[i])));
  }
  return kernels;
}

Matmul::Matmul(std::shared_ptr<Station> station, const Problem& problem, GpuCode gpu, std::unique_ptr<const Kernel> cpu)
    : station_(std::move(station)),
      problem_(problem),
      gpu_(std::move(gpu)),
      cpu_(std::move(cpu)),
      batch_experts_(station_->batch_experts(problem, expert_bytes(problem))) {}

qj_host_experts_report Matmul::run(const qj_matmul_args& args, CUstream stream) const {
  const cuda::ContextScope scope = station_->gpu.enter();
  const cuda::BesideCapture beside_capture;
  require_not_capturing(stream);
  require_right_spaces(args);
  const std::scoped_lock lock(station_->turn);
  return Call(*this, args, stream).run();
}

void Matmul::refuse() {
  throw std::invalid_argument("this kernel's experts are in host memory, so only qj_host_experts_matmul runs it");
}

}  // namespace qj::offload
