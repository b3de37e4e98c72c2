#include "tensors.hpp"

#include <quantjit/quantjit.h>

#include <algorithm>

namespace qj::llama {

bool has_kernels(const ggml_tensor* weight) {
  constexpr std::int64_t kLongestSide = 1 << 24;
  if (!ggml_is_quantized(weight->type)) return false;
  // A fork may have given the id to a format of its own.
  const qj_format_info* format = qj_format_by_id(weight->type);
  return format != nullptr && format == qj_format_by_name(ggml_type_name(weight->type)) &&
         format->block_weights == ggml_blck_size(weight->type) &&
         static_cast<std::size_t>(format->block_bytes) == ggml_type_size(weight->type) && !ggml_is_empty(weight) &&
         ggml_is_contiguous(weight) && std::max(weight->ne[0], weight->ne[1]) <= kLongestSide &&
         weight->ne[2] <= QJ_MAX_EXPERTS && weight->ne[3] == 1;
}

std::optional<int> uses_of(const ggml_cgraph& graph, const ggml_tensor* tensor) {
  const ggml_hash_set& visited = graph.visited_hash_set;
  if (graph.use_counts == nullptr || visited.size == 0) return std::nullopt;
  const std::size_t slot = ggml_hash_find(&visited, tensor);
  if (slot == GGML_HASHSET_FULL || !ggml_bitset_get(visited.used, slot)) return std::nullopt;
  return graph.use_counts[slot];
}

std::optional<std::int64_t> row_stride(const ggml_tensor* tensor) {
  if (tensor->type != GGML_TYPE_F32 || tensor->nb[0] != sizeof(float)) return std::nullopt;
  std::size_t bytes = tensor->ne[0] * sizeof(float);
  std::int64_t rows = 1;
  for (int dim = 1; dim < GGML_MAX_DIMS; ++dim) {
    if (tensor->ne[dim] == 1) continue;
    if (rows == 1) bytes = tensor->nb[dim];
    if (tensor->nb[dim] != rows * bytes) return std::nullopt;
    rows *= tensor->ne[dim];
  }
  const auto stride = static_cast<std::int64_t>(bytes / sizeof(float));
  if (bytes % sizeof(float) != 0 || stride < tensor->ne[0] || stride > INT32_MAX) return std::nullopt;
  return stride;
}

bool overlap(const ggml_tensor* a, const ggml_tensor* b) {
  if (a->data == nullptr || b->data == nullptr) return false;
  const auto start = [](const ggml_tensor* tensor) { return reinterpret_cast<std::uintptr_t>(tensor->data); };
  return start(a) < start(b) + ggml_nbytes(b) && start(b) < start(a) + ggml_nbytes(a);
}

ggml_tensor make_node(ggml_op op) {
  ggml_tensor node{};
  node.op = op;
  node.flags = GGML_TENSOR_FLAG_COMPUTE;
  std::ranges::fill(node.ne, 1);
  std::ranges::fill(node.nb, sizeof(float));
  return node;
}

ggml_cgraph with_nodes(const ggml_cgraph& graph, std::span<ggml_tensor*> nodes) {
  ggml_cgraph part = graph;
  part.nodes = nodes.data();
  part.n_nodes = static_cast<int>(nodes.size());
  part.uid = 0;
  return part;
}

}  // namespace qj::llama
