#include "codegen/reference.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>
#include <vector>

#include "codegen/field_access.hpp"
#include "codegen/floats.hpp"
#include "codegen/scales_apart.hpp"

namespace qj {
namespace {

/// Writes what one node of a description is worth in a block: one number for each run of weights that it governs.
struct Reader {
  int count;
  std::function<void(const std::uint8_t* block, float* values)> read;
};

template <class Meaning>
Reader each_value(const Field& field, const Meaning& meaning) {
  return {field.count(), [access = FieldAccess(field), meaning](const std::uint8_t* block, float* values) {
            for (int i = 0; i < access.count(); ++i) values[i] = static_cast<float>(meaning(access.read(block, i)));
          }};
}

Reader reader(const Format& format, const Int& node) {
  const Field& field = format.field(node.field);
  return each_value(field,
                    [access = FieldAccess(field), node](std::uint32_t raw) { return access.meaning(node, raw); });
}

Reader reader(const Format& format, const Float& node, int exponent = 0) {
  return each_value(format.field(node.field),
                    [type = node.type, exponent](std::uint32_t raw) { return from_bits(type, raw, exponent); });
}

Reader reader(const Format& format, const Table& node) {
  return each_value(format.field(node.field), [values = node.values](std::uint32_t raw) { return values[raw]; });
}

/// Each weight's sign, as 1 or -1.
Reader signs(const Format& format, const Field& field) {
  return {format.block_weights,
          [access = FieldAccess(field), implied = field.width() == 7](const std::uint8_t* block, float* values) {
            for (int i = 0; i < access.count(); ++i) {
              std::uint32_t negated = access.read(block, i);
              if (implied) negated |= std::popcount(negated) % 2 << 7;
              for (int j = 0; j < 8; ++j)
                values[8 * i + j] = static_cast<float>(1 - 2 * static_cast<int>(negated >> j & 1));
            }
          }};
}

/// `whole` has a number for each weight, which `operation` combines with the one of `part` that governs it.
template <class Operation>
Reader combine(Reader whole, Reader part, Operation operation) {
  const int count = whole.count;
  std::vector<float> numbers(part.count);
  return {count, [whole = std::move(whole), part = std::move(part), numbers = std::move(numbers), operation](
                     const std::uint8_t* block, float* values) mutable {
            whole.read(block, values);
            part.read(block, numbers.data());
            const int run = whole.count / part.count;
            for (int i = 0, k = 0; i < part.count; ++i)
              for (int j = 0; j < run; ++j, ++k) values[k] = operation(values[k], numbers[i]);
          }};
}

Reader reader(const Format& format, const Grid& node) {
  Reader code{format.block_weights,
              [indices = FieldAccess(format.field(node.field)), node](const std::uint8_t* block, float* values) {
                for (int i = 0, k = 0; i < indices.count(); ++i) {
                  const auto entry = node.entries.subspan(std::size_t{indices.read(block, i)} * node.entry_size);
                  for (int j = 0; j < node.entry_size; ++j) values[k++] = static_cast<float>(node.times * entry[j]);
                }
              }};
  if (!node.signs.empty()) code = combine(code, signs(format, format.field(node.signs)), std::multiplies{});
  return node.plus ? combine(code, reader(format, *node.plus), std::plus{}) : code;
}

Reader reader(const Format& format, const Trits& node) {
  return {format.block_weights,
          [bytes = FieldAccess(format.field(node.field)), node](const std::uint8_t* block, float* values) {
            for (int k = 0; k < std::ssize(node.places); ++k) {
              const int front = static_cast<int>(bytes.read(block, node.value(k))) * node.power(k) % 256;
              const int digit = front * 3 / 256;
              values[k] = static_cast<float>(digit - 1);
            }
          }};
}

Reader reader(const Format& format, const Product& node) {
  const Reader sign{format.block_weights, [count = format.block_weights, one = node.negated ? -1.0F : 1.0F](
                                              const std::uint8_t*, float* values) { std::fill_n(values, count, one); }};
  const Reader real = combine(sign, reader(format, node.real, node.exponent), std::multiplies{});
  return node.integer ? combine(real, reader(format, *node.integer), std::multiplies{}) : real;
}

}  // namespace

// Short of overflow, both products are exact in f32, so only the subtraction rounds.
void reference_decode(const Format& format, const void* blocks, std::int64_t count, float* values) {
  Reader weights = std::visit([&](const auto& code) { return reader(format, code); }, format.code);
  if (format.scale) weights = combine(reader(format, *format.scale), weights, std::multiplies{});
  if (format.minimum) weights = combine(weights, reader(format, *format.minimum), std::minus{});

  const StoredBlocks stored(format, static_cast<const std::uint8_t*>(blocks), count);
  std::vector<std::uint8_t> block(format.block_bytes);
  for (std::int64_t i = 0; i < count / format.block_weights; ++i) {
    stored.read(i, block.data());
    weights.read(block.data(), values + i * format.block_weights);
  }
}

}  // namespace qj
