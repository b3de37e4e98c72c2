#include "gpu/host_weights.hpp"

namespace qj::llama {

ggml_backend_buffer_type_t claimed_buffer_type() {
  static ggml_backend_buffer_type type = [] {
    ggml_backend_buffer_type plain = *ggml_backend_cpu_buffer_type();
    plain.iface.get_name = [](ggml_backend_buffer_type_t) { return "CPU_quantjit"; };
    // An adapter goes in the buffer type of the weight that it adapts.
    plain.iface.alloc_buffer = [](ggml_backend_buffer_type_t, std::size_t bytes) {
      return ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes);
    };
    return plain;
  }();
  return &type;
}

bool can_stream(Card& card, const ggml_tensor* node) {
  const std::optional<Unit> unit = unit_of(node);
  if (!unit || unit->ids == nullptr || !unit->is_launchable()) return false;
  const ggml_tensor* weight = unit->weight();
  if (weight->data == nullptr || weight->nb[2] % QJ_ALIGNMENT != 0 || !ggml_backend_buffer_is_host(weight->buffer) ||
      weight->buffer->usage != GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
    return false;
  const Card::Lock lock(card);
  const quantjit::Problem problem = unit->problem(QJ_UNPACKED);
  card.host_kernels().prepare({&problem, 1});
  return !card.host_kernels().has_failed(problem);
}

void claim(ggml_tensor* weight) {
  // It owns no memory. Its functions copy to and from whatever a tensor points at.
  static ggml_backend_buffer* const buffer = [] {
    ggml_backend_buffer_t made = ggml_backend_cpu_buffer_from_ptr(nullptr, 0);
    made->buft = claimed_buffer_type();
    made->usage = GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    return made;
  }();
  weight->buffer = buffer;
}

}  // namespace qj::llama
