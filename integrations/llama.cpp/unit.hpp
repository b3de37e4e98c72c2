// A run of a graph's nodes that is one quantjit matmul.
#pragma once

#include <array>
#include <quantjit/quantjit.hpp>
#include <span>

#include "tensors.hpp"

namespace qj::llama {

/// x times one weight, times its scale, plus its bias.
struct Projection {
  ggml_tensor* weight = nullptr;
  const ggml_tensor* scale = nullptr;
  const ggml_tensor* bias = nullptr;
  ggml_tensor* result = nullptr;
};

struct Unit {
  int first = 0, end = 0;  // in the graph

  /// One; or gate and up; or Q, K and V.
  std::array<Projection, 3> all_projections{};
  int projection_count = 1;
  qj_activation activation = QJ_NOT_GATED;
  qj_clamp clamp{};

  ggml_tensor* x = nullptr;
  ggml_tensor* ids = nullptr;
  ggml_tensor* slot_weights = nullptr;
  ggml_tensor* residual = nullptr;
  ggml_tensor* y = nullptr;  // siblings write their own results

  [[nodiscard]] std::span<const Projection> projections() const {
    return std::span(all_projections).first(projection_count);
  }
  [[nodiscard]] ggml_tensor* weight() const { return all_projections[0].weight; }
  [[nodiscard]] bool is_gated() const { return activation != QJ_NOT_GATED; }
  [[nodiscard]] std::span<const Projection> siblings() const {
    return projections().subspan(is_gated() ? projection_count : 1);
  }
  [[nodiscard]] std::int64_t tokens() const { return ids != nullptr ? ids->ne[1] : ggml_nrows(x); }

  /// Whether a launch can take its tensors as they lie. Before they have memory, whether it may.
  [[nodiscard]] bool is_launchable() const;
  [[nodiscard]] quantjit::Problem problem(qj_layout layout) const;
};

/// The unit of a matmul node alone, if our kernels do such matmuls.
std::optional<Unit> unit_of(const ggml_tensor* node);

/// Memory that a launch may use as it likes.
struct Workspace {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
};

/// A unit's arguments, once its tensors have memory. They point into it, so it stays where it is made.
class Launch {
 public:
  /// `ids` are the unit's, made contiguous.
  Launch(const Unit& unit, const qj_kernel* prepared, const void* ids, Workspace workspace);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  const qj_kernel* kernel;
  qj_matmul_args args{};

 private:
  std::array<qj_sibling_args, 2> siblings_{};
  qj_clamp clamp_;
};

}  // namespace qj::llama
