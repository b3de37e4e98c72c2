// The C API's calls on a prepared kernel. Unless one fails or is traced, it only compares numbers before it launches.
#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <ranges>

#include "runtime/api/boundary.hpp"
#include "runtime/api/handles.hpp"
#include "runtime/api/request.hpp"
#include "runtime/api/structs.hpp"

using namespace qj;
using namespace qj::api;

namespace {

/// Kernels may hold a stride in 32 bits, and its product with a token count then fits 64.
constexpr std::int64_t kMaxStride = std::numeric_limits<std::int32_t>::max();
constexpr std::uint32_t kKnownFlags = QJ_CONSTANT_WEIGHTS | QJ_INPUT_PER_SLOT;

/// Bytes that a launch is sure to touch.
struct Region {
  const char* name;
  const void* start;
  std::size_t bytes;
};

void require_apart(const Region& written, const Region& other) {
  const auto first = reinterpret_cast<std::uintptr_t>(written.start);
  const auto second = reinterpret_cast<std::uintptr_t>(other.start);
  require(first >= second + other.bytes || second >= first + written.bytes, "{} overlaps {}", written.name, other.name);
}

Region checked(const Region& region, std::size_t alignment) {
  require_buffer(region.start, alignment, region.name);
  return region;
}

Region weights_of(const qj_kernel& kernel, const char* name, const void* start, bool packed) {
  return checked({name, start, packed ? kernel.packed_bytes : kernel.unpacked_bytes}, kernel.weight_alignment);
}

/// Fills in a stride of 0. Padded rows may interleave with another buffer's, so only the first row is claimed then.
Region rows_of(const char* name, const void* start, FloatType type, std::int64_t rows, std::int64_t width,
               std::int64_t& stride) {
  if (stride == 0) stride = width;
  require(stride >= width && stride <= kMaxStride, "{}_stride is {}, and must be 0 or from {} (a row) to {}", name,
          stride, width, kMaxStride);
  const std::int64_t elements = stride == width ? rows * width : width;
  return checked({name, start, static_cast<std::size_t>(elements * bytes_of(type))}, bytes_of(type));
}

template <class Element>
void require_array(const Region& written, const char* name, const Element* start, std::int64_t count) {
  require_apart(written, checked({name, start, count * sizeof(Element)}, sizeof(Element)));
}

/// Of an input that may be NULL.
template <class Element>
void require_optional(const Region& written, const char* name, const Element* start, std::int64_t count) {
  if (start != nullptr) require_array(written, name, start, count);
}

const qj_kernel& kernel_for(Operation operation, const qj_kernel* handle) {
  const qj_kernel& kernel = given(handle, "kernel");
  if (kernel.problem.operation != operation) [[unlikely]]
    require(false, "this call needs a {} kernel, and was given one for {}", name_of(operation), kernel.description);
  return kernel;
}

/// An argument that nothing would read means that the caller prepared another problem than they think.
void require_all_used(const qj_kernel& kernel, const qj_matmul_args& args) {
  const Problem& problem = kernel.problem;
  const auto only_if = [&](bool used, bool is_set, const char* name) {
    require(used || !is_set, "{} is set, and {} has no use for it", name, kernel.description);
  };
  only_if(kernel.up_bytes > 0, args.up_weights != nullptr, "up_weights");
  only_if(kernel.up_bytes > 0, args.up_bias != nullptr, "up_bias");
  only_if(kernel.up_bytes > 0, args.up_multiplier != nullptr, "up_multiplier");
  only_if(problem.activation == Activation::swiglu_clamped, args.clamp != nullptr, "clamp");
  only_if(problem.experts > 0, args.ids != nullptr, "ids");
  only_if(problem.experts > 0, (args.flags & QJ_INPUT_PER_SLOT) != 0, "QJ_INPUT_PER_SLOT");
  only_if(problem.combine, args.slot_weights != nullptr, "slot_weights");
}

void require_sound(const qj_clamp& clamp) {
  require(clamp.limit >= 0, "the clamp's limit is {}, and must be from 0 to infinity", clamp.limit);
  require(std::isfinite(clamp.alpha) && std::isfinite(clamp.offset),
          "the clamp's alpha is {} and its offset {}, and both must be finite", clamp.alpha, clamp.offset);
}

/// Of x, for each token.
int input_rows(const Problem& problem, const qj_matmul_args& args) {
  return (args.flags & QJ_INPUT_PER_SLOT) != 0 ? problem.top_k : 1;
}

/// Checks all that a matmul reads beside x, and that none of it is `written`.
void require_operands(const qj_kernel& kernel, const qj_matmul_args& args, const Region& written) {
  const Problem& problem = kernel.problem;
  require_apart(written, weights_of(kernel, "weights", args.weights, problem.packed));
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

/// With strides filled in and the workspace cut to what is of use, unless there are no tokens.
qj_matmul_args read_matmul(const qj_kernel& kernel, const qj_matmul_args* from) {
  const Problem& problem = kernel.problem;
  qj_matmul_args args = read_struct(from);
  require_tokens(problem, args.tokens, 0, "tokens");
  require(args.beta == 0 || args.beta == 1, "beta is {}, and must be 0 or 1", args.beta);
  require((args.flags & ~kKnownFlags) == 0, "flags has the unknown bits {:#x}", args.flags & ~kKnownFlags);
  require(args.max_blocks >= 0, "max_blocks is {}, and must not be negative", args.max_blocks);
  require_all_used(kernel, args);
  if (args.clamp != nullptr) require_sound(*args.clamp);
  if (args.tokens == 0) return args;

  const Region x =
      rows_of("x", args.x, problem.input, args.tokens * input_rows(problem, args), problem.k, args.x_stride);
  const Region y = rows_of("y", args.y, problem.output, args.tokens * problem.output_rows(), problem.n, args.y_stride);
  require_apart(y, x);
  require_operands(kernel, args, y);

  args.workspace_bytes = std::min(args.workspace_bytes, kernel.kernel->workspace_bytes(args.tokens));
  if (args.workspace_bytes > 0) {
    const Region workspace = checked({"workspace", args.workspace, args.workspace_bytes}, QJ_ALIGNMENT);
    for (const Region& other : {x, y}) require_apart(workspace, other);
    require_operands(kernel, args, workspace);
  }
  return args;
}

bool is_traced(const qj_kernel& kernel) { return kernel.owner.library->settings().trace; }

[[gnu::cold]] void trace(const qj_kernel& kernel, std::string_view details = "") {
  kernel.owner.library->log().trace(
      fmt::format("{}: {}{}", kernel.owner.device->info().name, kernel.description, details));
}

[[gnu::cold]] void trace_matmul(const qj_kernel& kernel, const qj_matmul_args& args) {
  trace(kernel, fmt::format(" tokens={}{}", args.tokens, kernel.kernel->explain(args)));
}

/// How many tokens to launch at a time in a workspace that is too small for all. Throws if not even one fits.
std::int64_t tokens_at_once(const qj_kernel& kernel, const qj_matmul_args& args) {
  const auto least = [&](std::int64_t tokens) { return kernel.kernel->least_workspace_bytes(tokens); };
  const auto counts = std::views::iota(1, static_cast<int>(args.tokens));
  const std::int64_t most =
      std::ranges::partition_point(counts, [&](int tokens) { return least(tokens) <= args.workspace_bytes; }) -
      counts.begin();
  require(most > 0, "the workspace has {} bytes, and {} needs at least {}; {} tokens run fastest with {}",
          args.workspace_bytes, kernel.description, least(1), args.tokens, kernel.kernel->workspace_bytes(args.tokens));
  // Kernels' own tiles of tokens are powers of two up to this, or near them, and a part of one costs as much as all.
  constexpr std::uint64_t kLargestTile = 128;
  const auto tile = static_cast<std::int64_t>(std::min(std::bit_floor<std::uint64_t>(most), kLargestTile));
  return most / tile * tile;
}

/// Tokens do not depend on each other, and the stream orders their uses of the workspace.
[[gnu::cold]] void matmul_in_parts(const qj_kernel& kernel, const qj_matmul_args& all, qj_stream stream) {
  const std::int64_t at_once = tokens_at_once(kernel, all);
  const Problem& problem = kernel.problem;
  qj_matmul_args part = all;
  for (std::int64_t first = 0; first < all.tokens; first += at_once) {
    part.tokens = std::min(at_once, all.tokens - first);
    part.x = static_cast<const std::byte*>(all.x) +
             first * input_rows(problem, all) * all.x_stride * bytes_of(problem.input);
    part.y = static_cast<std::byte*>(all.y) + first * problem.output_rows() * all.y_stride * bytes_of(problem.output);
    if (problem.experts > 0) part.ids = all.ids + first * problem.top_k;
    if (problem.combine) part.slot_weights = all.slot_weights + first * problem.top_k;
    if (first == 0 && is_traced(kernel))
      trace(kernel, fmt::format(" tokens={}, {} at a time to fit a workspace of {} bytes{}", all.tokens, at_once,
                                all.workspace_bytes, kernel.kernel->explain(part)));
    kernel.kernel->matmul(part, stream);
  }
}

qj_status convert(Operation operation, const qj_kernel* handle, const void* from, void* to, void* scales,
                  qj_stream stream) {
  return guard([&] {
    const qj_kernel& kernel = kernel_for(operation, handle);
    const bool packs = operation == Operation::pack;
    const Region unpacked = weights_of(kernel, "unpacked", packs ? from : to, false);
    const Region packed = weights_of(kernel, "packed", packs ? to : from, true);
    if (kernel.is_gpu || from != to) require_apart(packed, unpacked);
    if (is_traced(kernel)) trace(kernel);
    kernel.kernel->convert(from, to, scales, stream);
  });
}

}  // namespace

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
    const qj_matmul_args launch = read_matmul(matmul, args);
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
    const qj_matmul_args launch = read_matmul(matmul, args);
    if (launch.tokens == 0) return;
    // Every token's activations are kept from one stage to the next.
    require(matmul.kernel->fits(launch), "the workspace has {} bytes, and {} tokens of {} need {} to run in slices",
            launch.workspace_bytes, launch.tokens, matmul.description, matmul.kernel->workspace_bytes(launch.tokens));
    if (is_traced(matmul) && stage == 0 && slice == 0) trace_matmul(matmul, launch);
    matmul.kernel->matmul_slice(launch, stage, slice, slices);
  });
}

