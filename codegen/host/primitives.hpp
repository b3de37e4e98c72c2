// The few operations that differ between instruction sets. Every kernel is written once, over these.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "codegen/format.hpp"
#include "codegen/host/ir.hpp"
#include "codegen/host/isa.hpp"

namespace qj::host {

/// Adding it rounds a small float to an integer, which then lies in the low bits.
inline constexpr float kRounder = 0x1.8p23F;

/// What to add to a quantized format's codes, so that they are decoded and multiplied at the best speed.
int code_bias(const Isa& isa, const Format& format);

/// Sums of products of bytes: each 32-bit lane takes the four products that lie in it, exactly.
class DotProduct {
 public:
  /// `weights` is their range, with code_bias added. Activations lie in [-127, 127].
  DotProduct(const Isa& isa, Range weights, Value start) : isa_(&isa), weights_(weights), sum_(start) {}

  void add(Value weights, Value activations);
  Value total();
  /// How far from its start a lane may be.
  [[nodiscard]] int magnitude() const { return magnitude_; }

 private:
  const Isa* isa_;
  Range weights_;
  Value sum_;
  Value pairs_;  // 16-bit sums, not yet in `sum_`
  int pending_ = 0;
  int magnitude_ = 0;
};

/// The sum of each of a vector's worth of dot products, as the lanes of one vector; or `by_halves`, those of their low
/// halves in one, and of their high halves in another. They start at zero, and none has more products than the first.
/// Vectors are of 32 bytes at most.
std::vector<Value> sum_lanes(const Isa& isa, std::vector<DotProduct> dots, bool by_halves);

/// A vector of bytes in which each of `bytes` fills eight lanes.
Value spread(const Isa& isa, Value bytes);
/// A condition for each bit of the bytes, with which to select lanes of that type.
Value flags_of(const Isa& isa, Value bytes, Scalar lane);
/// A vector with a lane from each address.
Value load_lanes(const Isa& isa, std::span<const Value> addresses, Scalar lane);

// These two need NEON.
/// Byte i of the result is byte `source(i)` of the 16, or zero if they have no such byte.
Value pick_bytes(Value bytes, const std::function<int(int)>& source);
/// Shifts each lane left by `distance(lane)`, or right if that is negative.
Value shift_either_way(Value value, const std::function<int(int)>& distance);

/// Negates byte i of `values` if byte i of `signs` has its bit i % 8 set, and then adds `plus`.
Value add_signed(const Isa& isa, Value plus, Value values, Value signs);

/// Replaces each byte, which is below 16, by its entry in the table.
Value look_up(const Isa& isa, const std::array<int, 16>& table, Value indices);

/// Replaces each 16-bit lane by its entry in the table, whose size is a power of two. Needs Isa::permutes_words.
Value look_up_words(std::span<const std::uint16_t> table, Value indices);

/// The integer type that holds a float's bits.
Scalar storage_of(FloatType type);
/// The numbers times 2^exponent.
Value bits_to_f32(const Isa& isa, FloatType type, Value bits, int exponent = 0);
/// Rounds to nearest, ties to even.
Value f32_to_bits(const Isa& isa, FloatType type, Value values);

inline Value load_floats(const Isa& isa, FloatType type, Value address, int lanes) {
  return bits_to_f32(isa, type, address.load({storage_of(type), lanes}));
}

/// Transposes a square of 32-bit lanes, a vector to a row.
std::vector<Value> transpose(std::vector<Value> rows);

/// AMX's eight registers, each of 16 lines of 64 bytes. They are set up here and given back by `release`, so a kernel
/// runs on any thread, and leaves nothing for a context switch to save. The thread's own configuration is then
/// restored: ggml loads its one only once in each thread, and its next tile instruction would fault without it.
class TileRegisters {
 public:
  static constexpr int kLines = 16;
  static constexpr int kLineBytes = 64;

  explicit TileRegisters(Function& function);

  void load(int tile, Value address, Value stride) const;
  /// Likewise, but leaves the first-level cache to other data.
  void stream(int tile, Value address, Value stride) const;
  void store(int tile, Value address, Value stride) const;
  /// Adds the product of two tiles of bf16 to one of f32. A line of `left` has 32 values along K; one of `right` has a
  /// pair along K for each of the 16 columns. Subnormals count as zero.
  void multiply_add(int sums, int left, int right) const;
  void release() const;

 private:
  [[nodiscard]] Value number(int tile) const { return function_.constant({Scalar::i8}, tile); }

  Function& function_;
  Value callers_;  // configuration
};

}  // namespace qj::host
