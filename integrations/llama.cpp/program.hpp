// A graph as it is run: ggml's nodes and our launches in turn. It is kept for as long as the graph stays the same.
#pragma once

#include <deque>
#include <functional>
#include <unordered_map>
#include <vector>

#include "unit.hpp"

namespace qj::llama {

struct Step {
  std::vector<ggml_tensor*> nodes;  // for ggml to run first
  Unit unit;
  std::optional<Launch> launch;  // of the unit; the last step has none
};

class Program {
 public:
  /// Gives memory of the size that is wanted, or if the device's launches can do with less, of at least the other.
  using Reserve = std::function<Workspace(std::size_t wanted, std::size_t least)>;

  Program(const ggml_cgraph& graph, std::span<const Unit> units,
          const std::function<const qj_kernel*(const Unit&)>& kernel_of, const Reserve& reserve);

  std::deque<Step> steps;

 private:
  std::deque<ggml_tensor> id_copies_;
};

/// All about a graph that a program depends on.
class Snapshot {
 public:
  void take(const ggml_cgraph& graph);
  [[nodiscard]] bool is_of(const ggml_cgraph& graph);

 private:
  std::uint64_t uid_ = 0;
  std::vector<char> bytes_;
};

/// What a backend keeps for each of its graphs, which it knows by their first nodes.
template <class State>
class ByGraph {
 public:
  State& operator[](const ggml_cgraph& graph) {
    constexpr std::size_t kMostGraphs = 1024;  // a model has a few for each layer at most; others are long gone
    if (states_.size() >= kMostGraphs && !states_.contains(graph.nodes[0])) states_.clear();
    return states_[graph.nodes[0]];
  }

  void clear() { states_.clear(); }

 private:
  std::unordered_map<const ggml_tensor*, State> states_;
};

}  // namespace qj::llama
