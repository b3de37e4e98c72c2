#include "codegen/host/primitives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace qj::host {
namespace {

using enum Scalar;

constexpr int kActivationLimit = 127;
constexpr int kConfigurationBytes = 64;  // of tiles

/// An x86 instruction. LLVM names it after the extension that first had it at each width; `narrowest` is for 16 bytes.
Value x86(const char* instruction, const char* narrowest, Scalar result, Value a, Value b) {
  const int bytes = a.as(i8).lanes();
  std::string name = fmt::format("llvm.x86.{}", narrowest);
  if (bytes == 32) name = fmt::format("llvm.x86.avx2.{}", instruction);
  if (bytes == 64) name = fmt::format("llvm.x86.avx512.{}.512", instruction);
  return a.function().intrinsic(name, a.as(result).type(), {a, b});
}

Value pmaddubsw(Value a, Value b) { return x86("pmadd.ub.sw", "ssse3.pmadd.ub.sw.128", i16, a, b); }
Value pmaddwd(Value a, Value b) { return x86("pmadd.wd", "sse2.pmadd.wd", i32, a, b); }
Value packssdw(Value a, Value b) { return x86("packssdw", "sse2.packssdw.128", i16, a, b); }
Value psignb(Value a, Value b) { return x86("psign.b", "ssse3.psign.b.128", i8, a, b); }
Value pshufb(Value a, Value b) { return x86("pshuf.b", "ssse3.pshuf.b.128", i8, a, b); }

Value neon(const std::string& instruction, Type result, const std::vector<Value>& operands) {
  return operands.front().function().intrinsic("llvm.aarch64.neon." + instruction, result, operands);
}

/// From 16-bit lanes to the 32-bit sums of each two.
Value add_pairs(Value words) { return pmaddwd(words, words.function().constant(words.type(), 1)); }

/// Within each 16 bytes: the sums of lanes 0 and 1, and of 2 and 3, first of `low` and then of `high`.
Value add_neighbours(const Isa& isa, Value low, Value high, int magnitude) {
  if (isa.is_neon()) return neon("addp.v4i32", low.type(), {low, high});
  if (isa.shuffles_bytes && magnitude <= INT16_MAX) return add_pairs(packssdw(low, high));
  const auto pick = [&](int odd) {
    return low.shuffle(high, low.lanes(),
                       [&](int i) { return i / 4 * 4 + i % 2 * 2 + odd + (i & 2) / 2 * low.lanes(); });
  };
  return pick(0).fenced() + pick(1);
}

/// Bit i % 8 in byte i.
Value own_bits(Function& function, int bytes) {
  return function.constants({i8, bytes}, [](int i) { return 1 << i % 8; });
}

/// How many sums of two products fit 16 bits.
int pairs_in_16_bits(int magnitude) { return 32767 / (2 * kActivationLimit * magnitude); }

Value pair_products(const Isa& isa, Range range, Value weights, Value activations) {
  if (isa.products == ByteProducts::portable) {
    const Value w = weights.as(i16);
    const Value x = activations.as(i16);
    const auto even = [](Value pairs) { return (pairs << 8).signed_shift(8); };
    return even(w) * even(x) + w.signed_shift(8) * x.signed_shift(8);
  }
  if (range.low >= 0) return pmaddubsw(weights, activations);
  const Value magnitudes = psignb(weights, weights);
  return pmaddubsw(magnitudes, psignb(activations, weights));
}

/// In each lane, choices[index / unit].
Value choose(std::vector<Value> choices, Value indices, int unit) {
  for (std::size_t bit = 1; bit < choices.size(); bit *= 2) {
    const Value is_set = (indices & bit * unit) > 0;
    for (std::size_t i = 0; i < choices.size(); i += 2 * bit) choices[i] = is_set.select(choices[i + bit], choices[i]);
  }
  return choices.front();
}

// The two conversions below are those of floats.hpp, for CPUs that have no instruction for them.

Value f16_to_f32(Value bits) {
  const Value wide = bits.widen(i32);
  const Value magnitude = wide & 0x7FFF;
  const Value normal = (magnitude << 13) + (112 << 23);
  const Value large = (magnitude > 0x7BFF).select(normal | 0x7F800000, normal);
  const Value any = (magnitude < 0x0400).select((magnitude.to(f32) * 0x1p-24).as(i32), large);
  return (any | (wide & 0x8000) << 16).as(f32);
}

Value f32_to_f16(Value values) {
  const Value magnitude = values.as(i32) & 0x7FFFFFFF;
  const Value normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Value finite = (magnitude < 0x38800000).select((magnitude.as(f32) + 0.5).as(i32) & 0x7FF, normal.min(0x7C00));
  const Value any = (magnitude > 0x7F800000).select(finite | 0x0200, finite);
  return (any | (values.as(i32) >> 16 & 0x8000)).to(i16);
}

}  // namespace

