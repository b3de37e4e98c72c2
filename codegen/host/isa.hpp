// What a CPU's vector unit can do. Code asks about a capability, never about a level's name.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace qj::host {

inline constexpr int kCacheLine = 64;

/// How bytes are multiplied and summed.
enum class ByteProducts : std::uint8_t {
  portable,      // by plain 16-bit arithmetic
  pairs,         // pmaddubsw: unsigned times signed, in pairs, to 16 bits
  quads,         // vpdpbusd: unsigned times signed, in fours, added to 32 bits
  signed_quads,  // sdot: likewise, but signed times signed
};

struct Isa {
  std::string_view name;
  std::string_view cpu;       // LLVM's name for the oldest such CPU
  std::string_view features;  // LLVM's names for all that it must have, with commas between
  int vector_bytes;
  int registers;
  ByteProducts products;
  bool shuffles_bytes;  // by indices in a register
  bool converts_f16;
  bool has_tiles = false;  // AMX's, which multiply bf16

  /// Whether one instruction picks 16-bit lanes out of two vectors, by indices in a third.
  [[nodiscard]] bool permutes_words() const { return vector_bytes == 64; }
  /// NEON shifts single bytes, picks any bytes out of a vector, adds neighbouring lanes, and multiplies by one lane of
  /// a vector, each in one instruction. It has no operands in memory, and no way from the bits of an integer to lanes.
  [[nodiscard]] bool is_neon() const { return products == ByteProducts::signed_quads; }
  /// Of 32 bits.
  [[nodiscard]] int lanes() const { return vector_bytes / 4; }
};

/// Lowest first. Every CPU of the architecture runs the first. Any build can write IR for any of them.
std::span<const Isa> x86_levels();
std::span<const Isa> arm_levels();
/// Those of this build's architecture.
std::span<const Isa> isa_levels();

}  // namespace qj::host
