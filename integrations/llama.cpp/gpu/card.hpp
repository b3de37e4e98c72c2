// What all backends on one GPU share: its kernels, and the layout of each weight in its memory.
#pragma once

#include <map>
#include <mutex>
#include <quantjit/host_experts.hpp>
#include <span>

#include "gpu/driver.hpp"
#include "kernels.hpp"

namespace qj::llama {

/// A weight is uploaded by ggml as the file has it, with room to grow. It is packed in place when a graph first
/// multiplies by it, and unpacked again if anything else comes to need its bytes. Its `extra` says which it is now.
class Card {
 public:
  /// Throws if there are no kernels for it.
  Card(int ordinal, ggml_backend_dev_t stock);

  /// Held while a graph is prepared or queued, so that no layout changes under it.
  class Lock {
   public:
    explicit Lock(Card& card) : lock_(card.mutex_), current_(card.context_) {}

   private:
    std::scoped_lock<std::mutex> lock_;
    cuda::Current current_;
  };

  /// How our kernels want it, and the bytes that it then takes. These need no lock.
  [[nodiscard]] qj_layout layout_for(const ggml_tensor* weight);
  [[nodiscard]] std::size_t room_for(const ggml_tensor* weight);
  /// Those that packing it and unpacking it need.
  [[nodiscard]] static std::array<quantjit::Problem, 2> conversions(const ggml_tensor* weight);

  /// The card, if the weight is packed.
  [[nodiscard]] static Card* packer_of(const ggml_tensor* weight);
  [[nodiscard]] static bool is_left_to_ggml(const ggml_tensor* weight);

  /// Of those that should be packed and are not yet. Their conversions must have been prepared.
  void pack(std::span<ggml_tensor* const> weights);
  /// It may be packed again.
  void unpack(ggml_tensor* weight);
  /// It will not be packed again.
  void leave_to_ggml(ggml_tensor* weight);

  /// Changes when a weight is unpacked, which outdates any program made before.
  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }

  /// Made at first use, since they take memory and threads.
  Kernels<quantjit::HostExperts>& host_kernels();

  ggml_backend_dev_t ggml_device;
  const std::string name;
  const quantjit::Device device;
  const bool has_virtual_memory;
  Kernels<quantjit::Device> kernels;
  /// Whether our kernels for a format and layout are the faster, where that is known.
  using Contest = std::pair<ggml_type, qj_layout>;
  std::map<Contest, bool> verdicts;

 private:
  [[nodiscard]] std::size_t packed_bytes(const ggml_tensor* weight);
  [[nodiscard]] std::shared_ptr<std::byte> staging(std::size_t bytes) const;

  cuda::Context context_;
  std::mutex mutex_;
  std::uint64_t epoch_ = 0;
  std::mutex sizes_mutex_;
  std::map<std::array<std::int64_t, 4>, std::size_t> packed_sizes_;  // ggml asks whenever it lays out a graph
  std::optional<Kernels<quantjit::HostExperts>> host_kernels_;
};

}  // namespace qj::llama
