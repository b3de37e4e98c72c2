// The structs that callers allocate, which may come from an older header and be shorter, or a newer and be longer.
#pragma once

#include <quantjit/quantjit.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "runtime/api/boundary.hpp"

namespace qj::api {

/// A struct as it was first released. These sizes never change. Append a field only past the struct's previous sizeof,
/// since older callers leave their trailing padding unset, and let zero in it mean the older behaviour.
struct Origin {
  const char* name;
  std::size_t bytes;
};

constexpr Origin origin_of(const qj_library_options* /*type*/) { return {"qj_library_options", 48}; }
constexpr Origin origin_of(const qj_device_info* /*type*/) { return {"qj_device_info", 56}; }
constexpr Origin origin_of(const qj_problem* /*type*/) { return {"qj_problem", 104}; }
constexpr Origin origin_of(const qj_matmul_args* /*type*/) { return {"qj_matmul_args", 192}; }
constexpr Origin origin_of(const qj_dequantize_args* /*type*/) { return {"qj_dequantize_args", 64}; }
constexpr Origin origin_of(const qj_quantize_args* /*type*/) { return {"qj_quantize_args", 56}; }
constexpr Origin origin_of(const qj_prewarm_report* /*type*/) { return {"qj_prewarm_report", 32}; }
constexpr Origin origin_of(const qj_cache_request* /*type*/) { return {"qj_cache_request", 32}; }

/// A `size` past this was left uninitialised, and reading that far could fault.
inline constexpr std::size_t kMaxStructBytes = 1024;

/// Fields that the caller's header lacks are zero, and those that ours lacks must be.
template <class Struct>
Struct read_struct(const Struct* theirs) {
  constexpr Origin kOrigin = origin_of(static_cast<const Struct*>(nullptr));
  static_assert(kOrigin.bytes <= sizeof(Struct));
  require(theirs != nullptr, "the {} is NULL", kOrigin.name);
  const std::size_t size = theirs->size;
  if (size == sizeof(Struct)) [[likely]]
    return *theirs;

  require(size >= kOrigin.bytes && size <= kMaxStructBytes && size % alignof(Struct) == 0,
          "{0}.size is {1}, and must be sizeof({0}), which is {2}", kOrigin.name, size, sizeof(Struct));
  const std::size_t shared = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(theirs);
  require(std::all_of(bytes + shared, bytes + size, [](char byte) { return byte == 0; }),
          "the {} sets fields that quantjit {} does not have", kOrigin.name, qj_version());
  Struct ours{};
  std::memcpy(&ours, theirs, shared);
  return ours;
}

/// Keeps the caller's `size`, and writes nothing past it.
template <class Struct>
void write_struct(Struct* theirs, Struct ours) {
  ours.size = read_struct(theirs).size;
  std::memcpy(theirs, &ours, std::min(ours.size, sizeof(Struct)));
}

}  // namespace qj::api
