#include "tools/workload/selection.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "tools/files/roles.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

template <class T, class Matches>
bool passes(const std::vector<T>& filter, Matches matches) {
  return filter.empty() || std::ranges::any_of(filter, matches);
}

/// Every way in which an engine may multiply by a tensor: by itself, with its siblings, gated, or with its experts'
/// results combined.
std::vector<Projection> projections_from(const Model& model, const Tensor& tensor, const Selection& selection) {
  const bool routed = is_experts(tensor);
  const auto experts = static_cast<std::int32_t>(routed ? tensor.dim(2) : 0);
  const auto top_k = static_cast<std::int32_t>(routed ? model.experts_used() : 0);
  std::vector<Projection> found;
  const auto add = [&](const std::vector<const Tensor*>& tensors, Form form) {
    found.push_back(projection_of(tensors, experts, top_k, form));
  };
  add({&tensor}, {.per_slot = is_down(tensor)});
  if (const std::vector<const Tensor*> all = with_siblings(model, tensor); all.size() > 1) add(all, {});
  if (routed && is_down(tensor)) add({&tensor}, {.per_slot = true, .combine = true});
  // The activations share their kernels, so any one stands for the model's own, which only its architecture implies.
  for (const qj_activation activation : or_default(selection.activations, {QJ_SWIGLU})) {
    if (activation == QJ_NOT_GATED) continue;
    if (const Tensor* up = up_of(model, tensor)) add({&tensor, up}, {.activation = activation});
    if (is_fused_weight(model, tensor)) add({&tensor}, {.activation = activation, .fused_weight = true});
  }
  return found;
}

void select_from_model(const Selection& selection, const Model& model, Projections& projections) {
  std::map<std::tuple<qj_format, Shape, Form, std::vector<Sibling>>, std::size_t> index_of;
  for (const Tensor& tensor : model.tensors()) {
    const auto named = [&](const std::string& glob) {
      return glob == tensor.name || fnmatch(glob.c_str(), tensor.name.c_str(), 0) == 0;
    };
    if (!passes(selection.tensors, named)) continue;
    if (!passes(selection.formats, [&](qj_format format) { return format == tensor.type; })) continue;
    if (const auto reason = why_skipped(model, tensor)) {
      projections.skipped.push_back({tensor.name, *reason});
      continue;
    }
    for (const Projection& one : projections_from(model, tensor, selection)) {
      const auto shaped = [&](Shape shape) { return shape == one.shape || shape == Shape{one.shape.k, one.shape.n}; };
      if (!passes(selection.shapes, shaped)) continue;
      const auto [entry, is_new] =
          index_of.try_emplace({one.format, one.shape, one.form, one.siblings}, projections.chosen.size());
      if (is_new)
        projections.chosen.push_back(one);
      else
        projections.chosen[entry->second].uses.push_back(one.uses.front());
    }
  }
  const bool filtered = !selection.tensors.empty() || !selection.formats.empty() || !selection.shapes.empty();
  if (filtered && projections.chosen.empty()) {
    report_skipped(projections.skipped);
    throw std::runtime_error("no matrix of the model matches --tensor, --format and --shape");
  }
}

void select_named(const Selection& selection, Projections& projections) {
  const bool needs_weights = selection.operations != std::vector{QJ_QUANTIZE};
  if ((needs_weights && selection.formats.empty()) || selection.shapes.empty())
    throw std::runtime_error("give a model, or both --format and --shape");
  Form form = selection.form;
  require_experts_for(form, selection.shapes);
  require_room_for(selection.siblings, selection.shapes);
  for (const qj_format format : or_default(selection.formats, {QJ_FORMAT_MXFP8})) {
    for (const Shape shape : selection.shapes) {
      for (const qj_activation activation : or_default(selection.activations, {QJ_NOT_GATED})) {
        form.activation = activation;
        Projection one = make_projection(format, shape, form);
        one.siblings = selection.siblings;
        std::int32_t block = 1;
        for (const Matrix& matrix : one.matrices())
          block = std::lcm(block, quantjit::format_by_id(matrix.format).block_weights);
        if (shape.k % block == 0)
          projections.chosen.push_back(one);
        else
          projections.skipped.push_back({fmt::format("{} {}", one.format_text(), one.shape_text()),
                                         fmt::format("K must be a multiple of {}", block)});
      }
    }
  }
  if (projections.chosen.empty())
    throw std::runtime_error(fmt::format("{}: {}", projections.skipped[0].name, projections.skipped[0].reason));
}

