// ggml's headers, the private ones too, and the questions about tensors that all parts of the backend ask.
#pragma once

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <cstdint>
#include <optional>
#include <span>

namespace qj::llama {

inline std::span<ggml_tensor*> nodes_of(const ggml_cgraph& graph) {
  return {graph.nodes, static_cast<std::size_t>(graph.n_nodes)};
}

/// The tensor that owns the memory.
inline ggml_tensor* owner_of(const ggml_tensor* tensor) {
  return tensor->view_src != nullptr ? tensor->view_src : const_cast<ggml_tensor*>(tensor);
}

inline bool is_matmul(const ggml_tensor* node) { return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID; }

/// Whether a backend does anything for it.
inline bool is_work(const ggml_tensor* node) {
  return !ggml_op_is_empty(node->op) && !ggml_is_empty(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0;
}

/// Whether it outlives the graph, as a weight does. The scheduler's copies of weights do not.
inline bool is_constant(const ggml_tensor* tensor) {
  return tensor->op == GGML_OP_NONE && tensor->view_src == nullptr && tensor->buffer != nullptr &&
         tensor->buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

/// Whether it has the shape and type of weights that our kernels multiply by. Float weights are left to ggml, whose
/// kernels for them are as good.
bool has_kernels(const ggml_tensor* weight);

/// How many nodes of the whole graph read it, of which `graph` may be a part. Nothing if the graph does not say.
std::optional<int> uses_of(const ggml_cgraph& graph, const ggml_tensor* tensor);

/// The elements from each row of an f32 tensor to the next, if all its rows are evenly spaced.
std::optional<std::int64_t> row_stride(const ggml_tensor* tensor);

/// False until both have memory.
bool overlap(const ggml_tensor* a, const ggml_tensor* b);

/// A node that belongs to no ggml context, with one element and no memory.
ggml_tensor make_node(ggml_op op);

/// Other nodes under the use counts of `graph`, which ggml's own fusions consult.
ggml_cgraph with_nodes(const ggml_cgraph& graph, std::span<ggml_tensor*> nodes);

}  // namespace qj::llama
