// What the commands work on: a matrix as it is stored, and a projection, which is one way to multiply by it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <quantjit/quantjit.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "tools/files/model.hpp"

namespace qj::tools {

inline constexpr std::array<std::string_view, 4> kActivationNames{"none", "swiglu", "geglu", "swiglu-clamped"};

struct Shape {
  std::int64_t k = 0;
  std::int64_t n = 0;
  std::int32_t experts = 0;  // 0 if it is dense, and then so is top_k
  std::int32_t top_k = 0;

  /// "4096x12288", "2048x768x128x8"
  [[nodiscard]] std::string text() const;
  auto operator<=>(const Shape&) const = default;
};

struct Types {
  qj_type input = QJ_F32;
  qj_type output = QJ_F32;
};

struct ScaleLayouts {
  qj_scale_layout input = QJ_SCALES_LINEAR;
  qj_scale_layout output = QJ_SCALES_LINEAR;
};

/// Rows of activations or weights as they lie in one buffer on a device. Those of MXFP8 are followed by their scales.
struct Extent {
  std::int64_t rows = 0;  // of each matrix
  std::int64_t width = 0;
  std::size_t row_bytes = 0;                // without scales
  std::optional<qj_scale_layout> scales{};  // if it is MXFP8
  std::int32_t matrices = 1;

  [[nodiscard]] std::size_t value_bytes() const { return matrices * rows * row_bytes; }
  [[nodiscard]] std::size_t matrix_scale_bytes() const {
    return scales ? quantjit::scale_bytes(*scales, rows, width) : 0;
  }
  [[nodiscard]] std::size_t bytes() const { return value_bytes() + matrices * matrix_scale_bytes(); }
  /// Null if there are none.
  template <class Byte>
  [[nodiscard]] Byte* scales_in(Byte* buffer) const {
    return scales ? buffer + value_bytes() : nullptr;
  }
};

Extent activations_extent(qj_type type, std::int64_t rows, std::int64_t width, qj_scale_layout layout);

/// One matrix, or one for each expert.
struct Matrix {
  qj_format format = 0;
  std::int64_t k = 0;
  std::int64_t n = 0;
  std::int32_t experts = 0;
  qj_scale_layout scale_layout = QJ_SCALES_LINEAR;

  [[nodiscard]] std::int64_t all_rows() const { return n * std::max(experts, 1); }
  [[nodiscard]] std::size_t row_bytes() const { return quantjit::weight_bytes(format, k); }
  [[nodiscard]] std::size_t bytes() const { return row_bytes() * static_cast<std::size_t>(all_rows()); }
  /// Unpacked.
  [[nodiscard]] Extent extent() const;
  [[nodiscard]] quantjit::Problem pack() const {
    return {.operation = QJ_PACK, .format = format, .k = k, .n = n, .experts = experts, .weight_scales = scale_layout};
  }
};

/// What a matmul does beyond multiplying.
struct Form {
  qj_activation activation = QJ_NOT_GATED;
  bool fused_weight = false;
  std::optional<qj_format> up_format{};  // if it differs from the gate's
  bool per_slot = false;                 // x has a row for each slot
  bool combine = false;

  auto operator<=>(const Form&) const = default;
};

/// A further weight on a matmul's input.
struct Sibling {
  qj_format format = 0;
  std::int64_t n = 0;

  auto operator<=>(const Sibling&) const = default;
};

inline constexpr std::size_t kMostMatrices = 1 + QJ_MAX_SIBLINGS;

struct Projection {
  qj_format format = 0;
  Shape shape;  // n counts outputs, so a fused weight has twice as many rows
  Form form{};
  std::vector<std::vector<const Tensor*>> uses{};   // for each place where a model has it, the tensors of `matrices()`
  qj_scale_layout scale_layout = QJ_SCALES_LINEAR;  // of whatever is MXFP8
  std::vector<Sibling> siblings{};
  std::optional<qj_scale_layout> input_scale_layout{};  // if the input has its own

  [[nodiscard]] bool gated() const { return form.activation != QJ_NOT_GATED; }
  [[nodiscard]] bool routed() const { return shape.experts > 0; }
  /// One, and then the up matrix or the siblings.
  [[nodiscard]] std::vector<Matrix> matrices() const;
  [[nodiscard]] std::size_t bytes() const;
  /// One for each output: itself, or the plain matmuls that siblings would be alone.
  [[nodiscard]] std::vector<Projection> each_alone() const;

  [[nodiscard]] std::int64_t slots(std::int64_t tokens) const { return tokens * std::max(shape.top_k, 1); }
  [[nodiscard]] std::int64_t input_rows(std::int64_t tokens) const { return form.per_slot ? slots(tokens) : tokens; }
  [[nodiscard]] std::int64_t output_rows(std::int64_t tokens) const { return form.combine ? tokens : slots(tokens); }
  /// Of a matmul or quantize. With siblings, the output is the first weight's.
  [[nodiscard]] Extent input(const quantjit::Problem& problem, std::int64_t tokens) const;
  [[nodiscard]] Extent output(const quantjit::Problem& problem, std::int64_t tokens) const;
  [[nodiscard]] qj_scale_layout input_scales() const { return input_scale_layout.value_or(scale_layout); }
  /// Empty if its rows are whole blocks wherever these types are MXFP8.
  [[nodiscard]] std::string why_not(Types types) const;
  [[nodiscard]] bool takes(Types types) const { return why_not(types).empty(); }
  /// Throws unless it takes them.
  void require(Types types) const;
  /// The most that one launch takes.
  [[nodiscard]] std::int64_t max_tokens() const { return kMaxExtent / slots(1); }

  /// "Q4_K", or "Q4_K+Q6_K" for a gate and an up matrix that differ, or for siblings.
  [[nodiscard]] std::string format_text() const;
  /// The shape's, or "4096x4096+1024+1024" with siblings.
  [[nodiscard]] std::string shape_text() const;
  /// "matmul", "siblings", "swiglu+fused-weight", "matmul+per-slot+combine"
  [[nodiscard]] std::string form_text() const;
  /// Those of its first use, and how many more there are.
  [[nodiscard]] std::string tensors_text() const;
  [[nodiscard]] bool has_embedding() const;

  /// Quantize converts the input, and the other conversions the first matrix.
  [[nodiscard]] quantjit::Problem problem(qj_operation operation, qj_layout layout = QJ_UNPACKED,
                                          Types types = {}) const;
};

/// Drops the parts of a form that do not apply: those of gating without an activation, and of experts without any.
Projection make_projection(qj_format format, Shape shape, Form form);

/// The projection of a tensor of `experts` matrices, of a gate and its up tensor, or of siblings, with that one use.
Projection projection_of(const std::vector<const Tensor*>& tensors, std::int32_t experts, std::int32_t top_k,
                         Form form);

/// "blk.0.ffn_gate.weight+blk.0.ffn_up.weight"
std::string names_text(const std::vector<const Tensor*>& tensors);

}  // namespace qj::tools
