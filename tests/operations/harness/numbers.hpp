// Seeded draws and the three float types, owing nothing to the code under test.
#pragma once

#include <quantjit/quantjit.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <numbers>
#include <random>

namespace qj::test {

/// Uses only the engine, whose output the standard fixes, so a seed means the same everywhere.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }
  /// In [low, high].
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }
  template <class Choices>
  auto among(const Choices& choices) {
    return *std::next(std::begin(choices), between(0, std::ssize(choices) - 1));
  }
  /// Of mean 0 and deviation 1. A sum of four uniform draws has no far tail, which would be an outlier.
  float bell() {
    int sum = 0;
    for (const std::int16_t part : std::bit_cast<std::array<std::int16_t, 4>>(bits())) sum += part;
    return static_cast<float>(sum) * std::numbers::sqrt3_v<float> / 65536;
  }

 private:
  std::mt19937_64 engine_;
};

inline constexpr std::array kTypes{QJ_F32, QJ_F16, QJ_BF16};

/// All ones is a NaN in every type, so a value that is read or left unwritten by mistake shows.
inline constexpr std::byte kPoison{0xFF};

constexpr std::int64_t bytes_of(qj_type type) { return type == QJ_F32 ? 4 : type == QJ_MXFP8 ? 1 : 2; }
constexpr const char* name_of(qj_type type) { return std::array{"f32", "f16", "bf16", "mxfp8"}.at(type); }

inline float load(qj_type type, const std::byte* from) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, from, bytes_of(type));
  if (type == QJ_F16) return static_cast<float>(std::bit_cast<_Float16>(static_cast<std::uint16_t>(bits)));
  return std::bit_cast<float>(type == QJ_BF16 ? bits << 16 : bits);
}

/// Rounds to nearest even.
inline void store(qj_type type, std::byte* to, float value) {
  auto bits = std::bit_cast<std::uint32_t>(value);
  if (type == QJ_F16) bits = std::bit_cast<std::uint16_t>(static_cast<_Float16>(value));
  if (type == QJ_BF16) bits = std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  std::memcpy(to, &bits, bytes_of(type));
}

inline float rounded(qj_type type, float value) {
  std::array<std::byte, 4> bytes{};
  store(type, bytes.data(), value);
  return load(type, bytes.data());
}

}  // namespace qj::test