/// Repeats those that have anything of MXFP8 in each layout of scales, and notes those that cannot have the types.
void apply_scales(const Selection& selection, Projections& projections) {
  const bool quantizes = std::ranges::count(selection.operations, QJ_QUANTIZE) > 0;
  const bool multiplies = passes(selection.operations, [](qj_operation operation) { return operation == QJ_MATMUL; });
  const auto is_scaled = [](Types types) { return types.input == QJ_MXFP8 || types.output == QJ_MXFP8; };
  for (Projection& one : std::exchange(projections.chosen, {})) {
    std::string reason = quantizes ? one.why_not({.input = QJ_MXFP8}) : "";
    for (const Types types : selection.types)
      if (multiplies && reason.empty()) reason = one.why_not(types);
    if (!reason.empty())
      projections.skipped.push_back({fmt::format("{} {}", one.format_text(), one.shape_text()), reason});
    const bool scaled = quantizes || std::ranges::any_of(selection.types, is_scaled) ||
                        std::ranges::count(one.matrices(), QJ_FORMAT_MXFP8, &Matrix::format) > 0;
    for (const qj_scale_layout layout : or_default(selection.scale_layouts, {QJ_SCALES_LINEAR})) {
      one.scale_layout = layout;
      projections.chosen.push_back(one);
      if (!scaled) break;
    }
  }
}

}  // namespace

void require_experts_for(const Form& form, const std::vector<Shape>& shapes) {
  if ((form.per_slot || form.combine) && std::ranges::none_of(shapes, [](Shape shape) { return shape.experts > 0; }))
    throw std::runtime_error("--per-slot and --combine need a shape with experts, such as 768x2048x128x8");
}

void require_room_for(const std::vector<Sibling>& siblings, const std::vector<Shape>& shapes) {
  if (siblings.size() > QJ_MAX_SIBLINGS)
    throw std::runtime_error(fmt::format("--siblings takes at most {} weights", int{QJ_MAX_SIBLINGS}));
  if (!siblings.empty() && std::ranges::any_of(shapes, [](Shape shape) { return shape.experts > 0; }))
    throw std::runtime_error("--siblings needs a shape with no experts");
}

std::vector<Projection> projections_of(const Model& model) {
  Projections projections;
  select_from_model({}, model, projections);
  return projections.chosen;
}

Projections select_projections(const Selection& selection) {
  Projections projections;
  if (selection.model.empty())
    select_named(selection, projections);
  else
    select_from_model(selection, projections.model.emplace(selection.model), projections);
  apply_scales(selection, projections);
  return projections;
}

void report_skipped(const std::vector<Skipped>& skipped) {
  constexpr std::size_t kNamesShown = 3;
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const Skipped& one : skipped) by_reason[one.reason].push_back(printable(one.name));
  for (const auto& [reason, names] : by_reason) {
    const std::size_t shown = std::min(names.size(), kNamesShown);
    fmt::print(stderr, "Skipped ({}): {}{}\n", reason, fmt::join(std::span(names).first(shown), ", "),
               shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
  }
}

std::vector<quantjit::Problem> problems_of(const Projection& projection, qj_operation operation,
                                           const Selection& selection) {
  if (operation == QJ_DEQUANTIZE && projection.routed()) return {};
  if (operation != QJ_MATMUL && !projection.siblings.empty()) return {};
  // A model has each tensor in a plain projection too, which is enough to convert it.
  if (operation != QJ_MATMUL && !projection.uses.empty() && (projection.gated() || projection.form.combine)) return {};
  std::vector<quantjit::Problem> problems;
  for (const qj_layout layout : or_default(selection.layouts, {QJ_PACKED})) {
    for (const Types types : or_default(selection.types, {Types{}})) {
      if (operation == QJ_MATMUL && !projection.takes(types)) continue;
      if (operation == QJ_DEQUANTIZE && types.output == QJ_MXFP8) continue;
      if (operation == QJ_QUANTIZE && (types.input == QJ_MXFP8 || !projection.takes({.input = QJ_MXFP8}))) continue;
      const quantjit::Problem problem = projection.problem(operation, layout, types);
      if (std::ranges::find(problems, problem) == problems.end()) problems.push_back(problem);
    }
  }
  return problems;
}

}  // namespace qj::tools
