// What the stand-in driver's entry points share: the cards that it plays, their objects, and the rules of a call.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <sys/types.h>

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "machine/grid.hpp"
#include "machine/memory.hpp"

/// Never deleted, so that using one after its destruction is an error rather than a crash.
struct CUctx_st {
  CUdevice device;
  bool alive = true;
  unsigned long long id = ++count;  // a primary context keeps its address through a reset, but not this

  static inline unsigned long long count = 0;
};

struct CUgraph_st {
  std::vector<qj::emulation::Launch> launches;
};

struct CUstream_st {
  struct Capture {
    CUstreamCaptureMode mode;
    std::thread::id thread;
    bool invalidated = false;
    CUgraph_st graph;
  };

  CUcontext context;
  bool blocking;
  std::optional<Capture> capture;
  CUstream follows = nullptr;  // the stream whose capture an event has drawn it into, until that waits for it in turn
};

namespace qj::emulation {

inline constexpr int kUsualSharedBytes = 48 << 10;

struct Card {
  int major = 0;
  int minor = 0;
  int processors = 0;
  std::string model;
  std::size_t memory_bytes = 0;
  std::size_t free_bytes = 0;  // before this process allocates
  CUcontext primary_context = nullptr;
  int retained = 0;

  [[nodiscard]] int capability() const { return major * 10 + minor; }
  /// For a block that opts in to more than kUsualSharedBytes.
  [[nodiscard]] int most_shared_bytes() const;
};

struct Allocation {
  Allocation(CUcontext owner, std::size_t bytes);

  CUcontext context;
  GuardedMemory memory;
};

struct State {
  std::mutex mutex;
  int version = 0;
  std::vector<Card> cards;
  pid_t initialised_in = 0;  // a forked child cannot use its parent's CUDA
  std::map<CUdeviceptr, std::unique_ptr<Allocation>> allocations;
  std::set<CUstream> streams;
  /// The launches of all streams. They run only when something waits for them.
  std::deque<Launch> queue;
  CUstream last_queued_in = nullptr;
  std::optional<std::string> recorded_calls;
};

State& state();

/// Ends a call with that result.
struct Refusal {
  CUresult result;
};

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{otherwise};
}

void require_initialised();

/// Runs the body of an entry point under the driver's lock.
template <class Body>
CUresult call(const char* name, const Body& body, bool needs_init = true) try {
  const std::scoped_lock lock(state().mutex);
  if (state().recorded_calls) state().recorded_calls->append(name).push_back(' ');
  if (needs_init) require_initialised();
  body();
  return CUDA_SUCCESS;
} catch (const Refusal& refusal) {
  return refusal.result;
}

/// The calling thread's, which must exist and be alive.
CUcontext current_context();
Card& card(CUdevice device);
std::size_t free_bytes(CUdevice device);

/// For calls that may synchronize: unless the thread's capture mode allows them, refuses and invalidates captures.
void require_no_capture_forbids();
/// For work in the NULL stream, which would wait for a blocking stream that is capturing.
void use_null_stream();
/// Captures or queues it.
void submit(const Launch& launch, CUstream stream);
void run_queue();

}  // namespace qj::emulation
