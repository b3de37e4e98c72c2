#include "runtime/offload/matmul.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "codegen/cuda/offload.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::offload {
namespace {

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
  // Not even pinned memory will do, since kernels share it through atomics.
  if (args.workspace_bytes > 0 && space_of(args.workspace) != Space::gpu)
    throw std::invalid_argument("workspace is in the host's memory, and must be in the GPU's");
}

/// Of the exception that is being handled.
bool is_lack_of_memory() {
  try {
    throw;
  } catch (const Error& error) {
    return error.status() == QJ_OUT_OF_MEMORY;
  } catch (const std::bad_alloc&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

class Matmul::Call {
 public:
  /// The stream's earlier work must be done.
  Call(const Matmul& matmul, Steps steps, CUstream stream) : matmul_(matmul), steps_(steps), stream_(stream) {}

  /// `line` gets the trace, if that is on.
  qj_host_experts_report run(std::string& line) {
    const Decision decision = decide();
    const std::span cpu_experts = census_.order().first(decision.cpu_experts);
    std::vector<int> gpu_experts(census_.order().begin() + decision.cpu_experts, census_.order().end());
    std::ranges::sort(gpu_experts);
    const qj_host_experts_report report{.size = 0,
                                        .routed_experts = census_.routed(),
                                        .cpu_experts = decision.cpu_experts,
                                        .cpu_slots = census_.slots_of_first(decision.cpu_experts),
                                        .copied_bytes = gpu_experts.size() * bytes_of_expert(),
                                        .pinned = pinned_ ? 1 : 0};
    if (station_.library->settings().trace) line = trace(decision, report);
    try {
      multiply(gpu_experts, cpu_experts);
      return report;
    } catch (...) {
      station_.drain();
      if (!balance_ || cpu_experts.empty() || has_begun_ || !is_lack_of_memory()) throw;
    }
    balance_->record_lack_of_memory();
    station_.clear_cpu_memory();
    return Call(matmul_, steps_, stream_).run(line);  // afresh, since the CPU's part has changed the routes
  }

 private:
  [[nodiscard]] std::size_t bytes_of_expert() const {
    std::size_t bytes = 0;
    for (const Step& step : steps_) bytes += expert_bytes(step.code.problem);
    return bytes;
  }

  [[nodiscard]] bool are_weights_pinned() const {
    for (const auto& [code, args] : steps_)
      for (const auto& [first, bytes] : sources_of(code.problem, args))
        if (!is_pinned(first, problem_.experts * bytes)) return false;
    return true;
  }

  [[nodiscard]] Routes read_routes() const {
    station_.settle();
    const std::size_t slots = args_.tokens * problem_.top_k;
    auto* const ids = reinterpret_cast<std::int32_t*>(station_.routes.about(slots * (sizeof(int) + sizeof(float))));
    const std::span weights(reinterpret_cast<float*>(ids + slots), problem_.combine && station_.cpu ? slots : 0);
    auto* const copies = station_.copies.get();
    queue_copy(ids, args_.ids, slots * sizeof(int), copies);
    if (!weights.empty()) queue_copy(weights.data(), args_.slot_weights, weights.size_bytes(), copies);
    cuda::driver().synchronize_stream(copies);
    return {{ids, slots}, weights};
  }

  Decision decide() {
    const CpuShare& share = station_.share;
    if (share.is_off()) return {0, "the share is off"};
    if (is_pool_busy_) return {0, "the pool is busy"};
    if (!share.automatic)
      return {static_cast<int>(std::lround(share.fraction * census_.routed())), "the share is fixed"};
    if (census_.routed() == 0) return {0, "there are none"};
    const auto octave = static_cast<int>(std::bit_width<std::uint64_t>(args_.tokens));
    const bool per_slot = (steps_.front().args.flags & QJ_INPUT_PER_SLOT) != 0;
    const auto balance_of = [&](int bits) -> const std::shared_ptr<Balance>& {
      std::shared_ptr<Balance>& kept = matmul_.balances_[{pinned_, per_slot, bytes_of_expert(), bits}];
      if (!kept) kept = std::make_shared<Balance>();
      return kept;
    };
    int smaller = octave - 1;
    while (smaller > 0 && !balance_of(smaller)->has_rates_to_lend()) --smaller;
    balance_ = balance_of(octave);
    return balance_->decide(census_, problem_.combine ? problem_.top_k : 1,
                            smaller > 0 ? balance_of(smaller).get() : nullptr);
  }

  /// They leave half of the threads to a share, and three quarters to a program that is busy.
  [[nodiscard]] int feeders(bool shares) const {
    const int threads = station_.library->settings().threads;
    return pinned_ ? 1 : std::clamp(is_pool_busy_ ? threads / 4 : shares ? threads / 2 : threads, 1, kMostFeeders);
  }

  [[nodiscard]] std::string trace(const Decision& decision, const qj_host_experts_report& report) const {
    const std::string memory = pinned_
                                   ? "pinned memory"
                                   : fmt::format("pageable memory, with {} of {} threads filling the ring",
                                                 feeders(report.cpu_experts > 0), station_.library->settings().threads);
    const std::string expected = decision.seconds > 0
                                     ? fmt::format(" (expecting {:.0f} us, or {:.0f} with none)",
                                                   decision.seconds * 1e6, decision.seconds_alone * 1e6)
                                     : "";
    std::vector<std::string> problems;
    std::vector<std::string> plans;
    for (const Step& step : steps_) {
      problems.push_back(describe(step.code.problem));
      plans.push_back(fmt::format("{} at a time: {}", step.code.batch_experts, step.code.batch->plan(args_.tokens)));
    }
    return fmt::format(
        "{}: {} tokens={}, the CPU takes {} of {} experts and {} of {} slots, since {}{}; the rest are {} bytes of {}, "
        "copied {}",
        station_.gpu.info().name, fmt::join(problems, ", then "), args_.tokens, report.cpu_experts,
        report.routed_experts, report.cpu_slots, census_.slots_of_first(census_.routed()), decision.reason, expected,
        report.copied_bytes, memory, fmt::join(plans, "; then "));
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
    if (!cpu_experts.empty()) cpu.emplace(station_, steps_, routes_, cpu_experts);
    const GpuPart gpu(station_, steps_, routes_, gpu_experts, cpu ? &*cpu : nullptr);
    Feed feed(station_, steps_, pinned_, gpu_experts, [&](const Batch& batch) {
      gpu.multiply(batch);
      if (batch.step + 1 == steps_.size() && batch.first + batch.count == std::ssize(gpu_experts))
        mark(timings.multiplied);
    });
    has_begun_ = true;
    if (cpu) gpu.gather();
    if (gpu_experts.empty()) gpu.blank(steps_.size() - 1);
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
    const int feeding = feeders(cpu != nullptr);
    const int members = cpu != nullptr ? station_.pool.threads() : feeding;
    if (members > 1) station_.pool.start();
    Crew crew(is_pool_busy_);
    crew.run(station_.gpu, station_.pool, members, [&](int member) {
      if (member < feeding) feed.work(crew, member);
      if (cpu != nullptr) cpu->work(crew);
    });
  }

  const Matmul& matmul_;
  Steps steps_;
  CUstream stream_;
  Station& station_ = *matmul_.station_;
  // Of the last step. All have the same experts, tokens and ids.
  const Problem& problem_ = steps_.back().code.problem;
  const qj_matmul_args& args_ = steps_.back().args;
  bool pinned_ = are_weights_pinned();
  bool is_pool_busy_ = station_.library->is_pool_busy();
  Routes routes_ = read_routes();
  Census census_{routes_.ids, problem_.experts};
  std::shared_ptr<Balance> balance_;  // if auto decided
  bool has_begun_ = false;            // to change y
};

std::vector<std::unique_ptr<Kernel>> Matmul::prepare(const std::shared_ptr<Station>& station,
                                                     std::span<const Request> requests) {
  std::vector<Code> codes;
  std::vector<Request> for_gpu;
  std::vector<Request> for_cpu;
  std::vector<cuda::Program> helpers;
  for (Request request : requests) {
    const Problem problem = request.problem;
    if (const std::string_view reason = cuda::why_not_offloaded(problem); !reason.empty())
      throw Error(QJ_UNSUPPORTED,
                  fmt::format("{} cannot have its experts in host memory: {}", describe(problem), reason));
    const std::vector<cuda::Program> own = cuda::offload_programs(problem);
    helpers.insert(helpers.end(), own.begin(), own.end());
    codes.push_back({problem, station->batch_experts(problem), {}, std::vector<cuda::Function>(own.size()), {}, {}});
    for_gpu.emplace_back(request).problem = cuda::batch_problem(problem);
    request.plan.clear();
    request.problem.output = FloatType::f32;
    for_cpu.push_back(request);
    for_cpu.emplace_back(request).problem.input = FloatType::f32;
  }
  std::vector<std::unique_ptr<Kernel>> on_gpu = station->device->prepare(for_gpu);
  const std::vector<cuda::Function> loaded = station->gpu.load(helpers);
  std::vector<std::unique_ptr<Kernel>> on_cpu(for_cpu.size());
  if (station->cpu) on_cpu = station->cpu->prepare(for_cpu);

  std::vector<std::unique_ptr<Kernel>> kernels;
  std::size_t staging_bytes = 0;
  auto next = loaded.begin();
  for (std::size_t i = 0; i < codes.size(); ++i) {
    Code& code = codes[i];
    code.batch = std::move(on_gpu[i]);
    code.cpu = std::move(on_cpu[2 * i]);
    code.cpu_second = std::move(on_cpu[2 * i + 1]);
    for (cuda::Function& helper : code.helpers) helper = *next++;
    staging_bytes = std::max(staging_bytes, 2 * code.batch_bytes());
    kernels.push_back(std::make_unique<Matmul>(station, std::move(code)));
  }
  // Now, so that a card which lacks the room says so before a prompt comes.
  const std::scoped_lock lock(station->turn);
  station->drain();
  static_cast<void>(station->staging.at_least(staging_bytes));
  return kernels;
}

qj_host_experts_report Matmul::run(Steps steps, CUstream stream) const {
  const cuda::ContextScope scope = station_->gpu.enter();
  const cuda::BesideCapture beside_capture;
  require_not_capturing(stream);
  for (const Step& step : steps) require_right_spaces(step.args);
  // Other calls wait neither for this stream nor for the log's callback.
  cuda::driver().synchronize_stream(stream);
  std::string line;
  std::unique_lock lock(station_->turn);
  const qj_host_experts_report report = Call(*this, steps, stream).run(line);
  lock.unlock();
  if (!line.empty()) station_->library->log().trace(line);
  return report;
}

void Matmul::refuse() {
  throw std::invalid_argument("this kernel's experts are in host memory, so only qj_host_experts_matmul runs it");
}

}  // namespace qj::offload
