// The stand-in driver's streams, captures, graphs and events.
#include <chrono>
#include <utility>

#include "driver/transfers.hpp"

struct CUgraphExec_st {
  CUgraph_st graph;
};

namespace qj::emulation {
namespace {

constexpr std::size_t kLongestQueue = 256;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool is_null(CUstream stream) { return stream == nullptr || stream == CU_STREAM_LEGACY; }

CUstream_st& existing(CUstream stream) {
  require(state().streams.contains(stream), CUDA_ERROR_INVALID_HANDLE);
  return *stream;
}

/// The stream that began the capture which it is part of, or null.
CUstream origin_of(CUstream stream) {
  if (is_null(stream)) return nullptr;
  return existing(stream).capture ? stream : stream->follows;
}

template <class Predicate>
void invalidate_captures(CUresult result, const Predicate& conflicts) {
  bool any = false;
  for (CUstream stream : state().streams)
    if (stream->capture && conflicts(*stream)) any = stream->capture->invalidated = true;
  require(!any, result);
}

void wait_for(CUstream stream) {
  if (is_null(stream))
    use_null_stream();
  else
    existing(stream);
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                      [&](const CUstream_st& each) { return &each == origin_of(stream); });
  finish(stream);
}

}  // namespace

void require_no_capture_forbids() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const CUstream_st& stream) {
    if (stream.capture->thread == std::this_thread::get_id())
      return stream.capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return stream.capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

void use_null_stream() {
  auto* const context = current_context();
  invalidate_captures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                      [&](const CUstream_st& stream) { return stream.blocking && stream.context == context; });
}

void submit(const Launch& launch, CUstream stream) {
  if (is_null(stream)) {
    use_null_stream();
  } else {
    require(existing(stream).context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    if (auto* const origin = origin_of(stream)) {
      auto& capture = origin->capture;
      require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
      capture->graph.launches.push_back(launch);
      capture->graph.launches.front().overlaps_previous = false;
      return;
    }
  }
  if (defer(launch, stream)) return;
  state().queue.push_back(launch);
  if (std::exchange(state().last_queued_in, stream) != stream) state().queue.back().overlaps_previous = false;
  if (state().queue.size() == kLongestQueue) run_queue();
}

void run_queue() { run(std::exchange(state().queue, {})); }

}  // namespace qj::emulation

using namespace qj::emulation;

CUresult cuStreamCreate(CUstream* phStream, unsigned Flags) {
  return call(__func__, [&] {
    *phStream = new CUstream_st{current_context(), (Flags & CU_STREAM_NON_BLOCKING) == 0, {}};
    state().streams.insert(*phStream);
  });
}

CUresult cuStreamDestroy(CUstream hStream) {
  return call(__func__, [&] {
    finish_deferred(&existing(hStream));
    state().streams.erase(hStream);
    delete hStream;
  });
}

