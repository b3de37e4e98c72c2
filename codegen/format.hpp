// The vocabulary in which weight formats are described. Every decoder, layout and kernel derives from a description.
//
// WHERE: a field is a list of unsigned values, each given by the positions of its bits in the block. Value i governs
// the weights from i * run on, where run = weights per block / number of values.
// WHAT: weight = product(scale) * code - product(minimum).
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace qj {

// ---- Where the bits sit

/// positions[value][bit], lowest bit first. Position p is bit p % 8 of the block's byte p / 8.
struct Field {
  std::vector<std::vector<int>> positions;

  [[nodiscard]] int count() const { return static_cast<int>(positions.size()); }
  [[nodiscard]] int width() const { return static_cast<int>(positions.front().size()); }
};

/// One digit of a mixed-radix value index, and the bits that each of its steps moves.
struct Digit {
  int radix;
  int stride;
};

/// start + the sum of each digit times its stride, for every index. Digits are given slowest first.
std::vector<int> offsets(int start, std::initializer_list<Digit> digits);
/// Values of `width` adjacent bits, the first at bit `start`.
Field bits(int width, int start, std::initializer_list<Digit> digits = {});
/// The usual layout: values fill the lowest bits of `span` bytes, then their next bits, then the next span.
Field striped(int width, int count, int byte, int span = 1);
/// Each value takes its low bits from one field and its high bits from the other.
Field planes(Field low, const Field& high);
/// The values of one field, followed by those of the other.
Field chain(Field first, const Field& second);

// ---- What they mean

/// The last two are for scales only, and are read as ggml's host decoder reads them. Neither has a sign or a NaN.
enum class FloatType : std::uint8_t {
  f32,
  f16,
  bf16,
  e4m3,   // gpu::Fp8. An input or output of this type is MXFP8.
  e8m0,   // 2^(byte - 127). 255 is 2^128, which fits f32 only once the Product's exponent is added.
  ue4m3,  // E4M3, except that 0x7F is zero and that the top bit is otherwise ignored: 0xFF is 480.
};

/// times * field + plus.
struct Int {
  std::string field;
  int times = 1;
  int plus = 0;
  bool is_signed = false;
};

/// As a code, it is the weight itself; or it has 8 bits, and a scale that is a power of two.
struct Float {
  std::string field;
  FloatType type = FloatType::f16;
};

/// The field picks one of 16 integers.
struct Table {
  std::string field;
  std::span<const std::int8_t, 16> values;
};

/// The field picks an entry of `entry_size` integers. The code is times * (entry, negated by signs) + plus.
/// Bit i of a value of `signs` negates the i-th of its 8 weights. If it has 7 bits, the eighth makes their number even.
struct Grid {
  std::string field;
  std::span<const std::int8_t> entries;
  int entry_size;
  std::string signs{};  // empty if there are none
  int times = 1;
  std::optional<Int> plus{};
};

/// Each byte b of the field holds five digits, those of b / 256 after the point in base 3. The code is digit - 1.
/// The field has no run, and moving bits cannot part the digits of a byte.
struct Trits {
  std::string field;
  std::vector<int> places;  // of each weight in the block: 5 * the field's value + the digit

  [[nodiscard]] int value(int k) const { return places[k] / 5; }
  /// What brings weight k's digit to the front of its byte: the digit is (byte * power % 256) * 3 / 256.
  [[nodiscard]] int power(int k) const {
    int result = 1;
    for (int digit = 0; digit < places[k] % 5; ++digit) result *= 3;
    return result;
  }
};

using Code = std::variant<Int, Table, Grid, Trits, Float>;

/// A float field, times an integer field if there is one, times the constant 2^exponent or its negative.
struct Product {
  Float real;
  std::optional<Int> integer{};
  int exponent = 0;
  bool negated = false;  // of a minimum only, which is then added
};

struct Format {
  std::string name;
  int id;  // in GGUF files, if they have the format
  int block_weights;
  int block_bytes;
  Code code;
  std::optional<Product> scale{};
  std::optional<Product> minimum{};
  std::map<std::string, Field> fields;
  /// Unpacked, the last byte of each block is kept in an array of its own, in a gpu::ScaleOrder.
  bool scales_apart = false;

  [[nodiscard]] const Field& field(const std::string& field_name) const { return fields.at(field_name); }
  /// How many consecutive weights one value of the field governs.
  [[nodiscard]] int run(const std::string& field_name) const { return block_weights / field(field_name).count(); }
  [[nodiscard]] std::int64_t bytes(std::int64_t weights) const { return weights / block_weights * block_bytes; }
  /// The same, less any scales that are kept apart.
  [[nodiscard]] std::int64_t bytes_in_line(std::int64_t weights) const {
    return bytes(weights) - (scales_apart ? weights / block_weights : 0);
  }
};

/// The least and greatest value of an integer.
struct Range {
  int low;
  int high;

  [[nodiscard]] int magnitude() const { return -low > high ? -low : high; }
};

Range range(const Format& format, const Int& integer);
/// The name of the field that holds the code or its index.
const std::string& code_field(const Format& format);
/// Of a quantized code, which always fits int8.
Range code_range(const Format& format);

std::span<const Format> formats();
/// Null if there is none. Names ignore case.
const Format* find_format(int id);
const Format* find_format(std::string_view name);

/// Builds a visitor for a Code out of one lambda per kind.
template <class... Kinds>
struct ByKind : Kinds... {
  using Kinds::operator()...;
};
template <class... Kinds>
ByKind(Kinds...) -> ByKind<Kinds...>;

}  // namespace qj
