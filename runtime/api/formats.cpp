// The C API's weight formats.
#include <algorithm>
#include <vector>

#include "codegen/problem.hpp"
#include "codegen/reference.hpp"
#include "codegen/sample.hpp"
#include "runtime/api/boundary.hpp"
#include "runtime/api/request.hpp"

using namespace qj;
using namespace qj::api;

namespace {

/// In the order of formats(). Never destroyed, because callers may keep its pointers through exit.
const std::vector<qj_format_info>& infos() {
  static const auto* const kInfos = [] {
    auto* list = new std::vector<qj_format_info>;
    for (const Format& format : formats())
      list->push_back({format.id, format.name.c_str(), format.block_weights, format.block_bytes});
    return list;
  }();
  return *kInfos;
}

const qj_format_info* info_of(const Format* format) {
  return format != nullptr ? qj_format_at(format - formats().data()) : nullptr;
}

void require_blocks(const Format& format, const void* blocks, std::int64_t count) {
  require_range(count, 0, kMaxExtent * kMaxExtent, "count");
  require(count % format.block_weights == 0, "count is {}, and must be a multiple of {}'s block of {} weights", count,
          format.name, format.block_weights);
  if (count > 0) require_buffer(blocks, 1, "blocks");
}

}  // namespace

const qj_format_info* qj_format_at(size_t index) {
  const qj_format_info* info = nullptr;
  guard([&] { info = index < infos().size() ? &infos()[index] : nullptr; });
  return info;
}

const qj_format_info* qj_format_by_id(qj_format id) {
  const Format* format = nullptr;
  guard([&] { format = find_format(id); });
  return info_of(format);
}

const qj_format_info* qj_format_by_name(const char* name) {
  const Format* format = nullptr;
  guard([&] { format = find_format(&given(name, "name")); });
  return info_of(format);
}

qj_status qj_scale_bytes(qj_scale_layout layout, int64_t rows, int64_t width, size_t* bytes) {
  return guard([&] {
    std::size_t& size = result(bytes, "bytes");
    require_range(layout, QJ_SCALES_LINEAR, QJ_SCALES_128X4, "layout");
    require_range(rows, 0, kMaxExtent, "rows");
    require_range(width, 0, kMaxExtent, "width");
    require(width % gpu::kScaledCodes == 0, "width is {}, and must be a multiple of 32", width);
    size = gpu::ScaleOrder{Problem::scale_columns(width), layout == QJ_SCALES_128X4}.bytes(static_cast<int>(rows));
  });
}

qj_status qj_reference_decode(qj_format format, const void* blocks, int64_t count, float* values) {
  return guard([&] {
    require_blocks(format_of(format), blocks, count);
    if (count == 0) return;
    require_buffer(values, sizeof(float), "values");
    reference_decode(format_of(format), blocks, count, values);
  });
}

qj_status qj_sample_weights(qj_format format, uint64_t seed, int64_t count, void* blocks) {
  return guard([&] {
    require_blocks(format_of(format), blocks, count);
    if (count > 0) sample_weights(format_of(format), seed, count, blocks);
  });
}
