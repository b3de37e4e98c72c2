#include "gpu/driver.hpp"

#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace qj::llama::cuda {
namespace {

constexpr unsigned kNonBlocking = 1;    // CU_STREAM_NON_BLOCKING
constexpr unsigned kDisableTiming = 2;  // CU_EVENT_DISABLE_TIMING
constexpr int kRelaxed = 2;             // CU_STREAM_CAPTURE_MODE_RELAXED: ggml's pools may grow during a capture
constexpr int kVirtualMemory = 102;     // CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
constexpr int kKernelNode = 0;          // CU_GRAPH_NODE_TYPE_KERNEL
constexpr int kClusterDimension = 4;    // CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION

/// A function of the driver, by the symbol that CUDA 12.0 exports.
template <class... Parameters>
class Entry {
 public:
  explicit Entry(const char* name) : name_(name) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (driver != nullptr) function_ = reinterpret_cast<decltype(function_)>(dlsym(driver, name));
    if (function_ == nullptr) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  }

  [[nodiscard]] bool succeeds(Parameters... arguments) const { return function_(arguments...) == 0; }
  void ignoring_failure(Parameters... arguments) const { function_(arguments...); }
  void operator()(Parameters... arguments) const {
    if (const int result = function_(arguments...); result != 0)
      throw std::runtime_error(std::string(name_) + " failed with CUDA error " + std::to_string(result));
  }

 private:
  int (*function_)(Parameters...) = nullptr;
  const char* name_;
};

using Captured = struct CUgraph_st*;
using Node = struct CUgraphNode_st*;

/// A CUlaunchAttributeValue.
struct alignas(64) Attribute {
  std::array<unsigned, 3> cluster{};
};

struct Driver {
  Entry<unsigned> init{"cuInit"};
  Entry<int*, int> device{"cuDeviceGet"};
  Entry<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Entry<Context*, int> retain{"cuDevicePrimaryCtxRetain"};
  Entry<Context> push{"cuCtxPushCurrent_v2"};
  Entry<Context*> pop{"cuCtxPopCurrent_v2"};
  Entry<> synchronize{"cuCtxSynchronize"};
  Entry<CUstream_st**, unsigned> create_stream{"cuStreamCreate"};
  Entry<CUstream_st*> destroy_stream{"cuStreamDestroy_v2"};
  Entry<CUevent_st**, unsigned> create_event{"cuEventCreate"};
  Entry<CUevent_st*> destroy_event{"cuEventDestroy_v2"};
  Entry<CUevent_st*, CUstream_st*> record{"cuEventRecord"};
  Entry<CUstream_st*, CUevent_st*, unsigned> wait{"cuStreamWaitEvent"};
  Entry<CUstream_st*, int> begin_capture{"cuStreamBeginCapture_v2"};
  Entry<CUstream_st*, Captured*> end_capture{"cuStreamEndCapture"};
  Entry<Captured, Node*, std::size_t*> nodes{"cuGraphGetNodes"};
  Entry<Node, int*> node_type{"cuGraphNodeGetType"};
  Entry<Node, int, Attribute*> node_attribute{"cuGraphKernelNodeGetAttribute"};
  Entry<Captured> destroy_graph{"cuGraphDestroy"};
  Entry<CUgraphExec_st**, Captured, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  Entry<CUgraphExec_st*, Captured, void*> update{"cuGraphExecUpdate_v2"};
  Entry<CUgraphExec_st*, CUstream_st*> launch{"cuGraphLaunch"};
  Entry<CUgraphExec_st*> destroy_executable{"cuGraphExecDestroy"};
};

const Driver& driver() {
  static const Driver only;
  return only;
}

template <class Handle>
std::shared_ptr<Handle> own(Handle* handle, const Entry<Handle*>& destroy) {
  return {handle, [destroy](Handle* owned) { destroy.ignoring_failure(owned); }};
}

int device_at(int ordinal) {
  int device = 0;
  driver().init(0);
  driver().device(&device, ordinal);
  return device;
}

/// Null if the capture was spoilt.
std::shared_ptr<CUgraph_st> captured_from(const Stream& stream, const std::function<void()>& queue) {
  const auto end = [&] {
    Captured graph = nullptr;
    return driver().end_capture.succeeds(stream.get(), &graph) ? own(graph, driver().destroy_graph) : nullptr;
  };
  driver().begin_capture(stream.get(), kRelaxed);
  try {
    queue();
  } catch (...) {
    end();
    throw;
  }
  return end();
}

Graph::Clusters clusters_of(Captured graph) {
  std::size_t count = 0;
  driver().nodes(graph, nullptr, &count);
  std::vector<Node> nodes(count);
  driver().nodes(graph, nodes.data(), &count);
  Graph::Clusters clusters;
  for (Node node : nodes) {
    int type = 0;
    Attribute attribute;
    driver().node_type(node, &type);
    // Cards before Hopper have no clusters to ask about.
    if (type == kKernelNode) driver().node_attribute.ignoring_failure(node, kClusterDimension, &attribute);
    clusters.push_back(attribute.cluster);
  }
  return clusters;
}

}  // namespace

Context primary_context(int ordinal) {
  Context context = nullptr;
  driver().retain(&context, device_at(ordinal));
  return context;
}

bool has_virtual_memory(int ordinal) {
  int has = 0;
  driver().device_attribute(&has, kVirtualMemory, device_at(ordinal));
  return has != 0;
}

Current::Current(Context context) { driver().push(context); }

Current::~Current() {
  Context context = nullptr;
  driver().pop.ignoring_failure(&context);
}

void synchronize_context() { driver().synchronize(); }

Stream make_stream() {
  CUstream_st* stream = nullptr;
  driver().create_stream(&stream, kNonBlocking);
  return own(stream, driver().destroy_stream);
}

Event make_event() {
  CUevent_st* event = nullptr;
  driver().create_event(&event, kDisableTiming);
  return own(event, driver().destroy_event);
}

void record(const Event& event, const Stream& stream) { driver().record(event.get(), stream.get()); }

void wait(const Stream& stream, const Event& event) { driver().wait(stream.get(), event.get(), 0); }

bool Graph::capture(const Stream& stream, const std::function<void()>& queue) {
  const std::shared_ptr<CUgraph_st> graph = captured_from(stream, queue);
  Captured captured = graph.get();
  if (captured == nullptr) return false;
  // Updating is much cheaper than instantiating. But it silently keeps the old sizes of clusters, which cuBLAS varies.
  const Clusters before = std::exchange(clusters_, clusters_of(captured));
  if (before != clusters_) executable_.reset();
  std::array<void*, 3> why_not{};  // a CUgraphExecUpdateResultInfo
  if (executable_ && driver().update.succeeds(executable_.get(), captured, why_not.data())) return true;
  executable_.reset();
  CUgraphExec_st* executable = nullptr;
  if (!driver().instantiate.succeeds(&executable, captured, 0)) return false;
  executable_ = own(executable, driver().destroy_executable);
  return true;
}

void Graph::launch(const Stream& stream) const { driver().launch(executable_.get(), stream.get()); }

}  // namespace qj::llama::cuda
