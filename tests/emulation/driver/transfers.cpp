#include "driver/transfers.hpp"

#include <cstdint>
#include <cstring>
#include <utility>
#include <variant>

namespace qj::emulation {
namespace {

struct Copy {
  void* to;
  const void* from;
  std::size_t bytes;
};
struct Record {
  std::shared_ptr<Mark> mark;
};
struct Wait {
  std::shared_ptr<Mark> mark;
};
using Launches = std::deque<Launch>;  // that follow one another, and so may overlap
using Step = std::variant<Copy, Record, Wait, Launches>;

// Exit handlers may still call.
auto& deferred = *new std::map<CUstream, std::deque<Step>>;
auto& pinned = *new std::map<CUdeviceptr, std::unique_ptr<Allocation>>;

auto& registered = *new std::map<CUdeviceptr, std::size_t>;
std::size_t largest_pinned = SIZE_MAX;

CUstream named(CUstream stream) { return stream == CU_STREAM_LEGACY ? nullptr : stream; }

/// Memory that the driver knows. All is 0 for any other.
struct Range {
  unsigned type = 0;
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
};

Range range_of(CUdeviceptr address) {
  Range found;
  const auto search = [&](CUmemorytype type, const auto& all, const auto& bytes_of) {
    const auto after = all.upper_bound(address);
    if (after == all.begin()) return;
    const auto& [start, entry] = *std::prev(after);
    if (address - start < bytes_of(entry)) found = {type, start, bytes_of(entry)};
  };
  const auto allocated = [](const std::unique_ptr<Allocation>& allocation) { return allocation->memory.size(); };
  search(CU_MEMORYTYPE_DEVICE, state().allocations, allocated);
  search(CU_MEMORYTYPE_HOST, pinned, allocated);
  search(CU_MEMORYTYPE_HOST, registered, [](std::size_t bytes) { return bytes; });
  return found;
}

void spoil_destinations() {
  for (const auto& [stream, steps] : deferred)
    for (const Step& step : steps) {
      const Wait* const wait = std::get_if<Wait>(&step);
      if (std::holds_alternative<Launches>(step) || (wait != nullptr && !wait->mark->reached)) break;
      if (const Copy* const copy = std::get_if<Copy>(&step)) std::memset(copy->to, kGarbage, copy->bytes);
    }
}

void reach(const Mark& mark);

void take_step(std::deque<Step>& steps) {
  if (const Wait* const wait = std::get_if<Wait>(&steps.front())) reach(*wait->mark);
  if (const Copy* const copy = std::get_if<Copy>(&steps.front())) std::memcpy(copy->to, copy->from, copy->bytes);
  if (const Record* const record = std::get_if<Record>(&steps.front()))
    record->mark->reached = std::chrono::steady_clock::now();
  if (const Launches* const launches = std::get_if<Launches>(&steps.front())) {
    spoil_destinations();
    run(*launches);
  }
  steps.pop_front();
}

void reach(const Mark& mark) {
  while (!mark.reached) take_step(deferred.at(mark.stream));
}

void empty(std::deque<Step>& steps) {
  if (!steps.empty()) run_queue();
  while (!steps.empty()) take_step(steps);
}

/// The NULL stream and blocking ones wait for each other.
std::deque<Step>& steps_of(CUstream stream) {
  stream = named(stream);
  for (auto& [other, steps] : deferred)
    if (stream == nullptr ? other != nullptr && !steps.empty() && other->blocking
                          : other == nullptr && stream->blocking)
      empty(steps);
  return deferred[stream];
}

void add(CUstream stream, Step step) {
  if (named(stream) == nullptr) {
    use_null_stream();
  } else {
    require(state().streams.contains(stream) && stream->context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    require(!stream->capture && stream->follows == nullptr, CUDA_ERROR_NOT_SUPPORTED);
  }
  steps_of(stream).push_back(std::move(step));
}

}  // namespace

bool defer(const Launch& launch, CUstream stream) {
  std::deque<Step>& steps = steps_of(stream);
  if (steps.empty()) return false;
  if (!std::holds_alternative<Launches>(steps.back())) steps.emplace_back(Launches{});
  auto& launches = std::get<Launches>(steps.back());
  launches.push_back(launch);
  launches.front().overlaps_previous = false;
  return true;
}

bool defer(const std::shared_ptr<Mark>& mark) {
  mark->stream = named(mark->stream);
  std::deque<Step>& steps = steps_of(mark->stream);
  if (!steps.empty()) steps.emplace_back(Record{mark});
  return !steps.empty();
}

void finish(CUstream stream) {
  run_queue();
  empty(steps_of(stream));
}

void finish_deferred(CUstream stream) { empty(deferred[stream]); }

void finish_all() {
  run_queue();
  for (auto& [stream, steps] : deferred) empty(steps);
}

void free_pinned_of(CUcontext context) {
  std::erase_if(pinned, [&](const auto& entry) { return entry.second->context == context; });
}

}  // namespace qj::emulation

using namespace qj::emulation;

/// For tests: larger allocations of pinned memory are to run out of it.
extern "C" [[gnu::visibility("default")]] void qj_emulation_limit_pinned(std::size_t bytes) {
  const std::scoped_lock lock(state().mutex);
  largest_pinned = bytes;
}

/// A real driver takes pageable memory too, but slowly and not asynchronously.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream) {
  return call(__func__, [&] {
    for (const CUdeviceptr first : {dst, src}) {
      const Range range = range_of(first);
      require(first + ByteCount <= range.start + range.bytes);
    }
    add(hStream, Copy{reinterpret_cast<void*>(dst), reinterpret_cast<const void*>(src), ByteCount});
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned) {
  return call(__func__, [&] {
    if (!hEvent->latest) return;
    // A captured graph is one chain of launches, which the streams in it take turns to extend.
    if (auto* const origin = hEvent->latest->captured_by) {
      require(origin->capture.has_value());
      if (hStream == origin)
        hEvent->latest->stream->follows = nullptr;
      else
        hStream->follows = origin;
      return;
    }
    add(hStream, Wait{hEvent->latest});
  });
}

CUresult cuEventSynchronize(CUevent hEvent) {
  return call(__func__, [&] {
    require_no_capture_forbids();
    if (!hEvent->latest) return;
    run_queue();
    reach(*hEvent->latest);
  });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&] {
    for (CUstream stream : state().streams)
      require(stream->context != current_context() || !stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    finish_all();
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return call(__func__, [&] {
    const bool is_null = named(hStream) == nullptr;
    for (CUstream stream : state().streams)
      require(!is_null || !stream->capture || !stream->blocking, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    require(is_null || state().streams.contains(hStream), CUDA_ERROR_INVALID_HANDLE);
    const bool is_active = !is_null && (hStream->capture || hStream->follows != nullptr);
    *captureStatus = is_active ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned) {
  return call(__func__, [&] {
    require_no_capture_forbids();
    require(bytesize <= largest_pinned, CUDA_ERROR_OUT_OF_MEMORY);
    auto allocation = std::make_unique<Allocation>(current_context(), bytesize);
    *pp = allocation->memory.data();
    pinned.emplace(reinterpret_cast<CUdeviceptr>(*pp), std::move(allocation));
  });
}

CUresult cuMemFreeHost(void* p) {
  return call(__func__, [&] {
    current_context();
    require_no_capture_forbids();
    finish_all();
    require(pinned.erase(reinterpret_cast<CUdeviceptr>(p)) == 1);
  });
}

/// It stays so until the process ends.
CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned) {
  return call(__func__, [&] {
    current_context();
    registered.emplace(reinterpret_cast<CUdeviceptr>(p), bytesize);
  });
}

// NOLINTNEXTLINE(readability-non-const-parameter): cuda.h declares it so.
CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes, void** data, CUdeviceptr ptr) {
  return call(__func__, [&] {
    const Range range = range_of(ptr);
    for (unsigned i = 0; i < numAttributes; ++i) {
      switch (attributes[i]) {
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *static_cast<unsigned*>(data[i]) = range.type; break;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *static_cast<CUdeviceptr*>(data[i]) = range.start; break;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *static_cast<std::size_t*>(data[i]) = range.bytes; break;
        default: throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
      }
    }
  });
}
