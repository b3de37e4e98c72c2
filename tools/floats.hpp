// The types of activations, as the host reads and writes them.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <quantjit/quantjit.hpp>
#include <span>
#include <string_view>
#include <vector>

#include "tools/mxfp8.hpp"

namespace qj::tools {

inline constexpr std::array<std::string_view, 4> kTypeNames{"f32", "f16", "bf16", "mxfp8"};

/// Of an element, without any scale.
constexpr std::size_t bytes_of(qj_type type) { return type == QJ_F32 ? 4 : type == QJ_MXFP8 ? 1 : 2; }

/// A value at any alignment.
template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Not for MXFP8.
inline float load_float(qj_type type, const std::byte* from) {
  if (type == QJ_F32) return load<float>(from);
  const std::uint32_t bits = load<std::uint16_t>(from);
  if (type == QJ_BF16) return std::bit_cast<float>(bits << 16);
  // Without F16C the compiler's own widening is a slow library call, and a check widens millions of outputs.
  const std::uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? std::bit_cast<float>(moved | 0x7f800000) : std::bit_cast<float>(moved) * 0x1p112F;
}

/// Rounds to nearest even.
inline std::vector<std::byte> store_floats(qj_type type, std::span<const float> values) {
  if (type == QJ_MXFP8) return quantize_finite(values);
  std::vector<std::byte> bytes(values.size() * bytes_of(type));
  for (std::size_t i = 0; i < values.size(); ++i) {
    auto bits = std::bit_cast<std::uint32_t>(values[i]);
    if (type == QJ_F16) bits = std::bit_cast<std::uint16_t>(static_cast<_Float16>(values[i]));
    if (type == QJ_BF16) bits = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    std::memcpy(&bytes[i * bytes_of(type)], &bits, bytes_of(type));
  }
  return bytes;
}

inline std::vector<float> load_floats(qj_type type, std::span<const std::byte> bytes) {
  if (type == QJ_MXFP8) return quantjit::reference_decode(QJ_FORMAT_MXFP8, bytes.data(), code_count(bytes));
  std::vector<float> values(bytes.size() / bytes_of(type));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = load_float(type, &bytes[i * bytes_of(type)]);
  return values;
}

}  // namespace qj::tools
