#include "tools/workload/projection.hpp"

#include <fmt/format.h>

#include <span>
#include <stdexcept>

#include "tools/files/roles.hpp"
#include "tools/floats.hpp"

namespace qj::tools {

std::string Shape::text() const {
  return experts > 0 ? fmt::format("{}x{}x{}x{}", k, n, experts, top_k) : fmt::format("{}x{}", k, n);
}

Extent activations_extent(qj_type type, std::int64_t rows, std::int64_t width, qj_scale_layout layout) {
  return {rows, width, width * bytes_of(type), type == QJ_MXFP8 ? std::optional(layout) : std::nullopt};
}

Extent Matrix::extent() const {
  Extent extent =
      format == QJ_FORMAT_MXFP8 ? activations_extent(QJ_MXFP8, n, k, scale_layout) : Extent{n, k, row_bytes()};
  extent.matrices = std::max(experts, 1);
  return extent;
}

std::vector<Matrix> Projection::matrices() const {
  std::vector<Matrix> all{{format, shape.k, form.fused_weight ? 2 * shape.n : shape.n, shape.experts}};
  if (gated() && !form.fused_weight) all.push_back({form.up_format.value_or(format), shape.k, shape.n, shape.experts});
  for (const auto& [own_format, n] : siblings) all.push_back({own_format, shape.k, n});
  for (Matrix& matrix : all)
    if (matrix.format == QJ_FORMAT_MXFP8) matrix.scale_layout = scale_layout;
  return all;
}

std::vector<Projection> Projection::each_alone() const {
  std::vector<Projection> all{{format, shape, form, {}, scale_layout}};
  for (const auto& [own_format, n] : siblings) all.push_back({own_format, {shape.k, n}, {}, {}, scale_layout});
  for (Projection& own : all) own.input_scale_layout = input_scale_layout;
  return all;
}

Extent Projection::input(const quantjit::Problem& problem, std::int64_t tokens) const {
  return activations_extent(problem.input, input_rows(tokens), shape.k, input_scales());
}

Extent Projection::output(const quantjit::Problem& problem, std::int64_t tokens) const {
  if (problem.operation == QJ_QUANTIZE)
    return activations_extent(QJ_MXFP8, input_rows(tokens), shape.k, input_scales());
  return activations_extent(problem.output, output_rows(tokens), shape.n, scale_layout);
}

std::string Projection::why_not(Types types) const {
  const auto whole = [](std::int64_t width) { return width % kCodesPerScale == 0; };
  if (types.input == QJ_MXFP8 && !whole(shape.k)) return "MXFP8 input needs K to be a multiple of 32";
  if (types.output == QJ_MXFP8 && !(whole(shape.n) && std::ranges::all_of(siblings, whole, &Sibling::n)))
    return "MXFP8 output needs N to be a multiple of 32";
  return {};
}

void Projection::require(Types types) const {
  if (const std::string reason = why_not(types); !reason.empty())
    throw std::runtime_error(fmt::format("the matmul is {}, but {}", shape_text(), reason));
}

std::size_t Projection::bytes() const {
  std::size_t total = 0;
  for (const Matrix& matrix : matrices()) total += matrix.bytes();
  return total;
}

std::string Projection::format_text() const {
  std::string text = type_name(format) + (form.up_format ? "+" + type_name(*form.up_format) : "");
  for (const Sibling& sibling : siblings) text += "+" + type_name(sibling.format);
  return text;
}

std::string Projection::shape_text() const {
  std::string text = shape.text();
  for (const Sibling& sibling : siblings) text += fmt::format("+{}", sibling.n);
  return text;
}

std::string Projection::form_text() const {
  if (!siblings.empty()) return "siblings";
  return fmt::format("{}{}{}{}", gated() ? kActivationNames.at(form.activation) : "matmul",
                     form.fused_weight ? "+fused-weight" : "", form.per_slot ? "+per-slot" : "",
                     form.combine ? "+combine" : "");
}

std::string Projection::tensors_text() const {
  if (uses.empty()) return "";
  return names_text(uses.front()) + (uses.size() > 1 ? fmt::format(" and {} more", uses.size() - 1) : "");
}

bool Projection::has_embedding() const {
  return std::ranges::any_of(uses, [](const auto& tensors) { return is_embedding(*tensors.front()); });
}

quantjit::Problem Projection::problem(qj_operation operation, qj_layout layout, Types types) const {
  if (operation == QJ_QUANTIZE)
    return {.operation = operation,
            .k = shape.k,
            .input = types.input,
            .output = QJ_MXFP8,
            .output_scales = input_scales()};
  quantjit::Problem problem = matrices().front().pack();
  problem.operation = operation;
  if (operation == QJ_PACK || operation == QJ_UNPACK) return problem;
  problem.layout = layout;
  problem.output = types.output;
  if (operation == QJ_DEQUANTIZE) return problem;
  problem.n = shape.n;
  problem.input = types.input;
  if (std::ranges::count(matrices(), QJ_FORMAT_MXFP8, &Matrix::format) > 0) problem.weight_scales = scale_layout;
  for (const auto& [own_format, n] : siblings) problem.siblings.push_back({own_format, n});
  if (types.input == QJ_MXFP8) problem.input_scales = input_scales();
  if (types.output == QJ_MXFP8) problem.output_scales = scale_layout;
  problem.activation = form.activation;
  if (form.fused_weight) problem.gated_weights = QJ_FUSED_WEIGHT;
  if (form.up_format) {
    problem.gated_weights = QJ_MIXED_WEIGHTS;
    problem.up_format = *form.up_format;
  }
  problem.top_k = shape.top_k;
  problem.combine = form.combine;
  return problem;
}

Projection make_projection(qj_format format, Shape shape, Form form) {
  if (form.activation == QJ_NOT_GATED) form = {.per_slot = form.per_slot, .combine = form.combine};
  if (form.up_format == format) form.up_format.reset();
  if (shape.experts == 0) form.per_slot = form.combine = false;
  return {format, shape, form};
}

Projection projection_of(const std::vector<const Tensor*>& tensors, std::int32_t experts, std::int32_t top_k,
                         Form form) {
  const Tensor& first = *tensors.front();
  form.up_format = tensors.back()->type;
  Projection projection = make_projection(
      first.type, {first.dim(0), form.fused_weight ? first.dim(1) / 2 : first.dim(1), experts, top_k}, form);
  if (!projection.gated())
    for (const Tensor* tensor : std::span(tensors).subspan(1))
      projection.siblings.push_back({tensor->type, tensor->dim(1)});
  projection.uses.push_back(tensors);
  return projection;
}

std::string names_text(const std::vector<const Tensor*>& tensors) {
  std::string text = tensors.front()->name;
  for (const Tensor* tensor : std::span(tensors).subspan(1)) text += "+" + tensor->name;
  return text;
}

}  // namespace qj::tools
