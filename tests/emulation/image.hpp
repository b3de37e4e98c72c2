// What the stand-in NVRTC returns in place of a cubin, and the stand-in driver loads: this, then a shared object.
#pragma once

#include <cstddef>

namespace qj::emulation {

struct ImageHeader {
  static constexpr unsigned kMark = 0x756d6571;  // a real cubin starts as every ELF file does

  unsigned mark = kMark;
  int compiler_major = 0;
  int capability = 0;  // 90
  int arch_specific = 0;
  std::size_t bytes = 0;
};

}  // namespace qj::emulation