int code_bias(const Isa& isa, const Format& format) {
  const Range codes = code_range(format);
  if (isa.products == ByteProducts::signed_quads) {
    // Any code will do, so a bias serves only to leave a field as it is stored.
    const Int* integer = std::get_if<Int>(&format.code);
    return integer && codes.high - integer->plus <= INT8_MAX ? -integer->plus : 0;
  }
  const bool fits_pairs = isa.products == ByteProducts::pairs && pairs_in_16_bits(codes.high - codes.low) > 0;
  return isa.products == ByteProducts::quads || fits_pairs ? -codes.low : 0;
}

void DotProduct::add(Value weights, Value activations) {
  magnitude_ += 4 * kActivationLimit * weights_.magnitude();
  if (isa_->products == ByteProducts::signed_quads) {
    sum_ = neon("sdot.v4i32.v16i8", sum_.type(), {sum_, weights.as(i8), activations.as(i8)});
    return;
  }
  if (isa_->products == ByteProducts::quads) {
    const std::string name = fmt::format("llvm.x86.avx512.vpdpbusd.{}", 8 * isa_->vector_bytes);
    sum_ = sum_.function().intrinsic(name, sum_.type(), {sum_, weights.as(i32), activations.as(i32)});
    return;
  }
  const Value products = pair_products(*isa_, weights_, weights.as(i8), activations.as(i8));
  // LLVM would turn these chains of additions into trees, for which a tile of them has no registers.
  pairs_ = pending_++ == 0 ? products : (pairs_ + products).fenced();
  if (pending_ == pairs_in_16_bits(weights_.magnitude())) total();
}

Value DotProduct::total() {
  if (pending_ == 0) return sum_;
  pending_ = 0;
  if (isa_->products == ByteProducts::portable)
    sum_ = sum_ + (pairs_.as(i32) << 16).signed_shift(16) + pairs_.as(i32).signed_shift(16);
  else
    sum_ = (sum_ + add_pairs(pairs_)).fenced();
  return sum_;
}

std::vector<Value> sum_lanes(const Isa& isa, std::vector<DotProduct> dots, bool by_halves) {
  std::vector<Value> sums(dots.size());
  std::ranges::transform(dots, sums.begin(), &DotProduct::total);
  for (int round = 0, magnitude = dots.front().magnitude(); round < 2; ++round, magnitude *= 2) {
    for (std::size_t i = 0; i < sums.size() / 2; ++i)
      sums[i] = add_neighbours(isa, sums[2 * i], sums[2 * i + 1], magnitude);
    sums.resize(sums.size() / 2);
  }
  // Now each 16 bytes hold their own part of four dot products.
  if (isa.vector_bytes == 16) return sums;
  if (by_halves) {
    const auto halves = [&](int high) {
      return sums[0].shuffle(sums[1], 8, [&](int i) { return i + (i & 4) + 4 * high; });
    };
    return {halves(0), halves(1)};
  }
  const Value in_place = sums[0].shuffle(sums[1], 8, [](int i) { return i < 4 ? i : i + 8; });
  return {in_place + sums[0].shuffle(sums[1], 8, [](int i) { return i + 4; })};
}

Value spread(const Isa& isa, Value bytes) {
  if (isa.vector_bytes != 32) return bytes.shuffle(isa.vector_bytes, [](int i) { return i / 8; });
  // AVX2 shuffles bytes only within halves, so both need a copy.
  return bytes.as(i32).splat(8).fenced().as(i8).shuffle(32, [](int i) { return i / 8 + (i & 16); }).fenced();
}

