// The C API's calls on a prepared matmul. Unless one fails or is traced, it only compares numbers before it launches.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>

#include "runtime/api/operands.hpp"
#include "runtime/api/request.hpp"
#include "runtime/api/structs.hpp"
#include "runtime/launch_args.hpp"
#include "runtime/sibling_args.hpp"

using namespace qj;
using namespace qj::api;

namespace {

constexpr std::uint32_t kKnownFlags = QJ_CONSTANT_WEIGHTS | QJ_INPUT_PER_SLOT;

bool takes_up_scales(const qj_kernel& kernel) {
  return kernel.up_bytes > 0 && takes_scales(kernel.problem, kernel.problem.up_format);
}

void require_all_used(const qj_kernel& kernel, const qj_matmul_args& args) {
  const Problem& problem = kernel.problem;
  const auto only_if = [&](bool used, bool is_set, const char* name) { require_used(kernel, used, is_set, name); };
  only_if(kernel.up_bytes > 0, args.up_weights != nullptr, "up_weights");
  only_if(kernel.up_bytes > 0, args.up_bias != nullptr, "up_bias");
  only_if(kernel.up_bytes > 0, args.up_multiplier != nullptr, "up_multiplier");
  only_if(problem.activation == Activation::swiglu_clamped, args.clamp != nullptr, "clamp");
  only_if(problem.experts > 0, args.ids != nullptr, "ids");
  only_if(problem.experts > 0, (args.flags & QJ_INPUT_PER_SLOT) != 0, "QJ_INPUT_PER_SLOT");
  only_if(problem.combine, args.slot_weights != nullptr, "slot_weights");
  only_if(takes_scales(problem, problem.format), args.weight_scales != nullptr, "weight_scales");
  only_if(takes_up_scales(kernel), args.up_scales != nullptr, "up_scales");
  only_if(problem.scaled_input(), args.x_scales != nullptr, "x_scales");
  only_if(problem.scaled_output(), args.y_scales != nullptr, "y_scales");
  only_if(!kernel.siblings.empty(), args.siblings != nullptr, "siblings");
}

void require_sound(const qj_clamp& clamp) {
  require(clamp.limit >= 0, "the clamp's limit is {}, and must be from 0 to infinity", clamp.limit);
  require(std::isfinite(clamp.alpha) && std::isfinite(clamp.offset),
          "the clamp's alpha is {} and its offset {}, and both must be finite", clamp.alpha, clamp.offset);
}

/// Checks all that a matmul reads beside x, and that none of it is `written`.
void require_operands(const qj_kernel& kernel, const qj_matmul_args& args, const Region& written) {
  const Problem& problem = kernel.problem;
  require_apart(written, weights_of(kernel, "weights", args.weights, problem.packed));
  if (takes_scales(problem, problem.format))
    require_apart(written, weight_scales_of(problem, "weight_scales", args.weight_scales));
  if (takes_up_scales(kernel)) require_apart(written, weight_scales_of(problem, "up_scales", args.up_scales));
  if (problem.scaled_input())
    require_apart(written, scales_of("x_scales", args.x_scales, problem.input_scales(),
                                     args.tokens * rows_per_token(problem, args)));
  require_optional(written, "bias", args.bias, problem.matrices() * problem.matrix_rows());
  require_optional(written, "multiplier", args.multiplier, problem.matrices());
  if (kernel.up_bytes > 0) {
    require_apart(written, checked({"up_weights", args.up_weights, kernel.up_bytes}, kernel.up_alignment));
    require_optional(written, "up_bias", args.up_bias, problem.matrices() * problem.n);
    require_optional(written, "up_multiplier", args.up_multiplier, problem.matrices());
  }
  if (problem.experts > 0) require_array(written, "ids", args.ids, args.tokens * problem.top_k);
  if (problem.combine) require_array(written, "slot_weights", args.slot_weights, args.tokens * problem.top_k);
}

/// What a launch writes for one weight.
struct Results {
  Region y{"y", nullptr, 0};
  Region scales{"y_scales", nullptr, 0};
};

/// Checks them against the input and that weight's own operands, and fills in the stride.
Results results_of(const qj_kernel& kernel, qj_matmul_args& args, const Region& x) {
  const Problem& problem = kernel.problem;
  const std::int64_t rows = args.tokens * problem.output_rows();
  Results results{.y = rows_of("y", args.y, problem.output, rows, problem.n, args.y_stride)};
  require_apart(results.y, x);
  require_operands(kernel, args, results.y);
  if (problem.scaled_output()) {
    results.scales = scales_of("y_scales", args.y_scales, problem.output_scales(), rows);
    for (const Region& other : {x, results.y}) require_apart(results.scales, other);
    require_operands(kernel, args, results.scales);
  }
  return results;
}

/// Checks that nothing of one weight's is `written`.
void require_untouched(const qj_kernel& kernel, const qj_matmul_args& args, const Results& results,
                       const Region& written) {
  for (const Region& other : {results.y, results.scales}) require_apart(written, other);
  require_operands(kernel, args, written);
}

using SiblingArgs = std::array<qj_sibling_args, QJ_MAX_SIBLINGS>;

/// Checks each sibling as a matmul of its own, and then that no weight writes what is another's. `args` comes to point
/// at `siblings`, whose strides are filled in.
void read_siblings(const qj_kernel& kernel, qj_matmul_args& args, SiblingArgs& siblings, const Region& x,
                   const Region& workspace, const Results& first) {
  constexpr std::array kYs{"the first y", "siblings[0].y", "siblings[1].y", "siblings[2].y"};
  constexpr std::array kScales{"the first y_scales", "siblings[0].y_scales", "siblings[1].y_scales",
                               "siblings[2].y_scales"};
  std::copy_n(&given(args.siblings, "siblings"), kernel.siblings.size(), siblings.begin());
  args.siblings = siblings.data();
  std::array<Results, 1 + QJ_MAX_SIBLINGS> results{first};
  std::size_t weight = 1;
  try {
    for (; weight <= kernel.siblings.size(); ++weight) {
      const qj_kernel& sibling = kernel.siblings[weight - 1];
      qj_matmul_args own = args_of_weight(args, weight);
      require_all_used(sibling, own);
      results.at(weight) = results_of(sibling, own, x);
      siblings.at(weight - 1).y_stride = own.y_stride;
      require_untouched(sibling, own, results.at(weight), workspace);
    }
    for (weight = 0; weight <= kernel.siblings.size(); ++weight) {
      const qj_kernel& reader = weight == 0 ? kernel : kernel.siblings[weight - 1];
      const qj_matmul_args own = args_of_weight(args, weight);
      for (std::size_t other = 0; other <= kernel.siblings.size(); ++other) {
        const auto& [y, scales] = results.at(other);
        if (other == weight) continue;
        require_untouched(reader, own, results.at(weight), {kYs.at(other), y.start, y.bytes});
        if (scales.bytes > 0)
          require_untouched(reader, own, results.at(weight), {kScales.at(other), scales.start, scales.bytes});
      }
    }
  } catch (const std::invalid_argument& error) {
    if (weight == 0) throw;
    throw std::invalid_argument(fmt::format("siblings[{}]: {}", weight - 1, error.what()));
  }
}

/// With strides filled in and the workspace cut to what is of use, unless there are no tokens. `siblings` is room for
/// what the result points at.
qj_matmul_args read_matmul(const qj_kernel& kernel, const qj_matmul_args* from, SiblingArgs& siblings) {
  const Problem& problem = kernel.problem;
  qj_matmul_args args = read_struct(from);
  require_tokens(problem, args.tokens, 0, "tokens");
  require(args.beta == 0 || args.beta == 1, "beta is {}, and must be 0 or 1", args.beta);
  require(args.beta == 0 || !problem.scaled_output(), "beta is 1, and must be 0: nothing can be added to MXFP8 output");
  require((args.flags & ~kKnownFlags) == 0, "flags has the unknown bits {:#x}", args.flags & ~kKnownFlags);
  require(args.max_blocks >= 0, "max_blocks is {}, and must not be negative", args.max_blocks);
  require_all_used(kernel, args);
  if (args.clamp != nullptr) require_sound(*args.clamp);
  if (args.tokens == 0) return args;

  const Region x =
      rows_of("x", args.x, problem.input, args.tokens * rows_per_token(problem, args), problem.k, args.x_stride);
  const Results results = results_of(kernel, args, x);
  args.workspace_bytes = std::min(args.workspace_bytes, kernel.kernel->workspace_bytes(args.tokens));
  Region workspace{"workspace", nullptr, 0};
  if (args.workspace_bytes > 0) {
    workspace = checked({"workspace", args.workspace, args.workspace_bytes}, QJ_ALIGNMENT);
    require_apart(workspace, x);
    require_untouched(kernel, args, results, workspace);
  }
  if (!kernel.siblings.empty()) read_siblings(kernel, args, siblings, x, workspace, results);
  return args;
}

[[gnu::cold]] void trace_matmul(const qj_kernel& kernel, const qj_matmul_args& args) {
  trace(kernel, fmt::format(" tokens={}{}", args.tokens, kernel.kernel->explain(args)));
}

/// A part finds its scales from a pointer to its first row's. In tiles of 128 rows that takes a part which starts on a
/// tile, or one whose rows are a power of two, and so are numbered by bits that its first row does not use.
std::int64_t fewest_at_once(const Problem& problem, const qj_matmul_args& args) {
  const int rows = std::max(problem.tiled_input_scales ? rows_per_token(problem, args) : 1,
                            problem.tiled_output_scales ? problem.output_rows() : 1);
  if (std::has_single_bit<unsigned>(rows)) return 1;
  return std::min<std::int64_t>(args.tokens, gpu::ScaleOrder::kRows / std::gcd(rows, gpu::ScaleOrder::kRows));
}

/// How many tokens to launch at a time in a workspace that is too small for all: a power of two, or a multiple of 128.
/// Throws if too few fit.
std::int64_t tokens_at_once(const qj_kernel& kernel, const qj_matmul_args& args) {
  const auto least = [&](std::int64_t tokens) { return kernel.kernel->least_workspace_bytes(tokens); };
  const auto counts = std::views::iota(1, static_cast<int>(args.tokens));
  const std::int64_t most =
      std::ranges::partition_point(counts, [&](int tokens) { return least(tokens) <= args.workspace_bytes; }) -
      counts.begin();
  const std::int64_t fewest = fewest_at_once(kernel.problem, args);
  require(most >= fewest, "the workspace has {} bytes, and {} needs at least {}{}; {} tokens run fastest with {}",
          args.workspace_bytes, kernel.description, least(fewest),
          fewest > 1 ? " to keep its tiles of scales whole" : "", args.tokens,
          kernel.kernel->workspace_bytes(args.tokens));
  // Kernels' own tiles of tokens are powers of two up to this, or near them, and a part of one costs as much as all.
  constexpr std::uint64_t kLargestTile = 128;
  const auto tile = static_cast<std::int64_t>(std::min(std::bit_floor<std::uint64_t>(most), kLargestTile));
  return most / tile * tile;
}

/// Of the output of a matmul, or of a sibling.
void skip_rows(const Problem& problem, auto& args, int rows) {
  args.y = static_cast<std::byte*>(args.y) + rows * args.y_stride * bytes_of(problem.output);
  if (problem.scaled_output())
    args.y_scales = static_cast<std::byte*>(args.y_scales) + problem.output_scales().of_row(rows);
}

/// Tokens do not depend on each other, and the stream orders their uses of the workspace.
[[gnu::cold]] void matmul_in_parts(const qj_kernel& kernel, const qj_matmul_args& all, qj_stream stream) {
  const std::int64_t at_once = tokens_at_once(kernel, all);
  const Problem& problem = kernel.problem;
  for (std::int64_t first = 0; first < all.tokens; first += at_once) {
    qj_matmul_args part = all;
    SiblingArgs siblings{};
    part.siblings = siblings.data();
    part.tokens = std::min(at_once, all.tokens - first);
    const auto x_row = static_cast<int>(first * rows_per_token(problem, all));
    const auto y_row = static_cast<int>(first * problem.output_rows());
    part.x = static_cast<const std::byte*>(all.x) + x_row * all.x_stride * bytes_of(problem.input);
    if (problem.scaled_input())
      part.x_scales = static_cast<const std::byte*>(all.x_scales) + problem.input_scales().of_row(x_row);
    skip_rows(problem, part, y_row);
    for (std::size_t i = 0; i < kernel.siblings.size(); ++i) {
      siblings.at(i) = all.siblings[i];
      skip_rows(kernel.siblings[i].problem, siblings.at(i), y_row);
    }
    if (problem.experts > 0) part.ids = all.ids + first * problem.top_k;
    if (problem.combine) part.slot_weights = all.slot_weights + first * problem.top_k;
    if (first == 0 && is_traced(kernel))
      trace(kernel, fmt::format(" tokens={}, {} at a time to fit a workspace of {} bytes{}", all.tokens, at_once,
                                all.workspace_bytes, kernel.kernel->explain(part)));
    kernel.kernel->matmul(part, stream);
  }
}

}  // namespace

