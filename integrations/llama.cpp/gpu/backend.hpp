// ggml's CUDA backend with our launches between its nodes, and one CUDA graph of both.
#pragma once

#include "gpu/card.hpp"

namespace qj::llama {

/// Takes over `stock`, which is on that card.
ggml_backend_t adopt_gpu_backend(Card& card, ggml_backend_t stock);

/// From now on, a backend gives all weights on its card to ggml's kernels.
void stop_packing(ggml_backend_t backend);

}  // namespace qj::llama
