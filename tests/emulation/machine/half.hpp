// The value of every f16.
#pragma once

#include <array>
#include <cmath>

namespace qj::emulation {

inline const std::array<float, 1 << 16> kHalfValues = [] {
  std::array<float, 1 << 16> values{};
  for (int bits = 0; bits < 0x8000; ++bits) {
    const int exponent = bits >> 10;
    const auto fraction = static_cast<float>(bits & 0x3ff);
    values[bits] = exponent == 0    ? std::ldexp(fraction, -24)
                   : exponent != 31 ? std::ldexp(1024 + fraction, exponent - 25)
                   : fraction == 0  ? INFINITY
                                    : NAN;
    values[bits | 0x8000] = -values[bits];
  }
  return values;
}();

}  // namespace qj::emulation
