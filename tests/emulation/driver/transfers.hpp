// Work that waits on other streams: asynchronous copies, events, and the launches that follow them.
//
// It runs only when the host waits for it, or for work that does. A copy reads its source then, but spoils its
// destination as soon as nothing holds it back. So a missing wait on either side of a copy gives a wrong result.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "driver/state.hpp"

namespace qj::emulation {

/// One record of an event.
struct Mark {
  CUstream stream;
  std::optional<std::chrono::steady_clock::time_point> reached;
  CUstream captured_by = nullptr;
};

/// Each keeps its work for later and returns true, if the stream has such work already.
bool defer(const Launch& launch, CUstream stream);
bool defer(const std::shared_ptr<Mark>& mark);

/// Runs the queue of launches, then the stream's deferred work, and all that this waits for.
void finish(CUstream stream);
void finish_all();
/// Runs nothing if the stream has no deferred work.
void finish_deferred(CUstream stream);

void free_pinned_of(CUcontext context);

}  // namespace qj::emulation

struct CUevent_st {
  bool timed;
  std::shared_ptr<qj::emulation::Mark> latest;
};
