#include "codegen/host/isa.hpp"

#include <array>

namespace qj::host {

using enum ByteProducts;

std::span<const Isa> x86_levels() {
  // clang-format off
  static constexpr std::array kLevels{
      Isa{"x86-64", "x86-64", "sse2", 16, 16, portable, false, false},
      Isa{"x86-64-v2", "x86-64-v2", "ssse3,sse4.2,popcnt", 16, 16, pairs, true, false},
      Isa{"avx2", "x86-64-v3", "avx2,fma,f16c,bmi,bmi2,lzcnt,movbe", 32, 16, pairs, true, true},
      Isa{"avx-vnni", "x86-64-v3", "avx2,fma,f16c,bmi,bmi2,lzcnt,movbe,avxvnni", 32, 16, quads, true, true},
      Isa{"avx512-vnni", "x86-64-v4", "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni", 64, 32, quads, true, true},
      Isa{"amx", "x86-64-v4", "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni,amx-tile,amx-bf16", 64, 32, quads, true, true, true},
  };
  // clang-format on
  return kLevels;
}

std::span<const Isa> arm_levels() {
  static constexpr std::array kLevels{
      Isa{"portable", "generic", "", 16, 16, portable, false, false},
      Isa{"neon-dot", "neoverse-n1", "neon,fullfp16,dotprod", 16, 32, signed_quads, true, true},
  };
  return kLevels;
}

std::span<const Isa> isa_levels() {
#if defined(__x86_64__)
  return x86_levels();
#elif defined(__aarch64__)
  return arm_levels();
#else
  return arm_levels().first(1);
#endif
}

}  // namespace qj::host