qj_matmul_args api::read_matmul_args(const qj_kernel& kernel, const qj_matmul_args* args) {
  SiblingArgs none;
  return read_matmul(kernel, args, none);
}

qj_status qj_packed_bytes(const qj_kernel* kernel, size_t* bytes) {
  return guard([&] {
    std::size_t& size = result(bytes, "bytes");
    size = given(kernel, "kernel").packed_bytes;
  });
}

qj_status qj_workspace_bytes(const qj_kernel* kernel, int64_t max_tokens, size_t* bytes) {
  return guard([&] {
    std::size_t& size = result(bytes, "bytes");
    const qj_kernel& matmul = kernel_for(Operation::matmul, kernel);
    require_tokens(matmul.problem, max_tokens, 0, "max_tokens");
    if (max_tokens > 0) size = matmul.kernel->workspace_bytes(max_tokens);
  });
}

qj_status qj_kernel_plan(const qj_kernel* kernel, int64_t tokens, const char** plan) {
  return guard([&] {
    const char*& line = result(plan, "plan");
    const qj_kernel& matmul = kernel_for(Operation::matmul, kernel);
    require_tokens(matmul.problem, tokens, 1, "tokens");
    line = matmul.kernel->plan(tokens).c_str();
  });
}

qj_status qj_matmul(const qj_kernel* kernel, const qj_matmul_args* args, qj_stream stream) {
  return guard([&] {
    const qj_kernel& matmul = kernel_for(Operation::matmul, kernel);
    SiblingArgs siblings;
    const qj_matmul_args launch = read_matmul(matmul, args, siblings);
    if (launch.tokens == 0) return;
    if (!matmul.kernel->fits(launch)) [[unlikely]] {
      matmul_in_parts(matmul, launch, stream);
      return;
    }
    if (is_traced(matmul)) trace_matmul(matmul, launch);
    matmul.kernel->matmul(launch, stream);
  });
}

qj_status qj_matmul_slice(const qj_kernel* kernel, const qj_matmul_args* args, int32_t stage, int32_t slice,
                          int32_t slices) {
  return guard([&] {
    const qj_kernel& matmul = kernel_for(Operation::matmul, kernel);
    require(!matmul.is_gpu, "only a CPU kernel runs in slices, and this one is for a GPU");
    require_range(stage, 0, QJ_STAGES - 1, "stage");
    require_range(slices, 1, kMaxExtent, "slices");
    require_range(slice, 0, slices - 1, "slice");
    SiblingArgs siblings;
    const qj_matmul_args launch = read_matmul(matmul, args, siblings);
    if (launch.tokens == 0) return;
    // Every token's activations are kept from one stage to the next.
    require(matmul.kernel->fits(launch), "the workspace has {} bytes, and {} tokens of {} need {} to run in slices",
            launch.workspace_bytes, launch.tokens, matmul.description, matmul.kernel->workspace_bytes(launch.tokens));
    if (is_traced(matmul) && stage == 0 && slice == 0) trace_matmul(matmul, launch);
    matmul.kernel->matmul_slice(launch, stage, slice, slices);
  });
}
