#include "unit.hpp"

#include <algorithm>

namespace qj::llama {
namespace {

constexpr std::int64_t kMostSlots = 1 << 24;

/// A matmul's parameters are the precision of its sums, which ours always meet; a hint; and a precision for each
/// source.
bool asks_for_nothing_special(const ggml_tensor* node) {
  constexpr int kInputPrecision = 3;
  constexpr std::int32_t kEightBits = 30;  // GGML_PREC_Q8, which older trees lack. Fewer bits have larger numbers.
  const std::span parameters(node->op_params);
  for (std::size_t i = 1; i < parameters.size(); ++i)
    if (parameters[i] != 0 && (i != kInputPrecision || parameters[i] < kEightBits)) return false;
  return true;
}

const float* floats_of(const ggml_tensor* tensor) {
  return tensor != nullptr ? static_cast<const float*>(tensor->data) : nullptr;
}

}  // namespace

std::optional<Unit> unit_of(const ggml_tensor* node) {
  if (!is_matmul(node)) return std::nullopt;
  ggml_tensor* weight = node->src[0];
  if (!is_constant(weight) || !has_kernels(weight) || node->src[1]->type != GGML_TYPE_F32 ||
      !asks_for_nothing_special(node))
    return std::nullopt;
  ggml_tensor* ids = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr;
  if (ids != nullptr ? ids->ne[0] > QJ_MAX_TOP_K : weight->ne[2] > 1) return std::nullopt;
  auto* y = const_cast<ggml_tensor*>(node);
  return Unit{.all_projections = {Projection{.weight = weight, .result = y}}, .x = node->src[1], .ids = ids, .y = y};
}

bool Unit::is_launchable() const {
  const std::int64_t top_k = ids != nullptr ? ids->ne[0] : 1;
  if (!row_stride(x) || tokens() * top_k > kMostSlots) return false;
  if (ids != nullptr && x->ne[1] != 1 && x->ne[1] != top_k) return false;
  if (slot_weights != nullptr && !ggml_is_contiguous(slot_weights)) return false;
  // A kernel adds to its output, so the sum must have been given the residual's place.
  if (residual != nullptr && y->data != nullptr && (y->data != residual->data || !ggml_are_same_stride(y, residual)))
    return false;
  const auto can_write = [&](const ggml_tensor* output) {
    const auto is_hit = [&](const ggml_tensor* input) { return input != nullptr && overlap(output, input); };
    return row_stride(output) && std::ranges::none_of(std::array{x, ids, slot_weights}, is_hit);
  };
  return can_write(y) && std::ranges::all_of(siblings(), can_write, &Projection::result);
}

quantjit::Problem Unit::problem(qj_layout layout) const {
  quantjit::Problem problem{.format = weight()->type, .k = x->ne[0], .n = y->ne[0], .layout = layout};
  problem.activation = activation;
  if (is_gated() && projection_count == 1) problem.gated_weights = QJ_FUSED_WEIGHT;
  if (is_gated() && projection_count == 2 && all_projections[1].weight->type != weight()->type) {
    problem.gated_weights = QJ_MIXED_WEIGHTS;
    problem.up_format = all_projections[1].weight->type;
  }
  if (ids != nullptr) {
    problem.experts = static_cast<std::int32_t>(weight()->ne[2]);
    problem.top_k = static_cast<std::int32_t>(ids->ne[0]);
    problem.combine = slot_weights != nullptr;
  }
  for (const Projection& sibling : siblings())
    problem.siblings.push_back({sibling.weight->type, sibling.weight->ne[1]});
  return problem;
}

Launch::Launch(const Unit& unit, const qj_kernel* prepared, const void* ids, Workspace workspace)
    : kernel(prepared), clamp_(unit.clamp) {
  const Projection& first = unit.all_projections[0];
  args.size = sizeof args;
  args.weights = first.weight->data;
  args.bias = floats_of(first.bias);
  args.multiplier = floats_of(first.scale);
  args.x = unit.x->data;
  args.x_stride = *row_stride(unit.x);
  args.y = unit.y->data;
  args.y_stride = *row_stride(unit.y);
  args.tokens = unit.tokens();
  args.beta = unit.residual != nullptr ? 1 : 0;
  args.flags = QJ_CONSTANT_WEIGHTS;
  args.workspace = workspace.data;
  args.workspace_bytes = workspace.bytes;
  if (unit.is_gated() && unit.projection_count == 2) {
    const Projection& up = unit.all_projections[1];
    args.up_weights = up.weight->data;
    args.up_bias = floats_of(up.bias);
    args.up_multiplier = floats_of(up.scale);
  }
  if (unit.activation == QJ_SWIGLU_CLAMPED) args.clamp = &clamp_;
  if (unit.ids != nullptr) {
    args.ids = static_cast<const std::int32_t*>(ids);
    args.slot_weights = floats_of(unit.slot_weights);
    if (unit.x->ne[1] > 1) args.flags |= QJ_INPUT_PER_SLOT;
  }
  if (!unit.siblings().empty()) args.siblings = siblings_.data();
  std::ranges::transform(unit.siblings(), siblings_.begin(), [](const Projection& sibling) {
    qj_sibling_args own{};
    own.weights = sibling.weight->data;
    own.y = sibling.result->data;
    own.y_stride = *row_stride(sibling.result);
    own.bias = floats_of(sibling.bias);
    own.multiplier = floats_of(sibling.scale);
    return own;
  });
}

}  // namespace qj::llama
