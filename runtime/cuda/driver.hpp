// The CUDA driver, opened at first use: its entry points, and its failures as exceptions.
#pragma once

#include <cuda.h>

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>

#include "platform/shared_library.hpp"

namespace qj::cuda {

/// Throws an Error with the call's name and the driver's words. Lack of memory is told of the current context's GPU.
[[noreturn]] void fail(const char* call, CUresult result);
/// Throws QJ_OUT_OF_MEMORY, saying what to do. `need` is like "a buffer needs 20 MiB".
[[noreturn]] void fail_for_memory(CUdevice device, std::string_view need);
/// "20 MiB", rounded up.
std::string mebibytes(std::size_t bytes);

/// A driver function that throws if it fails.
template <class Signature>
class Entry;

template <class... Parameters>
class Entry<CUresult(Parameters...)> {
 public:
  Entry(const platform::SharedLibrary& file, const char* name)
      : function_(file.function<CUresult(Parameters...)>(name)), name_(name) {}

  void operator()(Parameters... arguments) const {
    if (const CUresult result = function_(arguments...); result != CUDA_SUCCESS) fail(name_, result);
  }
  /// For a function whose first parameter receives its result.
  template <class Result, class... Rest>
  [[nodiscard]] Result get(Rest... arguments) const {
    Result result{};
    (*this)(&result, arguments...);
    return result;
  }
  /// If `device` runs out of memory, this tells the user of the `need`.
  void needing(CUdevice device, std::string_view need, Parameters... arguments) const {
    const CUresult result = function_(arguments...);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) fail_for_memory(device, need);
    if (result != CUDA_SUCCESS) fail(name_, result);
  }
  /// For cleaning up, where the context or the driver may be gone already.
  CUresult attempt(Parameters... arguments) const noexcept { return function_(arguments...); }

 private:
  CUresult (*function_)(Parameters...);
  const char* name_;
};

/// Symbols are spelled as CUDA 12.0 exports them, since newer headers rename some to what older drivers lack.
struct Driver {
  platform::SharedLibrary file;

  Entry<decltype(cuInit)> init{file, "cuInit"};
  Entry<decltype(cuGetErrorName)> error_name{file, "cuGetErrorName"};
  Entry<decltype(cuGetErrorString)> error_string{file, "cuGetErrorString"};

  Entry<decltype(cuDeviceGetCount)> device_count{file, "cuDeviceGetCount"};
  Entry<decltype(cuDeviceGet)> device{file, "cuDeviceGet"};
  Entry<decltype(cuDeviceGetName)> device_name{file, "cuDeviceGetName"};
  Entry<decltype(cuDeviceGetAttribute)> device_attribute{file, "cuDeviceGetAttribute"};
  Entry<decltype(cuDeviceTotalMem)> device_memory{file, "cuDeviceTotalMem_v2"};

  Entry<decltype(cuDevicePrimaryCtxRetain)> retain_primary_context{file, "cuDevicePrimaryCtxRetain"};
  Entry<decltype(cuDevicePrimaryCtxRelease)> release_primary_context{file, "cuDevicePrimaryCtxRelease_v2"};
  Entry<decltype(cuCtxGetCurrent)> current_context{file, "cuCtxGetCurrent"};
  Entry<decltype(cuCtxPushCurrent)> push_context{file, "cuCtxPushCurrent_v2"};
  Entry<decltype(cuCtxPopCurrent)> pop_context{file, "cuCtxPopCurrent_v2"};
  Entry<decltype(cuCtxGetDevice)> context_device{file, "cuCtxGetDevice"};
  Entry<decltype(cuCtxGetId)> context_id{file, "cuCtxGetId"};

  Entry<decltype(cuLibraryLoadData)> load_library{file, "cuLibraryLoadData"};
  Entry<decltype(cuLibraryUnload)> unload_library{file, "cuLibraryUnload"};
  Entry<decltype(cuLibraryGetModule)> library_module{file, "cuLibraryGetModule"};
  Entry<decltype(cuModuleGetFunction)> module_function{file, "cuModuleGetFunction"};
  Entry<decltype(cuFuncSetAttribute)> set_function_attribute{file, "cuFuncSetAttribute"};
  Entry<decltype(cuLaunchKernelEx)> launch{file, "cuLaunchKernelEx"};
  Entry<decltype(cuTensorMapEncodeTiled)> encode_tensor_map{file, "cuTensorMapEncodeTiled"};

