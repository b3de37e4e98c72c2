// Which projections a command works on, and how: the options that prewarm, bench, check and emit share.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <quantjit/quantjit.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "tools/workload/projection.hpp"

namespace qj::tools {

inline constexpr std::array<std::string_view, 5> kOperationNames{"matmul", "pack", "unpack", "dequantize", "quantize"};
inline constexpr std::array<std::string_view, 2> kLayoutNames{"unpacked", "packed"};

/// Throws if the form is only for experts, and no shape has any.
void require_experts_for(const Form& form, const std::vector<Shape>& shapes);

/// Throws if there are siblings, and too many of them or a shape with experts.
void require_room_for(const std::vector<Sibling>& siblings, const std::vector<Shape>& shapes);

/// With a model, `formats` and `shapes` filter its projections, and `activations` gate those that it gates. Without
/// one, they name the projections, with `form` and `siblings`.
struct Selection {
  std::string model;
  std::vector<std::string> tensors;  // glob patterns; empty for all
  std::vector<qj_format> formats;
  std::vector<Shape> shapes;
  std::vector<qj_activation> activations;
  Form form;  // but for its activation
  std::vector<Sibling> siblings;
  std::vector<qj_operation> operations;
  std::vector<qj_layout> layouts;
  std::vector<Types> types;
  std::vector<qj_scale_layout> scale_layouts;
  std::vector<std::int64_t> tokens;
  std::vector<std::string> plans;
  int candidates = 0;
  bool families = false;
};

/// An option that was not given takes its default.
template <class T>
std::vector<T> or_default(const std::vector<T>& given, const std::vector<T>& fallback) {
  return given.empty() ? fallback : given;
}

/// The distinct projections of every tensor that is not skipped.
std::vector<Projection> projections_of(const Model& model);

struct Skipped {
  std::string name;
  std::string reason;
};

/// What a selection comes to.
struct Projections {
  std::optional<Model> model;
  std::vector<Projection> chosen;
  std::vector<Skipped> skipped;
};

/// Throws if the options match nothing. A model may still have no matrix that has kernels.
Projections select_projections(const Selection& selection);
/// One line on stderr for each reason.
void report_skipped(const std::vector<Skipped>& skipped);

/// The distinct problems of one operation on a projection, over the selected layouts and types. Experts have none to
/// dequantize, and types that the operation or the shape cannot have are left out.
std::vector<quantjit::Problem> problems_of(const Projection& projection, qj_operation operation,
                                           const Selection& selection);

}  // namespace qj::tools
