// What all calls on a prepared kernel share: checks of their buffers that only compare numbers, and the trace.
#pragma once

#include <limits>

#include "runtime/api/boundary.hpp"
#include "runtime/api/handles.hpp"

namespace qj::api {

/// Kernels may hold a stride in 32 bits, and its product with a token count then fits 64.
inline constexpr std::int64_t kMaxStride = std::numeric_limits<std::int32_t>::max();

/// Bytes that a launch is sure to touch.
struct Region {
  const char* name;
  const void* start;
  std::size_t bytes;
};

inline void require_apart(const Region& written, const Region& other) {
  const auto first = reinterpret_cast<std::uintptr_t>(written.start);
  const auto second = reinterpret_cast<std::uintptr_t>(other.start);
  require(first >= second + other.bytes || second >= first + written.bytes, "{} overlaps {}", written.name, other.name);
}

inline Region checked(const Region& region, std::size_t alignment) {
  require_buffer(region.start, alignment, region.name);
  return region;
}

inline Region weights_of(const qj_kernel& kernel, const char* name, const void* start, bool packed) {
  return checked({name, start, packed ? kernel.packed_bytes : kernel.unpacked_bytes}, kernel.weight_alignment);
}

/// Fills in a stride of 0. Padded rows may interleave with another buffer's, so only the first row is claimed then.
inline Region rows_of(const char* name, const void* start, FloatType type, std::int64_t rows, std::int64_t width,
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

inline const qj_kernel& kernel_for(Operation operation, const qj_kernel* handle) {
  const qj_kernel& kernel = given(handle, "kernel");
  if (kernel.problem.operation != operation) [[unlikely]]
    require(false, "this call needs a {} kernel, and was given one for {}", name_of(operation), kernel.description);
  return kernel;
}

/// An argument that nothing would read means that the caller prepared another problem than they think.
inline void require_used(const qj_kernel& kernel, bool used, bool is_set, const char* name) {
  require(used || !is_set, "{} is set, and {} has no use for it", name, kernel.description);
}

/// Of `matrices` of MXFP8 with `rows` rows each, padding and all.
inline Region scales_of(const char* name, const void* start, gpu::ScaleOrder order, std::int64_t rows,
                        int matrices = 1) {
  return checked({name, start, static_cast<std::size_t>(matrices * order.bytes(static_cast<int>(rows)))}, QJ_ALIGNMENT);
}

/// Whether a weight of this format comes with an array of scales.
inline bool takes_scales(const Problem& problem, const Format* format) {
  return format != nullptr && format->scales_apart && !problem.packed;
}

inline Region weight_scales_of(const Problem& problem, const char* name, const void* start) {
  return scales_of(name, start, problem.weight_scales(), problem.matrix_rows(), problem.matrices());
}

inline bool is_traced(const qj_kernel& kernel) { return kernel.owner.library->settings().trace; }

[[gnu::cold]] inline void trace(const qj_kernel& kernel, std::string_view details = "") {
  kernel.owner.library->log().trace(
      fmt::format("{}: {}{}", kernel.owner.device->info().name, kernel.description, details));
}

}  // namespace qj::api
