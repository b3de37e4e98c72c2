// The kinds of memory that host-resident experts move between.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/cuda/gpu.hpp"

namespace qj::offload {

enum class Space : std::uint8_t { pageable, pinned, gpu };

/// The GPU's context must be current.
Space space_of(const void* address);

/// Every context's kernels may use pinned memory at its host address.
void* allocate(const cuda::Gpu& gpu, Space space, std::size_t bytes);
void release(const cuda::Gpu& gpu, Space space, void* memory) noexcept;

void queue_copy(void* to, const void* from, std::size_t bytes, CUstream stream);

/// Memory that grows to what calls need, and keeps nothing when it does.
class Reserve {
 public:
  Reserve(const cuda::Gpu& gpu, Space space) : gpu_(gpu), space_(space) {}
  Reserve(const Reserve&) = delete;
  Reserve& operator=(const Reserve&) = delete;
  ~Reserve() { release(gpu_, space_, data_); }

  [[nodiscard]] std::byte* at_least(std::size_t bytes);
  [[nodiscard]] std::size_t size() const { return size_; }
  /// For a need that changes with the token count. It grows with room to spare, and so seldom.
  [[nodiscard]] std::byte* about(std::size_t bytes) { return at_least(bytes > size_ ? bytes + bytes / 4 : bytes); }

 private:
  const cuda::Gpu& gpu_;
  Space space_;
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace qj::offload
