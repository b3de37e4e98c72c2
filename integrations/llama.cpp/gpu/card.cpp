#include "gpu/card.hpp"

#include <algorithm>
#include <vector>

namespace qj::llama {
namespace {

char left_to_ggml;  // its address is the mark

quantjit::Problem conversion(qj_operation operation, const ggml_tensor* weight) {
  const auto experts = static_cast<std::int32_t>(weight->ne[2] > 1 ? weight->ne[2] : 0);
  return {.operation = operation, .format = weight->type, .k = weight->ne[0], .n = weight->ne[1], .experts = experts};
}

}  // namespace

Card::Card(int ordinal, ggml_backend_dev_t stock)
    : ggml_device(stock),
      name(ggml_backend_dev_name(stock)),
      device(library(), "cuda:" + std::to_string(ordinal)),
      has_virtual_memory(cuda::has_virtual_memory(ordinal)),
      kernels(device, name),
      context_(cuda::primary_context(ordinal)) {}

std::size_t Card::packed_bytes(const ggml_tensor* weight) {
  const std::scoped_lock lock(sizes_mutex_);
  std::size_t& bytes = packed_sizes_[{weight->type, weight->ne[0], weight->ne[1], weight->ne[2]}];
  try {
    if (bytes == 0) bytes = device.footprint(conversion(QJ_PACK, weight), 0).packed_bytes;
  } catch (const quantjit::Error&) {
    bytes = ggml_nbytes(weight);  // preparing will fail for the same reason, and tell it
  }
  return bytes;
}

/// Packing pads rows to whole tiles, which would add a fifteenth to gpt-oss. Experts are nearly all of a model's bytes,
/// so it might then no longer fit.
qj_layout Card::layout_for(const ggml_tensor* weight) {
  constexpr std::size_t kBytesForEachAdded = 25;
  if (weight->ne[2] == 1 || weight->nb[2] % QJ_ALIGNMENT != 0) return QJ_PACKED;
  const std::size_t bytes = ggml_nbytes(weight);
  return packed_bytes(weight) <= bytes + bytes / kBytesForEachAdded ? QJ_PACKED : QJ_UNPACKED;
}

std::size_t Card::room_for(const ggml_tensor* weight) {
  return layout_for(weight) == QJ_PACKED ? packed_bytes(weight) : ggml_nbytes(weight);
}

std::array<quantjit::Problem, 2> Card::conversions(const ggml_tensor* weight) {
  return {conversion(QJ_PACK, weight), conversion(QJ_UNPACK, weight)};
}

Card* Card::packer_of(const ggml_tensor* weight) {
  return is_left_to_ggml(weight) ? nullptr : static_cast<Card*>(weight->extra);
}

bool Card::is_left_to_ggml(const ggml_tensor* weight) { return weight->extra == &left_to_ggml; }

/// On a card that is full, the kernels read and write host memory over the link.
std::shared_ptr<std::byte> Card::staging(std::size_t bytes) const {
  try {
    const auto buffer = std::make_shared<quantjit::Buffer>(device.alloc(bytes));
    return {buffer, buffer->data()};
  } catch (const quantjit::Error& error) {
    if (error.status() != QJ_OUT_OF_MEMORY) throw;
    return quantjit::alloc_pinned(device, bytes);
  }
}

void Card::pack(std::span<ggml_tensor* const> weights) {
  const auto is_due = [&](const ggml_tensor* weight) {
    return weight->extra == nullptr && layout_for(weight) == QJ_PACKED;
  };
  std::size_t largest = 0;
  for (const ggml_tensor* weight : weights)
    if (is_due(weight)) largest = std::max(largest, ggml_nbytes(weight));
  if (largest == 0) return;
  cuda::synchronize_context();  // an upload may be in any stream
  const std::shared_ptr<std::byte> original = staging(largest);
  for (ggml_tensor* weight : weights) {
    if (!is_due(weight)) continue;
    device.copy(original.get(), weight->data, ggml_nbytes(weight));  // which waits for the packing before
    kernels[conversion(QJ_PACK, weight)].pack(original.get(), weight->data);
    weight->extra = this;
  }
  cuda::synchronize_context();
}

void Card::unpack(ggml_tensor* weight) {
  if (packer_of(weight) == nullptr) return;
  cuda::synchronize_context();
  const std::size_t bytes = ggml_nbytes(weight);
  const std::shared_ptr<std::byte> original = staging(bytes);
  kernels[conversion(QJ_UNPACK, weight)].unpack(weight->data, original.get());
  device.copy(weight->data, original.get(), bytes);
  // ggml's kernels read past the last row, and count on zeros there.
  const std::vector<std::byte> zeros(ggml_backend_buffer_get_alloc_size(weight->buffer, weight) - bytes);
  if (!zeros.empty()) device.copy(static_cast<std::byte*>(weight->data) + bytes, zeros.data(), zeros.size());
  cuda::synchronize_context();
  weight->extra = nullptr;
  ++epoch_;
}

void Card::leave_to_ggml(ggml_tensor* weight) {
  unpack(weight);
  weight->extra = &left_to_ggml;
}

Kernels<quantjit::HostExperts>& Card::host_kernels() {
  if (!host_kernels_) host_kernels_.emplace(quantjit::HostExperts(device), name);
  return *host_kernels_;
}

}  // namespace qj::llama
