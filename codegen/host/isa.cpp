#include "codegen/host/isa.hpp"

#include <array>

namespace qj::host {

std::span<const Isa> isa_levels() {
  using enum ByteProducts;
  // clang-format off
  static constexpr std::array kLevels{
#ifdef __x86_64__
      Isa{"x86-64", "x86-64", "sse2", 16, 16, portable, false, false},
      Isa{"x86-64-v2", "x86-64-v2", "ssse3,sse4.2,popcnt", 16, 16, pairs, true, false},
      Isa{"avx2", "x86-64-v3", "avx2,fma,f16c,bmi,bmi2,lzcnt,movbe", 32, 16, pairs, true, true},
      Isa{"avx-vnni", "x86-64-v3", "avx2,fma,f16c,bmi,bmi2,lzcnt,movbe,avxvnni", 32, 16, quads, true, true},
      Isa{"avx512-vnni", "x86-64-v4", "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni", 64, 32, quads, true, true},
      Isa{"amx", "x86-64-v4", "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni,amx-tile,amx-bf16", 64, 32, quads, true, true, true},
#else
      Isa{"portable", "generic", "", 16, 16, portable, false, false},
#endif
  };
  // clang-format on
  return kLevels;
}

}  // namespace qj::host
