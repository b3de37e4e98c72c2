// Keeps packed bytes from anything that reads, writes or copies a tensor through ggml.
#pragma once

#include "tensors.hpp"

namespace qj::llama {

/// Makes a buffer of ggml's CUDA backend unpack a weight before it touches one.
void guard_buffer(ggml_backend_buffer& buffer);
/// The same for a backend's asynchronous copies.
void guard_copies(ggml_backend_i& functions);

/// Whether ggml gave this very tensor its memory in such a buffer, so that it has room and can remember its layout. An
/// RPC server's tensors are made anew for each graph.
bool is_guarded(const ggml_tensor* tensor);

}  // namespace qj::llama
