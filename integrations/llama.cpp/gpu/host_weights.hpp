// Experts in host memory that a GPU multiplies by where they lie, so that ggml's scheduler copies nothing.
//
// The scheduler decides that by buffer type, and experts share theirs with all else in host memory. So each that a GPU
// takes is moved, in name only, to a buffer of a type that is ours. Its bytes stay mapped or pinned as they were.
#pragma once

#include "gpu/card.hpp"

namespace qj::llama {

ggml_backend_buffer_type_t claimed_buffer_type();

inline bool is_claimed(const ggml_tensor* tensor) {
  const ggml_backend_buffer* buffer = owner_of(tensor)->buffer;
  return buffer != nullptr && buffer->buft == claimed_buffer_type();
}

/// Whether the node is a matmul of a model's experts in host memory, which the card has a kernel for.
bool can_stream(Card& card, const ggml_tensor* node);

void claim(ggml_tensor* weight);

}  // namespace qj::llama
