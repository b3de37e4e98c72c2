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

/// Values of `width` adjacent bits, the first at bit `start`. Digits are given slowest first.
Field bits(int width, int start, std::initializer_list<Digit> digits = {});
/// The usual layout: values fill the lowest bits of `span` bytes, then their next bits, then the next span.
Field striped(int width, int count, int byte, int span = 1);
/// Each value takes its low bits from one field and its high bits from the other.
Field planes(Field low, const Field& high);
/// The values of one field, followed by those of the other.
Field chain(Field first, const Field& second);

// ---- What they mean

enum class FloatType : std::uint8_t { f32, f16, bf16 };

/// times * field + plus.
struct Int {
  std::string field;
  int times = 1;
  int plus = 0;
  bool is_signed = false;
};

struct Float {
  std::string field;
  FloatType type = FloatType::f16;
};

/// The field picks one of 16 integers.
struct Table {
  std::string field;
  std::span<const std::int8_t, 16> values;
};

/// The field picks an entry of `entry_size` magnitudes. Bit i of a value of `signs` negates the i-th of its 8 weights.
struct Grid {
  std::string field;
  std::span<const std::int8_t> entries;
  int entry_size;
  std::string signs;
};

using Code = std::variant<Int, Table, Grid, Float>;

/// A float field, times an integer field if there is one.
struct Product {
  Float real;
  std::optional<Int> integer{};
};

struct Format {
  std::string name;
  int id;  // in GGUF files
  int block_weights;
  int block_bytes;
  Code code;
  std::optional<Product> scale{};
  std::optional<Product> minimum{};
  std::map<std::string, Field> fields;

  [[nodiscard]] const Field& field(const std::string& field_name) const { return fields.at(field_name); }
  /// How many consecutive weights one value of the field governs.
  [[nodiscard]] int run(const std::string& field_name) const { return block_weights / field(field_name).count(); }
  [[nodiscard]] std::int64_t bytes(std::int64_t weights) const { return weights / block_weights * block_bytes; }
};

/// The least and greatest value of an integer.
struct Range {
  int low;
  int high;

  [[nodiscard]] int magnitude() const { return -low > high ? -low : high; }
};

Range range(const Format& format, const Int& integer);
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
