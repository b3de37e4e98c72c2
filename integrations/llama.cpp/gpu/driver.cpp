#include "gpu/driver.hpp"

#include <dlfcn.h>

#include <array>
#include <stdexcept>
#include <string>

namespace qj::llama::cuda {
namespace {

constexpr unsigned kNonBlocking = 1;    // CU_STREAM_NON_BLOCKING
constexpr unsigned kDisableTiming = 2;  // CU_EVENT_DISABLE_TIMING
constexpr int kRelaxed = 2;             // CU_STREAM_CAPTURE_MODE_RELAXED: ggml's pools may grow during a capture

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

struct Driver {
  Entry<unsigned> init{"cuInit"};
  Entry<int*, int> device{"cuDeviceGet"};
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

}  // namespace

Context primary_context(int ordinal) {
  int device = 0;
  Context context = nullptr;
  driver().init(0);
  driver().device(&device, ordinal);
  driver().retain(&context, device);
  return context;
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

void Graph::begin_capture(const Stream& stream) { driver().begin_capture(stream.get(), kRelaxed); }

bool Graph::end_capture(const Stream& stream) {
  Captured captured = nullptr;
  if (!driver().end_capture.succeeds(stream.get(), &captured)) return false;
  const auto graph = own(captured, driver().destroy_graph);
  // Updating is much cheaper than instantiating, and works when only sizes and addresses have changed.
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
