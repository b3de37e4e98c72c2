// The stand-in driver's cards, contexts and memory. docs/emulation.md lists the variables that choose the cards.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <utility>

#include "driver/transfers.hpp"
#include "machine/faults.hpp"

namespace qj::emulation {
namespace {

constexpr int kL2Bytes = 4 << 20;
constexpr std::size_t kAlignment = 16;  // the least that the API accepts, where a real driver gives 256

/// Exit handlers run after a thread's objects are destroyed, and may still call.
thread_local std::vector<CUcontext>& context_stack = *new std::vector<CUcontext>;

const char* variable(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : otherwise;
}

Card read_card(const std::string& text) {
  Card card;
  char model[100] = "";
  std::size_t total_mib = 16384;
  std::size_t free_mib = SIZE_MAX;
  if (std::sscanf(text.c_str(), "%d.%d:%d:%99[^:]:%zu:%zu", &card.major, &card.minor, &card.processors, model,
                  &total_mib, &free_mib) < 3)
    fail("QJ_EMULATED_GPUS is not like 9.0:6,8.6:4:GeForce RTX 3060:12288:9000");
  card.model = *model != 0 ? model : fmt::format("Emulated GPU {}.{}", card.major, card.minor);
  card.memory_bytes = total_mib << 20;
  card.free_bytes = std::min(free_mib, total_mib) << 20;
  return card;
}

State* read_environment() {
  auto* const made = new State;
  int major = 0;
  int minor = 0;
  if (std::sscanf(variable("QJ_EMULATED_DRIVER", "13.0"), "%d.%d", &major, &minor) != 2)
    fail("QJ_EMULATED_DRIVER is not like 13.0");
  made->version = major * 1000 + minor * 10;
  std::istringstream list(variable("QJ_EMULATED_GPUS", "9.0:6"));
  for (std::string item; std::getline(list, item, ',');) made->cards.push_back(read_card(item));
  return made;
}

void destroy(CUcontext context) {
  finish_all();
  context->alive = false;
  std::erase_if(state().allocations, [&](const auto& entry) { return entry.second->context == context; });
  free_pinned_of(context);
}

/// Host memory is whatever starts in no allocation.
void* copied_bytes(CUdeviceptr first, std::size_t bytes) {
  auto* const pointer = reinterpret_cast<void*>(first);
  if (auto after = state().allocations.upper_bound(first); after != state().allocations.begin()) {
    const GuardedMemory& memory = std::prev(after)->second->memory;
    require(!memory.holds(pointer, 0) || memory.holds(pointer, bytes));
  }
  return pointer;
}

}  // namespace

/// From the table of compute capabilities in the CUDA programming guide.
int Card::most_shared_bytes() const {
  if (major < 7) return kUsualSharedBytes;
  if (major == 7) return (minor == 5 ? 64 : 96) << 10;
  if (major == 8) return (minor == 0 || minor == 7 ? 163 : 99) << 10;
  return (major < 12 ? 227 : 99) << 10;
}

Allocation::Allocation(CUcontext owner, std::size_t bytes)
    : context(owner), memory("an allocation", bytes, kAlignment) {
  memory.fill_with_garbage();
}

State& state() {
  static State& only = *read_environment();  // exit handlers may still call
  return only;
}

void require_initialised() { require(state().initialised_in == getpid(), CUDA_ERROR_NOT_INITIALIZED); }

CUcontext current_context() {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  require(context_stack.back()->alive, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return context_stack.back();
}

std::size_t free_bytes(CUdevice device) {
  std::size_t bytes = card(device).free_bytes;
  for (const auto& [address, allocation] : state().allocations)
    if (allocation->context->device == device) bytes -= allocation->memory.size();
  return bytes;
}

Card& card(CUdevice device) {
  require(device >= 0 && device < std::ssize(state().cards), CUDA_ERROR_INVALID_DEVICE);
  return state().cards[device];
}

}  // namespace qj::emulation

using namespace qj::emulation;

/// For tests: the names of the calls made since the last time that this was.
extern "C" [[gnu::visibility("default")]] void qj_emulation_take_calls(std::string* calls) {
  const std::scoped_lock lock(state().mutex);
  *calls = std::exchange(state().recorded_calls, "").value_or("");
}

CUresult cuInit(unsigned) {
  const auto body = [] {
    require(!state().cards.empty(), CUDA_ERROR_NO_DEVICE);
    if (state().initialised_in == 0) state().initialised_in = getpid();
    require_initialised();
  };
  return call(__func__, body, false);
}

CUresult cuDriverGetVersion(int* driverVersion) {
  return call(__func__, [&] { *driverVersion = state().version; }, false);
}

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  switch (error) {
#define QJ_NAME(name) \
  case name: *pStr = #name; return CUDA_SUCCESS
    QJ_NAME(CUDA_ERROR_INVALID_VALUE);
    QJ_NAME(CUDA_ERROR_OUT_OF_MEMORY);
    QJ_NAME(CUDA_ERROR_NOT_INITIALIZED);
    QJ_NAME(CUDA_ERROR_NO_DEVICE);
    QJ_NAME(CUDA_ERROR_INVALID_DEVICE);
    QJ_NAME(CUDA_ERROR_INVALID_IMAGE);
    QJ_NAME(CUDA_ERROR_INVALID_CONTEXT);
    QJ_NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
    QJ_NAME(CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    QJ_NAME(CUDA_ERROR_INVALID_HANDLE);
    QJ_NAME(CUDA_ERROR_ILLEGAL_STATE);
    QJ_NAME(CUDA_ERROR_NOT_FOUND);
    QJ_NAME(CUDA_ERROR_NOT_READY);
    QJ_NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    QJ_NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED);
    QJ_NAME(CUDA_ERROR_NOT_SUPPORTED);
    QJ_NAME(CUDA_ERROR_INVALID_CLUSTER_SIZE);
    QJ_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    QJ_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    QJ_NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
#undef QJ_NAME
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorString(CUresult, const char** pStr) {
  *pStr = "the emulated driver refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return call(__func__, [&] { *count = static_cast<int>(state().cards.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call(__func__, [&] { *device = static_cast<CUdevice>(&card(ordinal) - state().cards.data()); });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  return call(__func__, [&] { std::snprintf(name, len, "%s", card(dev).model.c_str()); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice dev) {
  return call(__func__, [&] { *bytes = card(dev).memory_bytes; });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return call(__func__, [&] {
    switch (attrib) {
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *pi = card(dev).major; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *pi = card(dev).minor; break;
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *pi = card(dev).processors; break;
      case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *pi = kL2Bytes; break;
      case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: *pi = kUsualSharedBytes; break;
      case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *pi = card(dev).most_shared_bytes(); break;
      // As on a virtual GPU, whose name begins so.
      case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        *pi = card(dev).model.starts_with("GRID") ? 0 : 1;
        break;
      default: throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
    }
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return call(__func__, [&] {
    require(card(dev).free_bytes > 0, CUDA_ERROR_OUT_OF_MEMORY);
    if (card(dev).retained++ == 0) card(dev).primary_context = new CUctx_st{dev};
    if (!card(dev).primary_context->alive) *card(dev).primary_context = CUctx_st{dev};
    *pctx = card(dev).primary_context;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return call(__func__, [&] {
    require(card(dev).retained > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (--card(dev).retained == 0) destroy(card(dev).primary_context);
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice dev) {
  return call(__func__, [&] {
    if (card(dev).retained > 0) destroy(card(dev).primary_context);
  });
}

extern "C" [[gnu::visibility("default")]] CUresult cuCtxCreate_v2(CUcontext* pctx, unsigned, CUdevice dev) {
  return call(__func__, [&] {
    card(dev);
    context_stack.push_back(*pctx = new CUctx_st{dev});
  });
}

CUresult cuCtxDestroy(CUcontext ctx) {
  return call(__func__, [&] {
    require(ctx != nullptr && ctx->alive, CUDA_ERROR_INVALID_CONTEXT);
    destroy(ctx);
    if (!context_stack.empty() && context_stack.back() == ctx) context_stack.pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  return call(__func__, [&] { *pctx = context_stack.empty() ? nullptr : context_stack.back(); });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return call(__func__, [&] {
    require(ctx != nullptr && ctx->alive, CUDA_ERROR_INVALID_CONTEXT);
    context_stack.push_back(ctx);
  });
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  return call(__func__, [&] {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (pctx != nullptr) *pctx = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuCtxGetId(CUcontext ctx, unsigned long long* ctxId) {
  return call(__func__, [&] { *ctxId = (ctx != nullptr ? ctx : current_context())->id; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return call(__func__, [&] { *device = current_context()->device; });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, [&] {
    *free = free_bytes(current_context()->device);
    *total = card(current_context()->device).memory_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return call(__func__, [&] {
    auto* const context = current_context();
    require_no_capture_forbids();
    require(bytesize > 0);
    require(bytesize <= free_bytes(context->device), CUDA_ERROR_OUT_OF_MEMORY);
    auto allocation = std::make_unique<Allocation>(context, bytesize);
    *dptr = reinterpret_cast<CUdeviceptr>(allocation->memory.data());
    state().allocations.emplace(*dptr, std::move(allocation));
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return call(__func__, [&] {
    current_context();
    require_no_capture_forbids();
    finish_all();
    require(dptr == 0 || state().allocations.erase(dptr) == 1);
  });
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount) {
  return call(__func__, [&] {
    use_null_stream();
    finish(nullptr);
    std::memmove(copied_bytes(dst, ByteCount), copied_bytes(src, ByteCount), ByteCount);
  });
}