Value flags_of(const Isa& isa, Value bytes, Scalar lane) {
  if (isa.vector_bytes != 32 || lane != i8 || 8 * bytes.lanes() != isa.vector_bytes) return bytes.as(i1);
  const Value bits = own_bits(bytes.function(), isa.vector_bytes);
  return (spread(isa, bytes) & bits).equals(bits);
}

Value load_lanes(const Isa& isa, std::span<const Value> addresses, Scalar lane) {
  std::vector<Value> all;
  for (const Value address : addresses) all.push_back(address.load({lane}));
  if (isa.vector_bytes != 32) return concatenate(all);
  // With AVX2, a load fills every lane for nothing, and any port can blend. Inserting a lane takes the shuffle unit.
  const int lanes = static_cast<int>(all.size());
  Value vector = all[0].splat(lanes).fenced();
  for (int next = 1; next < lanes; ++next)
    vector = vector.shuffle(all[next].splat(lanes).fenced(), lanes, [&](int i) { return i == next ? i + lanes : i; })
                 .fenced();
  return vector;
}

Value pick_bytes(Value bytes, const std::function<int(int)>& source) {
  const Value indices = bytes.function().constants(
      bytes.type(), [&](int i) { return source(i) >= 0 && source(i) < bytes.lanes() ? source(i) : -1; });
  return neon("tbl1.v16i8", bytes.type(), {bytes, indices});
}

Value shift_either_way(Value value, const std::function<int(int)>& distance) {
  const std::string instruction = fmt::format("ushl.v{}i{}", value.lanes(), bits_of(value.type().scalar));
  return neon(instruction, value.type(), {value, value.function().constants(value.type(), distance)});
}

Value add_signed(const Isa& isa, Value plus, Value values, Value signs) {
  const Value bits = own_bits(signs.function(), signs.lanes());
  if (isa.shuffles_bytes && !isa.is_neon() && !isa.permutes_words()) {
    // A set bit carries into the sign, and a clear one leaves a positive number.
    const Value carries =
        signs.function().constants(signs.type(), [](int lane) { return std::max(128 - (1 << lane % 8), 1); });
    return plus + psignb(values, (signs & bits) + carries);
  }
  if (!isa.is_neon()) return (signs & bits).equals(bits).select(plus - values, plus + values);
  const Value negates = (signs & bits).equals(0).to(i8) ^ -1;  // cmtst
  return plus + (values ^ negates) - negates;
}

Value look_up(const Isa& isa, const std::array<int, 16>& table, Value indices) {
  Function& function = indices.function();
  if (isa.shuffles_bytes) {
    const Value entries = function.constants(indices.type(), [&](int i) { return table[i % 16]; });
    return isa.is_neon() ? neon("tbl1.v16i8", indices.type(), {entries, indices}) : pshufb(entries, indices);
  }
  std::vector<Value> choices(table.size());
  std::ranges::transform(table, choices.begin(), [&](int entry) { return function.constant(indices.type(), entry); });
  return choose(choices, indices, 1);
}

Value look_up_words(std::span<const std::uint16_t> table, Value indices) {
  Function& function = indices.function();
  const int lanes = indices.lanes();
  const auto page = [&](int first) {
    return function.constants(indices.type(), [&](int i) { return table[(first + i) % table.size()]; });
  };
  std::vector<Value> choices;
  for (int first = 0; first < std::ssize(table); first += 2 * lanes)
    choices.push_back(function.intrinsic("llvm.x86.avx512.vpermi2var.hi.512", indices.type(),
                                         {page(first), indices, page(first + lanes)}));
  return choose(choices, indices, 2 * lanes);
}

Scalar storage_of(FloatType type) { return std::array{i32, i16, i16, i8, i8, i8}.at(static_cast<std::size_t>(type)); }

