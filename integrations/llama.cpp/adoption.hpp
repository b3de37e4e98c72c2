// How a backend of ggml's becomes ours, and stays ggml's for all else.
#pragma once

#include <ggml-cpp.h>

#include "fusion.hpp"
#include "session.hpp"

namespace qj::llama {

/// A copy of a stock backend, with the same guid and context, so ggml's functions take it for the original. Its graphs
/// go to `Derived`, which has `compute(graph)` and `optimize(graph, stock's other arguments...)`.
template <class Derived>
class Adopted : public ggml_backend {
 public:
  /// Null for a backend that was made before we were loaded.
  static Derived* from(ggml_backend_t backend) {
    return backend->iface.free == &destroy ? static_cast<Derived*>(backend) : nullptr;
  }

 private:
  friend Derived;

  explicit Adopted(ggml_backend_t stock) : ggml_backend(*stock), stock_(stock) {
    iface.free = &destroy;
    iface.graph_compute = [](ggml_backend_t backend, ggml_cgraph* graph) {
      if (graph->n_nodes == 0) return GGML_STATUS_SUCCESS;
      return guarded([&] { return static_cast<Derived*>(backend)->compute(*graph); });
    };
    iface.graph_optimize = [](ggml_backend_t backend, ggml_cgraph* graph, auto... more) {
      guarded([&] {
        static_cast<Derived*>(backend)->optimize(*graph, more...);
        return GGML_STATUS_SUCCESS;
      });
    };
  }

  static void destroy(ggml_backend_t backend) { delete static_cast<Derived*>(backend); }

  [[nodiscard]] ggml_backend_t stock() const { return stock_.get(); }
  ggml_status compute_stock(ggml_cgraph graph) const { return stock_->iface.graph_compute(stock(), &graph); }

  ggml_backend_ptr stock_;
};

}  // namespace qj::llama
