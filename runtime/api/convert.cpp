// The C API's launches that convert: pack, unpack, dequantize and quantize.
#include "runtime/api/operands.hpp"
#include "runtime/api/request.hpp"
#include "runtime/api/structs.hpp"

using namespace qj;
using namespace qj::api;

namespace {

qj_status convert(Operation operation, const qj_kernel* handle, const void* from, void* to, void* scales,
                  qj_stream stream) {
  return guard([&] {
    const qj_kernel& kernel = kernel_for(operation, handle);
    const bool packs = operation == Operation::pack;
    const Region unpacked = weights_of(kernel, "unpacked", packs ? from : to, false);
    const Region packed = weights_of(kernel, "packed", packs ? to : from, true);
    const bool scaled = takes_scales(kernel.problem, kernel.problem.format);
    require_used(kernel, scaled, scales != nullptr, "scales");
    if (kernel.is_gpu || scaled || from != to) require_apart(packed, unpacked);
    if (scaled) {
      const Region apart = weight_scales_of(kernel.problem, "scales", scales);
      require_apart(packed, apart);
      if (!packs) require_apart(unpacked, apart);
    }
    if (is_traced(kernel)) trace(kernel);
    kernel.kernel->convert(from, to, scales, stream);
  });
}

}  // namespace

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
    const bool scaled = takes_scales(problem, problem.format);
    require_used(dequantize, scaled, launch.weight_scales != nullptr, "weight_scales");
    if (launch.row_count == 0) return;

    const Region y = rows_of("y", launch.y, problem.output, launch.row_count, problem.k, launch.y_stride);
    require_apart(y, weights_of(dequantize, "weights", launch.weights, problem.packed));
    if (scaled) require_apart(y, weight_scales_of(problem, "weight_scales", launch.weight_scales));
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
    const Region scales = scales_of("y_scales", launch.y_scales, problem.output_scales(), launch.tokens);
    require_apart(y, x);
    for (const Region& other : {x, y}) require_apart(scales, other);
    if (is_traced(quantize)) trace(quantize, fmt::format(" tokens={}", launch.tokens));
    quantize.kernel->quantize(launch, stream);
  });
}
