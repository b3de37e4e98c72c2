#include "runtime/offload/station.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/host/backend.hpp"
#include "runtime/library.hpp"
#include "runtime/offload/step.hpp"

namespace qj::offload {
namespace {

/// Half of it takes most of a millisecond to fill, which hides a batch's launches.
constexpr std::size_t kDefaultStagingBytes = std::size_t{64} << 20;

InContext<CUstream> new_stream(const Context& context) {
  return {cuda::driver().create_stream.get<CUstream>(CU_STREAM_NON_BLOCKING), DestroyIfAlive{&context}};
}

}  // namespace

Station::Station(std::shared_ptr<Library> its_library, std::shared_ptr<Device> its_device, CpuShare its_share,
                 std::size_t staging_bytes)
    : library(std::move(its_library)),
      device(std::move(its_device)),
      gpu(*cuda::gpu_of(*device)),
      share(its_share),
      cpu(share.is_off() ? nullptr : host::open_device_without_pool(library)),
      asked_staging_bytes(staging_bytes),
      pool(share.is_off() ? std::min(library->settings().threads, kMostFeeders) : library->settings().threads),
      copies(new_stream(context)),
      kernels(new_stream(context)) {
  for (int slot = 0; slot < kRingSlots; ++slot) {
    sent.emplace_back(context);
    sent_to_sleeper.emplace_back(context, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
  }
}

int Station::batch_experts(const Problem& problem) const {
  const std::size_t two = 2 * expert_bytes(problem);
  const std::size_t bytes = asked_staging_bytes > 0 ? asked_staging_bytes : std::max(kDefaultStagingBytes, two);
  if (bytes < two)
    throw std::invalid_argument(
        fmt::format("staging_bytes is {}, and two experts of {} need {}", bytes, describe(problem), two));
  return static_cast<int>(std::min<std::size_t>(bytes / two, problem.experts));
}

void Station::settle() {
  done.await();
  const std::shared_ptr<Balance> balance = std::move(timings.balance);
  if (!balance) return;
  const bool shared = timings.merged_rows > 0;
  if (timings.gpu_experts > 0)
    balance->record_gpu(timings.multiplied.seconds_since(timings.start), timings.gpu_experts, shared);
  if (shared) balance->record_merge(timings.merged.seconds_since(timings.merging), timings.merged_rows);
}

std::size_t Station::reserved_bytes() const {
  std::size_t bytes = 0;
  for (const Reserve* reserve :
       {&staging, &ring, &notes, &sent_notes, &batch_ids, &cpu_x, &cpu_hidden, &cpu_y, &cpu_workspace})
    bytes += reserve->size();
  return bytes;
}

void Station::clear_cpu_memory() {
  for (Reserve* reserve : {&cpu_x, &cpu_hidden, &cpu_y, &cpu_workspace}) reserve->clear();
}

void Station::drain() const noexcept {
  if (!context.is_alive()) return;
  const cuda::BesideCapture beside_capture;
  for (CUstream stream : {copies.get(), kernels.get()}) cuda::driver().synchronize_stream.attempt(stream);
}

}  // namespace qj::offload
