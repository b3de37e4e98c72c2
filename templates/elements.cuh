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
QJ_DEVICE Float2 operator-(Float2 a, Float2 b) { return {a.x - b.x, a.y - b.y}; }

QJ_DEVICE float shuffle(float value, int lane) { return float_of(shuffle(bits_of(value), lane)); }
QJ_DEVICE float shuffle_xor(float value, int mask) { return float_of(shuffle_xor(bits_of(value), mask)); }

/// The largest magnitude in each aligned group of kLanes lanes, or among every kApart-th of them.
template <int kLanes, int kApart = 1>
QJ_DEVICE float max_over_lanes(float value) {
  QJ_UNROLL
  for (int mask = kApart; mask < kLanes; mask *= 2) value = max_magnitude(value, shuffle_xor(value, mask));
  return value;
}

/// Magnitudes order as their bits do.
QJ_DEVICE float max_over_warp(float magnitude) { return float_of(warp_max(bits_of(magnitude))); }

/// Whether every row of a matrix starts on a multiple of kCount elements.
template <class T, int kCount>
QJ_DEVICE bool rows_aligned(const void* values, i64 stride) {
  return ((reinterpret_cast<u64>(values) / sizeof(T)) | static_cast<u64>(stride)) % kCount == 0;
}

/// The largest magnitude, passing over NaNs.
template <class T, int kCount>
QJ_DEVICE float peak_of(const Vector<T, kCount>& vector) {
  float peak = 0;
  QJ_UNROLL
  for (const T& value : vector.at) peak = max_magnitude(peak, widen(value));
  return peak;
}

template <class T, int kCount>
QJ_DEVICE Vector<Half2, kCount / 2> to_halves(const Vector<T, kCount>& vector, float gain) {
  Vector<Half2, kCount / 2> halves;
  QJ_UNROLL
  for (int i = 0; i < kCount / 2; ++i)
    halves.at[i] = to_half2(Float2{widen(vector.at[2 * i]), widen(vector.at[2 * i + 1])} * gain);
  return halves;
}

/// The scale of a block of MXFP8.
class BlockScale {
 public:
  /// From its largest magnitude, passing over NaNs.
  QJ_DEVICE explicit BlockScale(float peak) : scale_(block_scale_for(bits_of(peak))) {}

  [[nodiscard]] QJ_DEVICE u8 byte() const { return static_cast<u8>(scale_); }
  [[nodiscard]] QJ_DEVICE u32 codes(Float2 pair) const {
    return to_fp8_pair(pair * float_of(block_factor_bits(254 - scale_)));
  }

 private:
  u32 scale_;
};

/// How an element type is held in registers on its way to memory and back.
template <class T>
struct Element;

template <>
struct Element<float> {
  QJ_DEVICE static Float2 pair(Float2 values) { return values; }
  QJ_DEVICE static u32 first(Float2 pair) { return bits_of(pair.x); }
  QJ_DEVICE static u32 second(Float2 pair) { return bits_of(pair.y); }
  QJ_DEVICE static float value(u32 bits) { return float_of(bits); }
};

template <class T, u32 (*kRound)(Float2)>
struct NarrowElement {
  QJ_DEVICE static u32 pair(Float2 values) { return kRound(values); }
  QJ_DEVICE static u16 first(u32 pair) { return static_cast<u16>(pair); }
  QJ_DEVICE static u16 second(u32 pair) { return static_cast<u16>(pair >> 16); }
  QJ_DEVICE static float value(u32 bits) { return widen(T{static_cast<u16>(bits)}); }
};

template <>
struct Element<Half> : NarrowElement<Half, to_half2> {};
template <>
struct Element<BFloat> : NarrowElement<BFloat, to_bfloat2> {};

/// Writes each pairs[i] at place(i): its first element if offset(i) < first_limit, and its second if offset(i) <
/// second_limit. With `paired`, places are aligned to a pair and both limits let the same pairs through.
template <class T, int kCount, class Place, class Offset>
QJ_DEVICE void store_pairs(const Float2 (&pairs)[kCount], Place place, Offset offset, int first_limit, int second_limit,
                           bool paired) {
  if (paired) {
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) store_if(offset(i) < first_limit, place(i), Element<T>::pair(pairs[i]));
  } else {
    QJ_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto pair = Element<T>::pair(pairs[i]);
      store_if(offset(i) < first_limit, place(i), Element<T>::first(pair));
      store_if(offset(i) < second_limit, place(i) + 1, Element<T>::second(pair));
    }
  }
}

/// The multiplier and bias of two neighbouring columns of a result that is `columns` wide. Either may be null.
class Affine {
 public:
  QJ_DEVICE Affine(const float* bias, const float* multiplier, int column, int columns) {
    if (multiplier != nullptr) multiplier_ = *multiplier;
    if (bias != nullptr) bias_ = {column < columns ? bias[column] : 0, column + 1 < columns ? bias[column + 1] : 0};
  }
  QJ_DEVICE Float2 operator()(Float2 pair) const { return pair * multiplier_ + bias_; }

 private:
  float multiplier_ = 1;
  Float2 bias_{};
};

/// Writes two such columns, with beta.
template <class T>
class PairStore {
 public:
  QJ_DEVICE PairStore(const Output& y, int column, int columns)
      : y_(y),
        first_(static_cast<T*>(y.values) + column),
        count_(columns - column),
        paired_(columns % 2 == 0 && rows_aligned<T, 2>(y.values, y.stride)) {}

  /// Writes pairs[i] to line first + line(i), if offset(i) < left. Any reads of the result all come first, so that they
  /// wait for memory together.
  template <int kCount, class Line, class Offset>
  QJ_DEVICE void write(Float2 (&pairs)[kCount], int first, Line line, Offset offset, int left) const {
    T* const start = first_ + first * y_.stride;
    const auto place = [&](int i) { return start + line(i) * y_.stride; };
    const int first_column_left = count_ > 0 ? left : 0;
    const int second_column_left = count_ > 1 ? left : 0;
    if (y_.accumulate) {
      QJ_UNROLL
      for (int i = 0; i < kCount; ++i)
        pairs[i] = pairs[i] + Float2{Element<T>::value(load_if(offset(i) < first_column_left, place(i))),
                                     Element<T>::value(load_if(offset(i) < second_column_left, place(i) + 1))};
    }
    store_pairs<T>(pairs, place, offset, first_column_left, second_column_left, paired_);
  }

  QJ_DEVICE void write(Float2 pair, int line) const {
    Float2 pairs[1] = {pair};
    const auto none = [](int /*i*/) { return 0; };
    write(pairs, line, none, none, 1);
  }

 private:
  const Output& y_;
  T* first_;
  int count_;
  bool paired_;
};

/// The two together.
template <class T>
class PairWriter {
 public:
  QJ_DEVICE PairWriter(const Output& y, int column, int columns)
      : affine_(y.bias, y.multiplier, column, columns), store_(y, column, columns) {}

  /// Writes pairs[i] to line first + offset(i), if that is before `lines`.
  template <int kCount, class Offset>
  QJ_DEVICE void write(Float2 (&pairs)[kCount], int first, Offset offset, int lines) const {
    QJ_UNROLL
    for (Float2& pair : pairs) pair = affine_(pair);
    store_.write(pairs, first, offset, offset, lines - first);
  }
  QJ_DEVICE void write(Float2 pair, int line) const { store_.write(affine_(pair), line); }

 private:
  Affine affine_;
  PairStore<T> store_;
};

}  // namespace qj::gpu
