#include "runtime/cuda/tcgen05.hpp"

#include <algorithm>
#include <cstdint>

#include "templates/tcgen05_arguments.cuh"

namespace qj::cuda {
namespace {

using Box = gpu::ScaledTile;

bool suits_copy_engine(const void* first, std::int64_t stride = 0) {
  return (reinterpret_cast<std::uintptr_t>(first) | stride) % 16 == 0;
}

/// On Blackwell, a driver may set a bit that makes copies from a small tensor with gaps fault now and then. NVIDIA's
/// notes to release 595.71.05 say to clear it, as CUTLASS and Triton do. Nothing says which drivers are free of this.
gpu::TensorMap encode_safe_map(const Boxes& matrix) {
  constexpr std::int64_t kSmallBytes = 128 << 10;
  constexpr gpu::u64 kBit85 = gpu::u64{1} << 21;
  const int element_bytes = matrix.type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : 4;  // a code, or a word of scales
  gpu::TensorMap map = encode_map(matrix);
  if ((matrix.rows - 1) * matrix.row_bytes + matrix.columns * element_bytes < kSmallBytes) map.opaque[1] &= ~kBit85;
  return map;
}

gpu::ScaledMaps maps_of(const void* codes, std::int64_t stride, const gpu::u8* scales, int rows, std::int64_t k) {
  // A tile of scales is 32 lines of four words, and row r has a word of line r % 32. Fewer rows than that may be a part
  // of a longer matmul, which starts inside the tiles, so the map ends with the last line in use.
  constexpr int kLines = 32;
  constexpr int kTileWords = Box::kScaleBytes / sizeof(gpu::u32);
  return {.codes = encode_safe_map({.type = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                    .first = codes,
                                    .columns = k,
                                    .rows = rows,
                                    .row_bytes = stride,
                                    .box_columns = Box::kK,
                                    .box_rows = Box::kRows,
                                    .swizzle = CU_TENSOR_MAP_SWIZZLE_128B}),
          .scales = encode_safe_map({.type = CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                     .first = scales,
                                     .columns = std::min(rows, kLines) * kTileWords / kLines,
                                     .rows = ceil_div(rows, Box::kRows) * (k / Box::kK),
                                     .row_bytes = Box::kScaleBytes,
                                     .box_columns = kTileWords,
                                     .box_rows = 1,
                                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE})};
}

}  // namespace

Scratch tcgen05_scratch(const Problem& problem) {
  const auto scales = static_cast<std::size_t>(Problem::scale_columns(problem.k));
  return {.token_bytes = problem.k + scales, .tail_bytes = Box::kRows * scales};  // they come in whole tiles
}

gpu::Activations realign(const Function& function, const Problem& problem, const gpu::Activations& x, void* workspace,
                         int max_blocks, CUstream stream, bool is_there) {
  gpu::RealignArguments arguments{.x = x, .k = static_cast<int>(problem.k), .codes = nullptr, .scales = {}};
  gpu::Activations result = x;
  auto* const room =
      reinterpret_cast<gpu::u8*>(Workspace(problem, tcgen05_scratch(problem), x.tokens, workspace).staged);
  if (!suits_copy_engine(x.values, x.stride)) {
    result.values = arguments.codes = room;
    result.stride = problem.k;
  }
  if (!x.scales.order.tiled || !suits_copy_engine(x.scales.bytes)) {
    arguments.scales = {room + x.tokens * problem.k, {x.scales.order.columns, true}};
    result.scales = {arguments.scales.bytes, arguments.scales.order};
  }
  if (!is_there && (arguments.codes != nullptr || arguments.scales.bytes != nullptr))
    launch(function, std::min(x.tokens, max_blocks), &arguments, stream, true);
  return result;
}

void launch_tcgen05(const Function& function, int blocks, const Problem& problem, const gpu::MatmulArguments& general,
                    CUstream stream) {
  const gpu::Activations& x = general.x;
  const gpu::WeightMatrix& weights = general.weights;
  const gpu::WeightScales& scales = weights.scales;
  const gpu::ScaledMaps first = maps_of(weights.bytes, problem.k, scales.bytes, weights.rows, problem.k);
  const gpu::Tcgen05Arguments arguments{
      .x = maps_of(x.values, x.stride, x.scales.bytes, x.tokens, problem.k),
      .weights = {first, problem.gated()
                             ? maps_of(weights.bytes + weights.up_offset, problem.k,
                                       &scales.at(scales.up_row, 0) + scales.up_offset, weights.rows, problem.k)
                             : first},
      .schedule = general.schedule,
      .rows = weights.rows,
      .tokens = x.tokens,
      .constant_weights = general.constant_weights,
      .read_once = weights.read_once,
      .y = general.y,
      .gating = general.gating};
  launch(function, blocks, &arguments, stream, true, true);
}

}  // namespace qj::cuda
