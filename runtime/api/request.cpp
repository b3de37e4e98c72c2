#include "runtime/api/request.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "codegen/cuda/tcgen05_family.hpp"
#include "runtime/api/boundary.hpp"
#include "runtime/api/structs.hpp"
#include "runtime/cuda/backend.hpp"
#include "runtime/error.hpp"
#include "runtime/host/backend.hpp"

namespace qj::api {
namespace {

/// The C enumerations list their values in the same order as ours.
template <class Ours, class Theirs>
Ours convert(Theirs value, Theirs last, const char* name) {
  require_range(static_cast<int>(value), 0, last, name);
  return static_cast<Ours>(value);
}

const Format& format_for(qj_format id, std::int64_t k) {
  const Format& format = format_of(id);
  require(k % format.block_weights == 0, "k is {}, and must be a multiple of {}'s block of {} weights", k, format.name,
          format.block_weights);
  return format;
}

void read_gating(const qj_problem& from, Problem& problem) {
  const auto activation = convert<Activation>(from.activation, QJ_SWIGLU_CLAMPED, "activation");
  const auto weights = convert<qj_gated_weights>(from.gated_weights, QJ_FUSED_WEIGHT, "gated_weights");
  require(weights == QJ_MIXED_WEIGHTS || from.up_format == 0 || from.up_format == from.format,
          "up_format differs from format, and gated_weights is not QJ_MIXED_WEIGHTS");
  if (activation == Activation::none) {
    require(weights == QJ_TWO_WEIGHTS, "gated_weights is set, and there is no activation");
    return;
  }
  require(problem.operation != Operation::dequantize, "an activation was given, and dequantize takes none");
  const bool fused = weights == QJ_FUSED_WEIGHT;
  if (fused) require_range(problem.n, 1, kMaxExtent / 2, "n of a fused weight");
  if (problem.operation != Operation::matmul) {
    if (fused) problem.n *= 2;
    return;
  }
  problem.activation = activation;
  problem.fused_weight = fused;
  problem.up_format = weights == QJ_MIXED_WEIGHTS ? &format_for(from.up_format, problem.k) : problem.format;
}

void read_experts(const qj_problem& from, Problem& problem) {
  require_range(problem.experts = from.experts, 0, QJ_MAX_EXPERTS, "experts");
  if (from.experts == 0) {
    require(from.top_k == 0 && from.combine == 0, "{} is set, and there are no experts",
            from.top_k != 0 ? "top_k" : "combine");
    return;
  }
  require(problem.operation != Operation::dequantize,
          "experts were given, and dequantize takes one matrix: point it at one expert's bytes");
  if (problem.operation != Operation::matmul) return;
  // A token may choose an expert twice, so top_k may exceed their number.
  require_range(problem.top_k = from.top_k, 1, QJ_MAX_TOP_K, "top_k");
  problem.combine = from.combine != 0;
}

void read_siblings(const qj_problem& from, Problem& problem) {
  require_range(from.sibling_count, 0, QJ_MAX_SIBLINGS, "sibling_count");
  if (from.sibling_count == 0) return;
  require(problem.operation == Operation::matmul && !problem.gated() && problem.experts == 0,
          "siblings were given, and only a matmul that is not gated and has no experts takes them");
  for (const auto& [format, n] : std::span(&given(from.siblings, "siblings"), from.sibling_count)) {
    require_range(n, 1, kMaxExtent, "a sibling's n");
    problem.siblings.push_back({&format_for(format, problem.k), n});
  }
}

void read_weights(const qj_problem& from, Problem& problem) {
  require_range(problem.n = from.n, 1, kMaxExtent, "n");
  problem.format = &format_for(from.format, from.k);
  read_gating(from, problem);
  read_experts(from, problem);
  read_siblings(from, problem);
  if (problem.operation == Operation::matmul || problem.operation == Operation::dequantize)
    problem.packed = convert<bool>(from.layout, QJ_PACKED, "layout");
}

void read_types(const qj_problem& from, Problem& problem) {
  const bool is_matmul = problem.operation == Operation::matmul;
  const qj_type last = is_matmul ? QJ_MXFP8 : QJ_BF16;
  if (is_matmul || problem.operation == Operation::quantize)
    problem.input = convert<FloatType>(from.input, last, "the input type");
  if (is_matmul || problem.operation == Operation::dequantize)
    problem.output = convert<FloatType>(from.output, last, "the output type");
  if (problem.operation == Operation::quantize) problem.output = FloatType::e4m3;
}

void read_scales(const qj_problem& from, Problem& problem) {
  const auto require_blocks = [](std::int64_t width, const char* name) {
    require(width % gpu::kScaledCodes == 0, "{} is {}, and rows of MXFP8 must be a multiple of 32", name, width);
  };
  if (problem.scaled_input() || problem.operation == Operation::quantize) require_blocks(problem.k, "k");
  if (problem.scaled_output()) {
    require_blocks(problem.n, "n");
    for (const Sibling& sibling : problem.siblings) require_blocks(sibling.n, "a sibling's n");
  }
  const auto apart = [](const Format* format) { return format != nullptr && format->scales_apart; };
  const bool scaled_weights = apart(problem.format) || apart(problem.up_format) ||
                              std::ranges::any_of(problem.siblings, apart, &Sibling::format);
  problem.tiled_weight_scales =
      convert<bool>(from.weight_scales, QJ_SCALES_128X4, "weight_scales") && scaled_weights && !problem.packed;
  problem.tiled_input_scales =
      convert<bool>(from.input_scales, QJ_SCALES_128X4, "input_scales") && problem.scaled_input();
  problem.tiled_output_scales =
      convert<bool>(from.output_scales, QJ_SCALES_128X4, "output_scales") && problem.scaled_output();
}

Request read_request(const Settings& settings, const qj_problem& from) {
  Request request{.problem = {}, .plan = from.plan != nullptr ? from.plan : ""};
  Problem& problem = request.problem;
  problem.operation = convert<Operation>(from.operation, QJ_QUANTIZE, "operation");
  require_range(problem.k = from.k, 1, kMaxExtent, "k");
  if (problem.operation != Operation::quantize) read_weights(from, problem);
  read_types(from, problem);
  read_scales(from, problem);

  const bool is_matmul = problem.operation == Operation::matmul;
  if (is_matmul) {
    request.preferences = static_cast<const Preferences&>(settings);
    request.prefill = static_cast<const PrefillRules&>(settings);
  }
  require(is_matmul || request.plan.empty(), "a plan was given for {}, and only a matmul takes one",
          name_of(problem.operation));
  return request;
}

}  // namespace

const Format& format_of(qj_format id) {
  if (const Format* format = find_format(id)) return *format;
  std::vector<std::string> known;
  for (const Format& format : formats()) known.push_back(fmt::format("{} ({})", format.name, format.id));
  throw Error(QJ_UNSUPPORTED, fmt::format("no format has the id {}; there are {}", id, fmt::join(known, ", ")));
}

void require_tokens(const Problem& problem, std::int64_t tokens, std::int64_t least, const char* name) {
  require_range(tokens, least, kMaxExtent, name);
  require(tokens * problem.slots() <= kMaxExtent, "{} is {} and top_k is {}, and their product must be at most {}",
          name, tokens, problem.top_k, kMaxExtent);
}

std::vector<Request> read_requests(const Settings& settings, const qj_problem* problems, std::size_t count) {
  std::vector<Request> requests;
  const qj_problem* problem = problems;
  for (std::size_t index = 0; index < count; ++index) {
    try {
      requests.push_back(read_request(settings, read_struct(problem)));
    } catch (const std::invalid_argument& error) {
      if (count == 1) throw;
      throw std::invalid_argument(fmt::format("problems[{}]: {}", index, error.what()));
    }
    // The caller's array has the caller's element size.
    problem = reinterpret_cast<const qj_problem*>(reinterpret_cast<const char*>(problem) + problems->size);
  }
  return requests;
}

void apply_plan_setting(const std::shared_ptr<Library>& library, std::string_view target, std::span<Request> requests,
                        const Device* device) {
  const std::string& plan = library->settings().plan;
  if (plan.empty()) return;
  // A setting outlives the reason it was made for, and reaches every program.
  if (const std::string family(cuda::kTcgen05Name);
      device != nullptr && plan_matches(plan, family) && device->verdict(family) == QJ_FAILED) {
    library->log().warn_once(fmt::format(
        "QUANTJIT_PLAN names {}, which failed `quantjit check` on this kind of card; using the planner's choice",
        family));
    return;
  }
  for (Request& request : requests) {
    if (request.problem.operation != Operation::matmul || !request.plan.empty()) continue;
    try {
      // Only its family can judge a plan, which it does as it writes the source.
      request.plan = plan;
      if (device != nullptr)
        static_cast<void>(device->outline(request));
      else
        static_cast<void>(open_toolchain(library, target)->recipes(request));
    } catch (const std::invalid_argument& error) {
      request.plan.clear();
      library->log().warn_once(
          fmt::format("QUANTJIT_PLAN is \"{}\", and must be the words of a plan that can serve {} on {} "
                      "({}); using the planner's choice wherever it cannot",
                      plan, describe(request.problem), target, error.what()),
          "QUANTJIT_PLAN");
    }
  }
}

std::unique_ptr<Toolchain> open_toolchain(const std::shared_ptr<Library>& library, std::string_view target) {
  if (auto toolchain = host::open_toolchain(library, target)) return toolchain;
  if (auto toolchain = cuda::open_toolchain(library, target)) return toolchain;
  throw Error(QJ_UNSUPPORTED,
              fmt::format("there is no target \"{}\"; there are {}", target, fmt::join(target_names(), ", ")));
}

}  // namespace qj::api