Value bits_to_f32(const Isa& isa, FloatType type, Value bits, int exponent) {
  if (type == FloatType::e8m0) {
    // Two normal powers of two, whose product is exact where it is subnormal too.
    const Value both = bits.widen(i32) + (127 + exponent);
    const Value half = both >> 1;
    return (half << 23).as(f32) * ((both - half) << 23).as(f32);
  }
  if (type == FloatType::ue4m3) {  // as in floats.hpp
    const Value wide = bits.widen(i16);
    const Value zero = bits.function().constant(wide.type(), 0);
    return bits_to_f32(isa, FloatType::f16, wide.equals(0x7F).select(zero, (wide & 0x7F) << 7), exponent + 8);
  }
  if (type == FloatType::e4m3) {
    // Moved up 7 bits, it is an f16 whose bias is 8 too great, but for a second sign at the top of the exponent. Adding
    // one to the code carries into that bit from a NaN alone, so this leaves it set in a NaN and clear in all else.
    const Value moved = bits.to(i16) << 7;
    return bits_to_f32(isa, FloatType::f16, moved ^ ((moved + 0x80) & 0x4000), exponent + 8);
  }
  if (exponent != 0) return bits_to_f32(isa, type, bits) * std::ldexp(1.0, exponent);
  if (type == FloatType::f32) return bits.as(f32);
  if (type == FloatType::bf16) return (bits.widen(i32) << 16).as(f32);
  return isa.converts_f16 ? bits.as(f16).to(f32) : f16_to_f32(bits);
}

Value f32_to_bits(const Isa& isa, FloatType type, Value values) {
  if (type == FloatType::f16) return isa.converts_f16 ? values.to(f16).as(i16) : f32_to_f16(values);
  const Value bits = values.as(i32);
  if (type == FloatType::f32) return bits;
  const Value is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  const Value rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return (is_nan.select(bits | 0x400000, rounded) >> 16).to(i16);
}

// Each round exchanges the off-diagonal squares of one size. The first interleaves instead, which is one instruction
// everywhere, and leaves the middle two of every four columns swapped.
std::vector<Value> transpose(std::vector<Value> rows) {
  const int lanes = rows.front().lanes();
  for (int size = 1; size < lanes; size *= 2)
    for (int row = 0; row < lanes; ++row) {
      if (row & size) continue;
      const std::array pair{rows[row], rows[row + size]};
      for (const int half : {0, 1})
        rows[row + half * size] = pair[0].shuffle(pair[1], lanes, [&](int i) {
          const int column = size == 1 ? i / 4 * 4 + 2 * half + i % 4 / 2 : (i & ~size) + half * size;
          return column + (i & size ? lanes : 0);
        });
    }
  for (int row = 0; row < lanes; row += 4) std::swap(rows[row + 1], rows[row + 2]);
  return rows;
}

// The operand of ldtilecfg: a palette, each tile's bytes in a line as 16 bits from byte 16, and its lines from byte 48.
TileRegisters::TileRegisters(Function& function)
    : function_(function), callers_(function.stack("callers_tiles", kConfigurationBytes)) {
  function.effect("llvm.x86.sttilecfg", {callers_});
  std::vector<std::int8_t> configuration(kConfigurationBytes);
  configuration[0] = 1;
  for (std::size_t tile = 0; tile < 8; ++tile) {
    configuration[16 + 2 * tile] = kLineBytes;
    configuration[48 + tile] = kLines;
  }
  function.effect("llvm.x86.ldtilecfg", {function.table(configuration)});
}

void TileRegisters::load(int tile, Value address, Value stride) const {
  function_.effect("llvm.x86.tileloadd64", {number(tile), address, stride});
}

void TileRegisters::stream(int tile, Value address, Value stride) const {
  function_.effect("llvm.x86.tileloaddt164", {number(tile), address, stride});
}

void TileRegisters::store(int tile, Value address, Value stride) const {
  function_.effect("llvm.x86.tilestored64", {number(tile), address, stride});
}

void TileRegisters::multiply_add(int sums, int left, int right) const {
  function_.effect("llvm.x86.tdpbf16ps", {number(sums), number(left), number(right)});
}

void TileRegisters::release() const {
  function_.effect("llvm.x86.tilerelease", {});
  // The palette is zero if it had none.
  function_.branch(callers_.load({i8}) > 0, [&] { function_.effect("llvm.x86.ldtilecfg", {callers_}); });
}

}  // namespace qj::host
