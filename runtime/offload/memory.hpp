// The kinds of memory that host-resident experts move between, and the context that it belongs to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "runtime/cuda/gpu.hpp"

namespace qj::offload {

enum class Space : std::uint8_t { pageable, pinned, gpu };

/// For these two, the GPU's context must be current.
Space space_of(const void* address);
/// Whether one pinned range holds it all, as one copy needs.
bool is_pinned(const void* first, std::size_t bytes);

/// Every context's kernels may use pinned memory at its host address.
void* allocate(const cuda::Gpu& gpu, Space space, std::size_t bytes);
void release(const cuda::Gpu& gpu, Space space, void* memory) noexcept;

void queue_copy(void* to, const void* from, std::size_t bytes, CUstream stream);

/// A GPU's context as it was at first. Once the program destroys or resets it, the memory, streams and events that
/// were made in it are gone, and their addresses may be someone else's.
class Context {
 public:
  explicit Context(const cuda::Gpu& gpu) : gpu_(gpu), id_(present_id()) {}

  [[nodiscard]] const cuda::Gpu& gpu() const { return gpu_; }
  [[nodiscard]] bool is_alive() const noexcept;

 private:
  [[nodiscard]] unsigned long long present_id() const;

  const cuda::Gpu& gpu_;
  unsigned long long id_;
};

struct DestroyIfAlive {
  const Context* context;

  void operator()(auto* handle) const {
    if (context->is_alive()) cuda::Destroy{}(handle);
  }
};

template <class Handle>
using InContext = std::unique_ptr<std::remove_pointer_t<Handle>, DestroyIfAlive>;

/// Memory that grows to what calls need, and keeps nothing when it does.
class Reserve {
 public:
  Reserve(const Context& context, Space space) : context_(context), space_(space) {}
  Reserve(const Reserve&) = delete;
  Reserve& operator=(const Reserve&) = delete;
  ~Reserve() { clear(); }

  void clear() noexcept;
  [[nodiscard]] std::byte* at_least(std::size_t bytes);
  [[nodiscard]] std::size_t size() const { return size_; }
  /// For a need that changes with the token count. It grows with room to spare, and so seldom.
  [[nodiscard]] std::byte* about(std::size_t bytes) { return at_least(bytes > size_ ? bytes + bytes / 4 : bytes); }

 private:
  const Context& context_;
  Space space_;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace qj::offload
