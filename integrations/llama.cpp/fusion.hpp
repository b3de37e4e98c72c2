// Finds the runs of nodes that are one matmul: with scale, bias, gate, the experts' weighted sum, residual or siblings.
#pragma once

#include <functional>
#include <vector>

#include "unit.hpp"

namespace qj::llama {

/// The largest launchable units that a device `accepts`, in order.
std::vector<Unit> find_units(const ggml_cgraph& graph, const std::function<bool(const Unit&)>& accepts);

/// Readies a graph that has no memory yet for fusion. It computes the same with or without our kernels.
///
/// ggml lays out one graph's memory and reuses that for others with as many nodes. So what this does depends only on
/// how nodes are connected, and never on the token count or on what a device accepts.
void arrange(ggml_cgraph& graph);

}  // namespace qj::llama
