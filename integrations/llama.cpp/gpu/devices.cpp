#include "gpu/devices.hpp"

#include <string_view>

#include "gpu/backend.hpp"
#include "gpu/buffers.hpp"
#include "gpu/host_weights.hpp"

namespace qj::llama {
namespace {

// All devices have the same functions.
ggml_backend_reg_t cuda_registry = nullptr;
ggml_backend_reg_i stock_registry;
ggml_backend_device_i stock_device;
ggml_backend_buffer_type_i stock_buffer_type;

/// Null if it has no kernels.
Card* card_of(ggml_backend_dev_t device) {
  static std::mutex mutex;
  static auto& cards = *new std::map<ggml_backend_dev_t, Card*>;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = cards.try_emplace(device);
  if (!is_new) return entry->second;
  try {
    int ordinal = 0;
    while (ggml_backend_reg_dev_get(cuda_registry, ordinal) != device) ++ordinal;
    entry->second = new Card(ordinal, device);
  } catch (const std::exception& error) {
    const std::string name = ggml_backend_dev_name(device);
    warn_once(name, name + " is left to llama.cpp: " + error.what());
  }
  return entry->second;
}

/// False if the question cannot be answered.
bool holds(const auto& question) {
  return guarded([&] { return question() ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED; }) == GGML_STATUS_SUCCESS;
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, std::size_t bytes) {
  ggml_backend_buffer_t buffer = stock_buffer_type.alloc_buffer(type, bytes);
  if (buffer != nullptr) guard_buffer(*buffer);
  return buffer;
}

/// Any tensor that may be a weight gets room to be packed in.
std::size_t get_alloc_size(ggml_backend_buffer_type_t type, const ggml_tensor* tensor) {
  std::size_t bytes = stock_buffer_type.get_alloc_size(type, tensor);
  if (tensor->op != GGML_OP_NONE || tensor->view_src != nullptr || !has_kernels(tensor)) return bytes;
  guarded([&] {
    if (Card* card = card_of(type->device)) bytes = std::max(bytes, card->room_for(tensor));
    return GGML_STATUS_SUCCESS;
  });
  return bytes;
}

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t backend = stock_device.init_backend(device, parameters);
  Card* card = backend != nullptr ? card_of(device) : nullptr;
  if (card == nullptr) return backend;
  return holds([&] { return backend = adopt_gpu_backend(*card, backend); }) ? backend : nullptr;
}

/// ggml's own rule says which batches are worth bringing to the card.
bool streams(ggml_backend_dev_t device, const ggml_tensor* node) {
  if (node->op != GGML_OP_MUL_MAT_ID || !stock_device.offload_op(device, node)) return false;
  Card* card = card_of(device);
  return card != nullptr && holds([&] { return can_stream(*card, node); });
}

/// The scheduler asks this when it is about to copy a weight from host memory.
bool offload_op(ggml_backend_dev_t device, const ggml_tensor* node) {
  if (streams(device, node)) claim(node->src[0]);
  return stock_device.offload_op(device, node);
}

bool supports_op(ggml_backend_dev_t device, const ggml_tensor* node) {
  const auto is_claimed_source = [](const ggml_tensor* source) { return source != nullptr && is_claimed(source); };
  if (is_claimed(node) || std::ranges::any_of(node->src, is_claimed_source)) return streams(device, node);
  return stock_device.supports_op(device, node);
}

bool supports_buft(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
  return type == claimed_buffer_type() || stock_device.supports_buft(device, type);
}

constexpr const char* kJoinCards = "ggml_backend_comm_init";

void* join_cards(ggml_backend_t* backends, std::size_t count) {
  warn_once("split mode", "--split-mode tensor is not supported, so llama.cpp's own kernels run on those GPUs");
  std::for_each_n(backends, count, stop_packing);
  void* stock = stock_registry.get_proc_address(cuda_registry, kJoinCards);
  return stock != nullptr ? reinterpret_cast<decltype(&join_cards)>(stock)(backends, count) : nullptr;
}

void* get_proc_address(ggml_backend_reg_t registry, const char* name) {
  return std::string_view(name) == kJoinCards ? reinterpret_cast<void*>(&join_cards)
                                              : stock_registry.get_proc_address(registry, name);
}

}  // namespace

void adopt_gpus(ggml_backend_reg_t registry) {
  const std::size_t count = ggml_backend_reg_dev_count(registry);
  if (count == 0) return;
  if (count != static_cast<std::size_t>(library().gpu_count())) {
    warn_once("devices", "ggml's CUDA devices are not the driver's, so llama.cpp's own kernels run on them");
    return;
  }
  cuda_registry = registry;
  stock_registry = registry->iface;
  registry->iface.get_proc_address = get_proc_address;
  for (std::size_t i = 0; i < count; ++i) {
    ggml_backend_dev_t device = ggml_backend_reg_dev_get(registry, i);
    stock_device = device->iface;
    device->iface.init_backend = init_backend;
    device->iface.offload_op = offload_op;
    device->iface.supports_op = supports_op;
    device->iface.supports_buft = supports_buft;
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    stock_buffer_type = type->iface;
    type->iface.alloc_buffer = alloc_buffer;
    type->iface.get_alloc_size = get_alloc_size;
  }
}

}  // namespace qj::llama
