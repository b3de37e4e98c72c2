// Reading and writing activations and results of any element type, at any alignment, as f32.
#pragma once

#include "arguments.cuh"
#include "primitives.cuh"

namespace qj::gpu {

QJ_DEVICE float widen(float value) { return value; }
QJ_DEVICE float widen(Half value) { return from_half2(value.bits).x; }
QJ_DEVICE float widen(BFloat value) { return float_of(u32{value.bits} << 16); }

QJ_DEVICE Float2 from_bfloat2(u32 pair) { return {float_of(pair << 16), float_of(pair & 0xffff0000)}; }
QJ_DEVICE Float2 operator*(Float2 a, Float2 b) { return {a.x * b.x, a.y * b.y}; }
QJ_DEVICE Float2 operator*(Float2 a, float b) { return {a.x * b, a.y * b}; }
QJ_DEVICE Float2 operator+(Float2 a, Float2 b) { return {a.x + b.x, a.y + b.y}; }

QJ_DEVICE float shuffle(float value, int lane) { return float_of(shuffle(bits_of(value), lane)); }
QJ_DEVICE float shuffle_xor(float value, int mask) { return float_of(shuffle_xor(bits_of(value), mask)); }

/// The largest magnitude in each aligned group of kLanes lanes.
template <int kLanes>
QJ_DEVICE float max_over_lanes(float value) {
  QJ_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) value = max_magnitude(value, shuffle_xor(value, mask));
  return value;
}

/// Whether every row of a matrix starts on a multiple of kCount elements.
template <class T, int kCount>
QJ_DEVICE bool rows_aligned(const void* values, i64 stride) {
  return ((reinterpret_cast<u64>(values) / sizeof(T)) | static_cast<u64>(stride)) % kCount == 0;
}

/// Fills each to[i] from row[first + offset(i)] on, with zeros from `length` on. Whole vectors if `aligned`.
template <class T, int kCount, int kVectors, class Offset>
QJ_DEVICE void load_vectors(Vector<T, kCount> (&to)[kVectors], const T* row, int first, Offset offset, int length,
                            bool aligned) {
  if (aligned && length % kCount == 0) {
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      to[i] = {};
      if (first + offset(i) < length) to[i] = *reinterpret_cast<const Vector<T, kCount>*>(row + first + offset(i));
    }
  } else {
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      QJ_UNROLL
      for (int j = 0; j < kCount; ++j) to[i].at[j] = first + offset(i) + j < length ? row[first + offset(i) + j] : T{};
    }
  }
}

// `to` is aligned to the pair.
QJ_DEVICE void store_pair(float* to, Float2 pair) { *reinterpret_cast<Float2*>(to) = pair; }
QJ_DEVICE void store_pair(Half* to, Float2 pair) { *reinterpret_cast<u32*>(to) = to_half2(pair); }
QJ_DEVICE void store_pair(BFloat* to, Float2 pair) { *reinterpret_cast<u32*>(to) = to_bfloat2(pair); }

QJ_DEVICE void store(float* to, float value) { *to = value; }
QJ_DEVICE void store(Half* to, float value) { to->bits = static_cast<u16>(to_half2({value, 0})); }
QJ_DEVICE void store(BFloat* to, float value) { to->bits = static_cast<u16>(to_bfloat2({value, 0})); }

/// Writes two neighbouring columns of a result that is `columns` wide, with bias and beta.
template <class T>
class PairWriter {
 public:
  QJ_DEVICE PairWriter(const Output& y, int column, int columns)
      : y_(y),
        first_(static_cast<T*>(y.values) + column),
        count_(columns - column),
        paired_(count_ > 1 && rows_aligned<T, 2>(y.values, y.stride)) {
    if (y.bias != nullptr) bias_ = {count_ > 0 ? y.bias[column] : 0, count_ > 1 ? y.bias[column + 1] : 0};
  }

  /// Writes pairs[i] to line first + offset(i), if that is before `lines`. Any reads of the result all come first, so
  /// that they wait for memory together.
  template <int kCount, class Offset>
  QJ_DEVICE void write(Float2 (&pairs)[kCount], int first, Offset offset, int lines) const {
    T* const start = first_ + first * y_.stride;
    const auto for_each_line = [&](int columns_needed, auto visit) {
      const int left = count_ >= columns_needed ? lines - first : 0;
      QJ_UNROLL
      for (int i = 0; i < kCount; ++i)
        if (offset(i) < left) visit(start + offset(i) * y_.stride, pairs[i]);
    };
    QJ_UNROLL
    for (Float2& pair : pairs) pair = pair + bias_;
    if (y_.accumulate) {
      for_each_line(1, [](const T* line, Float2& pair) { pair.x += widen(line[0]); });
      for_each_line(2, [](const T* line, Float2& pair) { pair.y += widen(line[1]); });
    }
    if (paired_) {
      for_each_line(0, [](T* line, Float2 pair) { store_pair(line, pair); });
    } else {
      for_each_line(1, [](T* line, Float2 pair) { store(line, pair.x); });
      for_each_line(2, [](T* line, Float2 pair) { store(line + 1, pair.y); });
    }
  }

  QJ_DEVICE void write(Float2 pair, int line) const {
    Float2 pairs[1] = {pair};
    write(
        pairs, line, [](int /*i*/) { return 0; }, line + 1);
  }

 private:
  const Output& y_;
  T* first_;
  int count_;
  bool paired_;
  Float2 bias_{-0.0F, -0.0F};  // the one addend that leaves the sign of a zero alone
};

}  // namespace qj::gpu
