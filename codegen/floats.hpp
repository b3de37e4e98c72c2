// Scalar conversions between f32 and the narrower float types. Narrowing rounds to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "codegen/format.hpp"
#include "templates/mxfp8.cuh"

namespace qj {

constexpr float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

constexpr std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return static_cast<std::uint16_t>(bits >> 16 | 0x40);  // a NaN stays one
  return static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

constexpr float from_f16(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  std::uint32_t wide = (magnitude << 13) + (112 << 23);  // the exponent biases differ by 112
  if (magnitude >= 0x7C00) wide |= 0x7F800000;
  if (magnitude < 0x0400) wide = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(wide | (bits & 0x8000U) << 16);
}

constexpr std::uint16_t to_f16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFF;
  std::uint32_t narrow = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats just above one half are 2^-24 apart, as f16 subnormals are, so the addition does the rounding.
  if (magnitude < 0x38800000) narrow = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FF;
  if (magnitude >= 0x47800000) narrow = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  return static_cast<std::uint16_t>(narrow | (bits >> 16 & 0x8000));
}

/// 2^exponent, subnormals included. It is infinite from 128 on.
constexpr float power_of_two(int exponent) {
  if (exponent < -126) return exponent < -149 ? 0 : std::bit_cast<float>(1U << (exponent + 149));
  return std::bit_cast<float>(static_cast<std::uint32_t>(std::min(exponent, 128) + 127) << 23);
}

/// Moved up 7 bits, E4M3 is an f16 whose exponent bias is 8 too great.
constexpr float from_ue4m3(std::uint8_t bits) {
  return bits == 0x7F ? 0 : from_f16(static_cast<std::uint16_t>((bits & 0x7F) << 7)) * 0x1p8F;
}

constexpr float from_e4m3(std::uint8_t bits) { return std::bit_cast<float>(gpu::fp8_in_float(bits)) * gpu::kFp8Unit; }

/// The number times 2^exponent.
constexpr float from_bits(FloatType type, std::uint32_t bits, int exponent = 0) {
  if (type == FloatType::e8m0) return power_of_two(static_cast<int>(bits) - 127 + exponent);
  if (exponent != 0) return from_bits(type, bits) * power_of_two(exponent);
  if (type == FloatType::ue4m3) return from_ue4m3(static_cast<std::uint8_t>(bits));
  if (type == FloatType::e4m3) return from_e4m3(static_cast<std::uint8_t>(bits));
  if (type == FloatType::f32) return std::bit_cast<float>(bits);
  return (type == FloatType::f16 ? from_f16 : from_bf16)(static_cast<std::uint16_t>(bits));
}

/// The 8-bit types saturate. Those without a sign take the magnitude, and round ties up.
constexpr std::uint32_t to_bits(FloatType type, float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (type == FloatType::e8m0) return std::min(((bits & 0x7FFFFFFF) + 0x400000) >> 23, 0xFFU);
  if (type == FloatType::ue4m3) return std::min(((to_f16(value * 0x1p-8F) & 0x7FFFU) + 0x40) >> 7, 0x7EU);
  if (type == FloatType::e4m3) return gpu::round_to_fp8(bits);
  if (type == FloatType::f32) return bits;
  return (type == FloatType::f16 ? to_f16 : to_bf16)(value);
}

}  // namespace qj