CUresult cuStreamSynchronize(CUstream hStream) {
  return call(__func__, [&] {
    require_no_capture_forbids();
    wait_for(hStream);
  });
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  return call(__func__, [&] {
    require(!is_null(hStream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(origin_of(hStream) == nullptr, CUDA_ERROR_ILLEGAL_STATE);
    hStream->capture = {mode, std::this_thread::get_id(), false, {}};
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return call(__func__, [&] {
    *phGraph = nullptr;
    require(existing(hStream).capture.has_value(), CUDA_ERROR_ILLEGAL_STATE);
    const CUstream_st::Capture capture = *std::exchange(hStream->capture, std::nullopt);
    bool all_joined = true;
    for (CUstream other : state().streams)
      if (other->follows == hStream) all_joined = std::exchange(other->follows, nullptr) == nullptr;
    require(!capture.invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    require(all_joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    *phGraph = new CUgraph_st(capture.graph);
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(*mode, thread_mode); });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* phGraphExec, CUgraph hGraph, unsigned long long) {
  return call(__func__, [&] {
    require(hGraph != nullptr);
    *phGraphExec = new CUgraphExec_st{*hGraph};
  });
}

CUresult cuGraphExecUpdate(CUgraphExec hGraphExec, CUgraph hGraph, CUgraphExecUpdateResultInfo* resultInfo) {
  return call(__func__, [&] {
    *resultInfo = {};
    require(hGraphExec->graph.launches.size() == hGraph->launches.size(), CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE);
    // An H100's driver (590) keeps the old sizes of clusters, and reports success.
    for (std::size_t i = 0; i < hGraph->launches.size(); ++i) {
      Launch& launch = hGraphExec->graph.launches[i];
      launch.cluster_blocks = std::exchange(launch, hGraph->launches[i]).cluster_blocks;
    }
  });
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode* nodes, size_t* numNodes) {
  return call(__func__, [&] {
    require(hGraph != nullptr && (nodes == nullptr || *numNodes == hGraph->launches.size()));
    *numNodes = hGraph->launches.size();
    if (nodes != nullptr)
      for (Launch& launch : hGraph->launches) *nodes++ = reinterpret_cast<CUgraphNode>(&launch);
  });
}

CUresult cuGraphNodeGetType(CUgraphNode, CUgraphNodeType* type) {
  return call(__func__, [&] { *type = CU_GRAPH_NODE_TYPE_KERNEL; });
}

CUresult cuGraphKernelNodeGetAttribute(CUgraphNode hNode, CUkernelNodeAttrID attr, CUkernelNodeAttrValue* value_out) {
  return call(__func__, [&] {
    require(attr == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CUDA_ERROR_NOT_SUPPORTED);
    *value_out = {};
    value_out->clusterDim = {static_cast<unsigned>(reinterpret_cast<const Launch*>(hNode)->cluster_blocks), 1, 1};
  });
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  return call(__func__, [&] {
    for (const Launch& launch : hGraphExec->graph.launches) {
      require(launch.blocks % launch.cluster_blocks == 0, CUDA_ERROR_INVALID_CLUSTER_SIZE);
      submit(launch, hStream);
    }
  });
}

/// Launches one cluster that does nothing.
extern "C" [[gnu::visibility("default")]] CUresult qj_emulation_launch_cluster(CUstream stream, int blocks) {
  static constexpr KernelImage kIdle{"idle", 0, 0, [](const void*) {}};
  return call(__func__,
              [&] { submit({.kernel = &kIdle, .blocks = blocks, .cluster_blocks = blocks, .threads = 1}, stream); });
}

/// As a kernel of one thread, which the stand-in cuBLAS does its work in.
CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  using Work = std::pair<CUhostFn, void*>;
  static constexpr KernelImage kCaller{"host_function", 0, sizeof(Work), [](const void* argument) {
                                         const auto& [function, data] = *static_cast<const Work*>(argument);
                                         function(data);
                                       }};
  return call(__func__, [&] {
    Launch launch{.kernel = &kCaller, .blocks = 1, .threads = 1};
    new (launch.argument.data()) Work{fn, userData};
    submit(launch, hStream);
  });
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  return call(__func__, [&] { delete hGraph; });
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
  return call(__func__, [&] { delete hGraphExec; });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned Flags) {
  return call(__func__, [&] {
    current_context();
    *phEvent = new CUevent_st{(Flags & CU_EVENT_DISABLE_TIMING) == 0, nullptr};
  });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return call(__func__, [&] { delete hEvent; });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  return call(__func__, [&] {
    hEvent->latest = std::make_shared<Mark>(Mark{hStream, {}, origin_of(hStream)});
    if (hEvent->latest->captured_by != nullptr || defer(hEvent->latest)) return;
    wait_for(hStream);
    hEvent->latest->reached = std::chrono::steady_clock::now();
  });
}

#undef cuEventElapsedTime  // the library asks for the symbol that every driver has
extern "C" [[gnu::visibility("default")]] CUresult cuEventElapsedTime(float* pMilliseconds, CUevent hStart,
                                                                      CUevent hEnd) {
  return call(__func__, [&] {
    require(hStart->latest && hEnd->latest && hStart->timed && hEnd->timed, CUDA_ERROR_INVALID_HANDLE);
    require(hStart->latest->reached && hEnd->latest->reached, CUDA_ERROR_NOT_READY);
    *pMilliseconds =
        std::chrono::duration<float, std::milli>(*hEnd->latest->reached - *hStart->latest->reached).count();
  });
}
