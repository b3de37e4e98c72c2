// The instructions that each compute capability has. Kernels and their planner ask these questions, and no others.
#pragma once

#include "types.cuh"

namespace qj::gpu {

struct Capabilities {
  bool dp4a;
  bool mma;                  // f16 and int8, in the shapes of 8 rows or 8 k that the wider ones are then made of
  bool wide_mma;             // m16n8k16 and m16n8k32, and bf16
  bool async_copies;         // cp.async, and barriers in shared memory
  bool fp8_conversions;      // between pairs of E4M3 and of f16
  bool bulk_copies;          // and barriers that count bytes
  bool overlapped_launches;  // programmatic dependent launch
};

/// `version` is 75 for compute capability 7.5.
QJ_EVERYWHERE Capabilities capabilities_of(int version) {
  return {.dp4a = version >= 61,
          .mma = version >= 75,
          .wide_mma = version >= 80,
          .async_copies = version >= 80,
          .fp8_conversions = version >= 89,
          .bulk_copies = version >= 90,
          .overlapped_launches = version >= 90};
}

}  // namespace qj::gpu
