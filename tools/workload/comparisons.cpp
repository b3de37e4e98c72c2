#include "tools/workload/comparisons.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <stdexcept>

#include "tools/floats.hpp"

namespace qj::tools {

std::vector<Group> block_groups(const Projection& gated, const Selection& selection, std::optional<qj_type> hidden) {
  const Shape& shape = gated.shape;
  const qj_format_info& format = quantjit::format_by_id(gated.format);
  if (!gated.gated()) throw std::runtime_error("--block needs an activation other than none");
  if (shape.n % format.block_weights != 0)
    throw std::runtime_error(fmt::format("{} {}: N is the K of a block's down matrix, and must be a multiple of {}",
                                         format.name, shape.text(), format.block_weights));
  std::vector<Group> parts{{gated},
                           {make_projection(gated.format, {shape.n, shape.k, shape.experts, shape.top_k},
                                            {.per_slot = true, .combine = true})}};
  for (const Matrix& matrix : gated.matrices())
    parts.push_back({{matrix.format, {matrix.k, matrix.n, shape.experts, shape.top_k}}});
  for (Group& part : parts) part.projection.scale_layout = gated.scale_layout;
  for (const Types types : or_default(selection.types, {Types{}})) {
    const qj_type between = hidden.value_or(types.input);
    // No engine quantizes gate and up ahead of its activation.
    const Types plain{types.input, between == QJ_MXFP8 ? QJ_BF16 : between};
    const std::array<Types, 4> of_parts{{{types.input, between}, {between, types.output}, plain, plain}};
    for (const std::size_t part : {kGated, kDown}) parts[part].projection.require(of_parts.at(part));
    Selection narrowed = selection;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      narrowed.types = {of_parts.at(part)};
      add_cases(parts[part], QJ_MATMUL, narrowed, {});
    }
  }
  return parts;
}

std::vector<Group> sibling_groups(Group together, const Selection& selection) {
  if (together.cases.empty()) return {};
  Selection planned;
  planned.layouts = selection.layouts, planned.tokens = selection.tokens;
  std::ranges::copy_if(selection.types, std::back_inserter(planned.types),
                       [&](Types types) { return together.projection.takes(types); });
  std::vector<Group> groups{std::move(together)};
  for (const Projection& own : groups.front().projection.each_alone())
    add_cases(groups.emplace_back(Group{own}), QJ_MATMUL, planned, {});
  return groups;
}

std::string block_types_text(const quantjit::Problem& gated, const Case& down) {
  if (gated.input == gated.output) return down.types_text();
  return fmt::format("{}:{}:{}", kTypeNames.at(gated.input), kTypeNames.at(gated.output),
                     kTypeNames.at(down.problem.output));
}

}  // namespace qj::tools
