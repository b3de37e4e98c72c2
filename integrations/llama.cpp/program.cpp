#include "program.hpp"

#include <algorithm>
#include <cstddef>

namespace qj::llama {
namespace {

constexpr std::size_t kAlignment = 256;

/// A router's ids are a view of the first few of all its sorted experts, and a launch needs them side by side.
bool needs_id_copy(const Unit& unit) { return unit.ids != nullptr && !ggml_is_contiguous(unit.ids); }

ggml_tensor copy_of_ids(ggml_tensor* ids, void* memory) {
  ggml_tensor copy = make_node(GGML_OP_CONT);
  copy.type = ids->type;
  std::ranges::copy(ids->ne, copy.ne);
  for (int dim = 1; dim < GGML_MAX_DIMS; ++dim) copy.nb[dim] = copy.nb[dim - 1] * copy.ne[dim - 1];
  copy.src[0] = ids;
  copy.buffer = owner_of(ids)->buffer;  // which only tells the device
  copy.data = memory;
  return copy;
}

std::vector<char> bytes_of(const ggml_cgraph& graph) {
  std::vector<char> bytes;
  const auto add = [&](const auto& value, std::size_t size) {
    const auto* start = reinterpret_cast<const char*>(&value);
    bytes.insert(bytes.end(), start, start + size);
  };
  const auto add_tensor = [&](const ggml_tensor* tensor) {
    add(*tensor, offsetof(ggml_tensor, name));
    add(tensor->extra, sizeof(void*));
  };
  for (const ggml_tensor* node : nodes_of(graph)) {
    add(node, sizeof(void*));
    add(uses_of(graph, node).value_or(0), sizeof(int));
    add_tensor(node);
    for (const ggml_tensor* source : node->src)
      if (source != nullptr) add_tensor(source);
  }
  return bytes;
}

}  // namespace

Program::Program(const ggml_cgraph& graph, std::span<const Unit> units,
                 const std::function<const qj_kernel*(const Unit&)>& kernel_of, const Reserve& reserve) {
  std::vector<const qj_kernel*> kernels;
  std::size_t id_bytes = 0;
  std::size_t workspace_bytes = 0;
  for (const Unit& unit : units) {
    std::size_t bytes = 0;
    quantjit::check(qj_workspace_bytes(kernels.emplace_back(kernel_of(unit)), unit.tokens(), &bytes));
    workspace_bytes = std::max(workspace_bytes, bytes);
    if (needs_id_copy(unit))
      id_bytes = std::max(id_bytes, GGML_PAD(ggml_nelements(unit.ids) * sizeof(std::int32_t), kAlignment));
  }
  const Workspace all = reserve(id_bytes + workspace_bytes, id_bytes);
  const Workspace workspace{all.data + id_bytes, all.bytes - id_bytes};

  int next = 0;
  for (std::size_t i = 0; i < units.size(); ++i) {
    const Unit& unit = units[i];
    Step& step = steps.emplace_back();
    step.nodes.assign(graph.nodes + next, graph.nodes + unit.first);
    step.unit = unit;
    const void* ids = needs_id_copy(unit) ? all.data : unit.ids != nullptr ? unit.ids->data : nullptr;
    if (needs_id_copy(unit) && (id_copies_.empty() || id_copies_.back().src[0] != unit.ids))
      step.nodes.push_back(&id_copies_.emplace_back(copy_of_ids(unit.ids, all.data)));
    step.launch.emplace(unit, kernels[i], ids, workspace);
    next = unit.end;
  }
  steps.emplace_back().nodes.assign(graph.nodes + next, graph.nodes + graph.n_nodes);
}

void Snapshot::take(const ggml_cgraph& graph) {
  uid_ = graph.uid;
  bytes_ = bytes_of(graph);
}

/// The scheduler gives each split a new uid whenever anything may have changed.
bool Snapshot::is_of(const ggml_cgraph& graph) {
  if (graph.uid != 0 && graph.uid == uid_) return true;
  if (bytes_ != bytes_of(graph)) return false;
  uid_ = graph.uid;
  return true;
}

}  // namespace qj::llama