  Entry<decltype(cuMemGetInfo)> memory_info{file, "cuMemGetInfo_v2"};
  Entry<decltype(cuMemAlloc)> allocate{file, "cuMemAlloc_v2"};
  Entry<decltype(cuMemFree)> free{file, "cuMemFree_v2"};
  Entry<decltype(cuMemcpy)> copy{file, "cuMemcpy"};
  Entry<decltype(cuMemcpyAsync)> queue_copy{file, "cuMemcpyAsync"};
  Entry<decltype(cuMemHostAlloc)> allocate_pinned{file, "cuMemHostAlloc"};
  Entry<decltype(cuMemFreeHost)> free_pinned{file, "cuMemFreeHost"};
  Entry<decltype(cuPointerGetAttributes)> pointer_attributes{file, "cuPointerGetAttributes"};

  Entry<decltype(cuStreamCreate)> create_stream{file, "cuStreamCreate"};
  Entry<decltype(cuStreamDestroy)> destroy_stream{file, "cuStreamDestroy_v2"};
  Entry<decltype(cuStreamSynchronize)> synchronize_stream{file, "cuStreamSynchronize"};
  Entry<decltype(cuStreamWaitEvent)> await_event{file, "cuStreamWaitEvent"};
  Entry<decltype(cuStreamIsCapturing)> capture_status{file, "cuStreamIsCapturing"};
  Entry<decltype(cuStreamBeginCapture)> begin_capture{file, "cuStreamBeginCapture_v2"};
  Entry<decltype(cuStreamEndCapture)> end_capture{file, "cuStreamEndCapture"};
  Entry<decltype(cuThreadExchangeStreamCaptureMode)> exchange_capture_mode{file, "cuThreadExchangeStreamCaptureMode"};

  Entry<decltype(cuGraphInstantiateWithFlags)> instantiate_graph{file, "cuGraphInstantiateWithFlags"};
  Entry<decltype(cuGraphLaunch)> launch_graph{file, "cuGraphLaunch"};
  Entry<decltype(cuGraphDestroy)> destroy_graph{file, "cuGraphDestroy"};
  Entry<decltype(cuGraphExecDestroy)> destroy_graph_instance{file, "cuGraphExecDestroy"};

  Entry<decltype(cuEventCreate)> create_event{file, "cuEventCreate"};
  Entry<decltype(cuEventDestroy)> destroy_event{file, "cuEventDestroy_v2"};
  Entry<decltype(cuEventRecord)> record_event{file, "cuEventRecord"};
  Entry<decltype(cuEventSynchronize)> synchronize_event{file, "cuEventSynchronize"};
  Entry<decltype(cuEventElapsedTime)> elapsed_milliseconds{file, "cuEventElapsedTime"};
};

/// Initialises CUDA the first time. Throws QJ_NO_DEVICE, saying why, if there is no working driver.
const Driver& driver();

/// The newest CUDA that the driver runs, as 1000 * major + 10 * minor; 0 without a driver. Does not initialise CUDA.
int driver_version();
/// "13.0"
std::string version_text(int version);

struct Destroy {
  void operator()(CUlibrary library) const { driver().unload_library.attempt(library); }
  void operator()(CUstream stream) const { driver().destroy_stream.attempt(stream); }
  void operator()(CUevent event) const { driver().destroy_event.attempt(event); }
  void operator()(CUgraph graph) const { driver().destroy_graph.attempt(graph); }
  void operator()(CUgraphExec instance) const { driver().destroy_graph_instance.attempt(instance); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

/// Makes a context current for a scope. If it already is, this costs one query.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool pushed_ = false;
};

/// For a scope, lets this thread load, unload and allocate without invalidating a stream capture, its own or another's.
class BesideCapture {
 public:
  BesideCapture() noexcept { driver().exchange_capture_mode.attempt(&mode_); }
  BesideCapture(const BesideCapture&) = delete;
  BesideCapture& operator=(const BesideCapture&) = delete;
  ~BesideCapture() { driver().exchange_capture_mode.attempt(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace qj::cuda
