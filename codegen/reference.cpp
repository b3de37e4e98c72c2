#include "codegen/reference.hpp"

#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "codegen/field_access.hpp"
#include "codegen/floats.hpp"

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

Reader reader(const Format& format, const Float& node) {
  return each_value(format.field(node.field), [type = node.type](std::uint32_t raw) { return from_bits(type, raw); });
}

Reader reader(const Format& format, const Table& node) {
  return each_value(format.field(node.field), [values = node.values](std::uint32_t raw) { return values[raw]; });
}

Reader reader(const Format& format, const Grid& node) {
  return {format.block_weights,
          [indices = FieldAccess(format.field(node.field)), node, signs = FieldAccess(format.field(node.signs))](
              const std::uint8_t* block, float* values) {
            for (int i = 0, k = 0; i < indices.count(); ++i) {
              const auto entry = node.entries.subspan(std::size_t{indices.read(block, i)} * node.entry_size);
              const std::uint32_t negated = signs.read(block, k / 8);
              for (int j = 0; j < node.entry_size; ++j, ++k)
                values[k] = static_cast<float>(entry[j] * (1 - 2 * static_cast<int>(negated >> k % 8 & 1)));
            }
          }};
}

/// A product of nodes, at every weight of a block.
class Term {
 public:
  Term(const Format& format, const std::optional<Product>& product)
      : values_(format.block_weights), factor_(format.block_weights) {
    if (product) multiply_by(reader(format, product->real));
    if (product && product->integer) multiply_by(reader(format, *product->integer));
  }

  void multiply_by(Reader factor) { factors_.push_back(std::move(factor)); }

  std::span<const float> evaluate(const std::uint8_t* block) {
    std::ranges::fill(values_, 1.0F);
    for (const Reader& factor : factors_) {
      factor.read(block, factor_.data());
      const int run = static_cast<int>(values_.size()) / factor.count;
      for (int i = 0, k = 0; i < factor.count; ++i)
        for (int j = 0; j < run; ++j) values_[k++] *= factor_[i];
    }
    return values_;
  }

 private:
  std::vector<Reader> factors_;
  std::vector<float> values_;
  std::vector<float> factor_;
};

}  // namespace

// Both products are exact in f32, so only the subtraction rounds.
void reference_decode(const Format& format, const void* blocks, std::int64_t count, float* values) {
  Term scaled(format, format.scale);
  scaled.multiply_by(std::visit([&](const auto& code) { return reader(format, code); }, format.code));
  Term minimum(format, format.minimum);

  const auto* block = static_cast<const std::uint8_t*>(blocks);
  for (const float* end = values + count; values < end; values += format.block_weights, block += format.block_bytes) {
    const std::span<const float> products = scaled.evaluate(block);
    if (format.minimum)
      std::ranges::transform(products, minimum.evaluate(block), values, std::minus{});
    else
      std::ranges::copy(products, values);
  }
}

}  // namespace qj