qj_status qj_pack(const qj_kernel* kernel, const void* unpacked, const void* scales, void* packed, qj_stream stream) {
  return convert(Operation::pack, kernel, unpacked, packed, const_cast<void*>(scales), stream);
}

qj_status qj_unpack(const qj_kernel* kernel, const void* packed, void* unpacked, void* scales, qj_stream stream) {
  return convert(Operation::unpack, kernel, packed, unpacked, scales, stream);
}

qj_status qj_dequantize(const qj_kernel* kernel, const qj_dequantize_args* args, qj_stream stream) {
  return guard([&] {
    const qj_kernel& dequantize = kernel_for(Operation::dequantize, kernel);
    const Problem& problem = dequantize.problem;
    qj_dequantize_args launch = read_struct(args);
    if (launch.rows == nullptr) {
      require(launch.row_count == 0 || launch.row_count == problem.n,
              "rows is NULL, which means all {} rows, but row_count is {}", problem.n, launch.row_count);
      launch.row_count = problem.n;
    }
    require_range(launch.row_count, 0, kMaxExtent, "row_count");
    if (launch.row_count == 0) return;

    const Region y = rows_of("y", launch.y, problem.output, launch.row_count, problem.k, launch.y_stride);
    require_apart(y, weights_of(dequantize, "weights", launch.weights, problem.packed));
    require_optional(y, "rows", launch.rows, launch.row_count);
    require_optional(y, "multiplier", launch.multiplier, 1);
    if (is_traced(dequantize)) trace(dequantize, fmt::format(" rows={}", launch.row_count));
    dequantize.kernel->dequantize(launch, stream);
  });
}

qj_status qj_quantize(const qj_kernel* kernel, const qj_quantize_args* args, qj_stream stream) {
  return guard([&] {
    const qj_kernel& quantize = kernel_for(Operation::quantize, kernel);
    const Problem& problem = quantize.problem;
    qj_quantize_args launch = read_struct(args);
    require_tokens(problem, launch.tokens, 0, "tokens");
    if (launch.tokens == 0) return;

    const Region x = rows_of("x", launch.x, problem.input, launch.tokens, problem.k, launch.x_stride);
    const Region y = rows_of("y", launch.y, problem.output, launch.tokens, problem.k, launch.y_stride);
    const auto scale_bytes = static_cast<std::size_t>(problem.output_scales().bytes(static_cast<int>(launch.tokens)));
    const Region scales = checked({"y_scales", launch.y_scales, scale_bytes}, QJ_ALIGNMENT);
    require_apart(y, x);
    for (const Region& other : {x, y}) require_apart(scales, other);
    if (is_traced(quantize)) trace(quantize, fmt::format(" tokens={}", launch.tokens));
    quantize.kernel->quantize(launch, stream);
  });
}
