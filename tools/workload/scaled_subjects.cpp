#include "tools/workload/scaled_subjects.hpp"

#include <algorithm>
#include <array>

namespace qj::tools {
namespace {

struct Variant {
  const char* format;
  Shape shape;
  Form form;
  Types types;
  qj_scale_layout scale_layout;
};

/// No row of scales fills its last tile, and no matrix its last tile of rows.
constexpr std::array<Variant, 5> kVariants{{
    {"MXFP8", {1312, 288}, {}, {QJ_MXFP8, QJ_BF16}, QJ_SCALES_128X4},
    {"MXFP8", {672, 288}, {.activation = QJ_SWIGLU_CLAMPED}, {QJ_MXFP8, QJ_MXFP8}, QJ_SCALES_LINEAR},
    {"MXFP8", {672, 288, 5, 3}, {.per_slot = true, .combine = true}, {QJ_MXFP8, QJ_MXFP8}, QJ_SCALES_128X4},
    {"Q4_0", {672, 288}, {}, {QJ_MXFP8, QJ_MXFP8}, QJ_SCALES_LINEAR},
    {"Q4_0", {672, 288, 5, 3}, {.activation = QJ_SWIGLU}, {QJ_F16, QJ_MXFP8}, QJ_SCALES_128X4},
}};

}  // namespace

std::vector<Subject> scaled_subjects(const Selection& selection) {
  std::vector<Subject> subjects;
  const auto add = [&](const Variant& variant, Selection narrowed, const std::vector<qj_operation>& operations) {
    const qj_format format = quantjit::format_by_name(variant.format).id;
    std::erase_if(narrowed.operations, [&](qj_operation one) { return std::ranges::count(operations, one) == 0; });
    if (narrowed.operations.empty() || std::ranges::count(or_default(selection.formats, {format}), format) == 0) return;
    for (const qj_scale_layout layout : or_default(selection.scale_layouts, {variant.scale_layout}))
      subjects.push_back({{format, variant.shape, variant.form, {}, layout}, narrowed});
  };
  for (std::size_t index = 0; index < kVariants.size(); ++index) {
    const Variant& variant = kVariants.at(index);
    Selection narrowed = selection;
    narrowed.types = or_default(selection.types, {variant.types});
    std::erase_if(narrowed.types, [](Types types) { return types.input != QJ_MXFP8 && types.output != QJ_MXFP8; });
    if (narrowed.types.empty()) continue;
    if (index == 0) {
      add(variant, narrowed, {QJ_MATMUL, QJ_PACK, QJ_UNPACK, QJ_DEQUANTIZE});
      continue;
    }
    narrowed.layouts = {selection.layouts.at(index % selection.layouts.size())};
    add(variant, narrowed, {QJ_MATMUL});
  }
  Selection floats = selection;
  floats.types = or_default(selection.types, {{QJ_F32}, {QJ_F16}, {QJ_BF16}});
  for (const Variant& variant : {kVariants[0], Variant{"MXFP8", {96, 32}, {}, {}, QJ_SCALES_LINEAR}})
    add(variant, floats, {QJ_QUANTIZE});
  return subjects;
}

}  // namespace qj::tools
