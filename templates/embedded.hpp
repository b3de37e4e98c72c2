// The device headers of this folder, as text built into the library for NVRTC.
#pragma once

#include <span>

namespace qj {

struct EmbeddedHeader {
  const char* name;  // "primitives.cuh"
  const char* text;
};

std::span<const EmbeddedHeader> embedded_headers();

}  // namespace qj
