#include "runtime/offload/memory.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <cstring>
#include <new>
#include <utility>

#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::offload {

namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// Touched now, since routing decides which parts a call uses, and page faults would hold up call after call.
void* allocate_pages(std::size_t bytes) {
  void* const memory = operator new(bytes, std::align_val_t{kHugePageBytes});
  madvise(memory, bytes, MADV_HUGEPAGE);
  return std::memset(memory, 0, bytes);
}

// Unlike the call for one attribute, this one does not fail on an address that CUDA has never seen.
template <class Value>
Value attribute_of(const void* address, CUpointer_attribute attribute) {
  Value value = 0;
  void* result = &value;
  cuda::driver().pointer_attributes(1, &attribute, &result, reinterpret_cast<CUdeviceptr>(address));
  return value;
}

}  // namespace

using cuda::driver;

Space space_of(const void* address) {
  const auto type = attribute_of<unsigned>(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
  return type == 0 ? Space::pageable : type == CU_MEMORYTYPE_HOST ? Space::pinned : Space::gpu;
}

bool is_pinned(const void* first, std::size_t bytes) {
  if (space_of(first) != Space::pinned) return false;
  const auto address = reinterpret_cast<CUdeviceptr>(first);
  const auto start = attribute_of<CUdeviceptr>(first, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR);
  return start <= address &&
         address + bytes <= start + attribute_of<std::size_t>(first, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
}

void* allocate(const cuda::Gpu& gpu, Space space, std::size_t bytes) {
  if (space == Space::pageable) return allocate_pages(bytes);
  const cuda::ContextScope scope = gpu.enter();
  const cuda::BesideCapture beside_capture;
  if (space == Space::gpu) {
    CUdeviceptr address = 0;
    driver().allocate.needing(gpu.device(), "staging experts needs " + cuda::mebibytes(bytes), &address, bytes);
    return reinterpret_cast<void*>(address);
  }
  void* memory = nullptr;
  const CUresult result =
      driver().allocate_pinned.attempt(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    throw Error(QJ_OUT_OF_MEMORY, fmt::format("the host cannot pin {} more of its memory", cuda::mebibytes(bytes)));
  if (result != CUDA_SUCCESS) cuda::fail("cuMemHostAlloc", result);
  return memory;
}

void release(const cuda::Gpu& gpu, Space space, void* memory) noexcept try {
  if (memory == nullptr) return;
  if (space == Space::pageable) {
    operator delete(memory, std::align_val_t{kHugePageBytes});
    return;
  }
  const cuda::ContextScope scope = gpu.enter();
  const cuda::BesideCapture beside_capture;
  space == Space::gpu ? driver().free(reinterpret_cast<CUdeviceptr>(memory)) : driver().free_pinned(memory);
} catch (const Error& error) {
  gpu.library().log().debug(error.what());  // the memory went with its context
}

void queue_copy(void* to, const void* from, std::size_t bytes, CUstream stream) {
  driver().queue_copy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes, stream);
}

// Unlike its address, a context's id is never used again.
unsigned long long Context::present_id() const {
  const cuda::ContextScope scope = gpu_.enter();
  unsigned long long id = 0;
  driver().context_id(nullptr, &id);
  return id;
}

bool Context::is_alive() const noexcept try { return present_id() == id_; } catch (const Error&) {
  return false;
}

void Reserve::clear() noexcept {
  std::byte* const data = std::exchange(data_, nullptr);
  if (std::exchange(size_, 0) > 0 && (space_ == Space::pageable || context_.is_alive()))
    release(context_.gpu(), space_, data);
}

std::byte* Reserve::at_least(std::size_t bytes) {
  if (bytes <= size_) return data_;
  clear();
  data_ = static_cast<std::byte*>(allocate(context_.gpu(), space_, bytes));
  size_ = bytes;
  return data_;
}

}  // namespace qj::offload
