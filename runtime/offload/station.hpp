// What all of a GPU's matmuls on host-resident experts share. One call has it at a time.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/host/thread_pool.hpp"
#include "runtime/offload/balance.hpp"
#include "runtime/offload/memory.hpp"

namespace qj::offload {

/// A thread copies as little as 4 GB/s on a server, so it takes this many to near the fastest link's speed.
inline constexpr int kMostFeeders = 12;
/// Each fills one slot of the ring while its other one is being sent.
inline constexpr int kSlotsPerFeeder = 2;
inline constexpr int kRingSlots = kSlotsPerFeeder * kMostFeeders;
/// Long enough for a copy to run near the link's speed, and short enough for the first to start soon.
inline constexpr std::size_t kRingSlotBytes = std::size_t{1} << 20;

class Event {
 public:
  /// The context must be current.
  explicit Event(const Context& context, unsigned flags = CU_EVENT_DISABLE_TIMING)
      : event_(cuda::driver().create_event.get<CUevent>(flags), {&context}) {}

  void record(CUstream stream) const { cuda::driver().record_event(event_.get(), stream); }
  /// These two wait for its latest record, if it has one.
  void hold(CUstream stream) const { cuda::driver().await_event(stream, event_.get(), 0); }
  void await() const { cuda::driver().synchronize_event(event_.get()); }
  [[nodiscard]] double seconds_since(const Event& start) const {
    return cuda::driver().elapsed_milliseconds.get<float>(start.event_.get(), event_.get()) * 1e-3;
  }

 private:
  InContext<CUevent> event_;
};

/// What a call leaves for the next one to read, since the GPU is still at work when it returns.
struct Timings {
  explicit Timings(const Context& context)
      : start(context, CU_EVENT_DEFAULT),
        multiplied(context, CU_EVENT_DEFAULT),
        merging(context, CU_EVENT_DEFAULT),
        merged(context, CU_EVENT_DEFAULT) {}

  Event start, multiplied;
  Event merging, merged;
  std::shared_ptr<Balance> balance;  // null if there is nothing to read
  int gpu_experts = 0;
  std::int64_t merged_rows = 0;
};

struct Station {
  /// The GPU's context must be current. With `staging_bytes` of 0, staging has its default size.
  Station(std::shared_ptr<Library> its_library, std::shared_ptr<Device> its_device, CpuShare its_share,
          std::size_t staging_bytes);
  Station(const Station&) = delete;
  Station& operator=(const Station&) = delete;
  ~Station() { drain(); }

  /// How many experts a batch holds. Throws if the staging buffer is too small.
  [[nodiscard]] int batch_experts(const Problem& problem) const;
  /// Waits until the previous call is done with everything here, and reads its timings.
  void settle();
  /// Changes whenever a call allocates, after which its times say nothing of the next one's.
  [[nodiscard]] std::size_t reserved_bytes() const;
  /// Gives back the memory that only a share needs. Nothing may be using it.
  void clear_cpu_memory();
  /// After a failure, so that nothing uses the caller's memory any longer.
  void drain() const noexcept;

  std::shared_ptr<Library> library;
  std::shared_ptr<Device> device;
  const cuda::Gpu& gpu;
  Context context{gpu};
  CpuShare share;
  std::shared_ptr<Device> cpu;  // null if the share is off
  std::size_t asked_staging_bytes;

  std::mutex turn;
  // It is not the CPU device's pool, which would be lost to the program while the ring is being filled.
  host::ThreadPool pool;
  // The caller's stream is not used for these, since any thread may queue in them.
  InContext<CUstream> copies, kernels;

  Reserve staging{context, Space::gpu};  // two batches
  Reserve ring{context, Space::pinned};
  Reserve routes{context, Space::pinned};   // the ids and slot weights
  Reserve notes{context, Space::pinned};    // the lists that kernels need,
  Reserve sent_notes{context, Space::gpu};  // and where they read them
  Reserve batch_ids{context, Space::gpu};
  Reserve cpu_x{context, Space::pinned};
  Reserve cpu_hidden{context, Space::pageable};  // between a block's matmuls
  Reserve cpu_y{context, Space::pinned};
  Reserve cpu_workspace{context, Space::pageable};

  Event landed{context}, gathered{context}, done{context};
  std::array<Event, 2> consumed{Event(context), Event(context)};
  // For each slot of the ring. A thread spins as it waits for one of the first, and sleeps for one of the second.
  std::vector<Event> sent, sent_to_sleeper;
  Timings timings{context};
};

}  // namespace qj::offload
