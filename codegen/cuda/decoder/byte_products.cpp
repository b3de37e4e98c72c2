#include "codegen/cuda/decoder/byte_products.hpp"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <stdexcept>

#include "templates/types.cuh"

namespace qj::cuda {
namespace {

constexpr int kMantissaBits = 23;

/// A field that lies `offset` bits up in `word` is or-ed into the float whose mantissa counts in its steps there.
std::string integer_from(const Format& format, const Int& number, const std::string& word, int offset, double unit) {
  const int width = format.field(number.field).width();
  const int sign = number.is_signed ? 1 << (width - 1) : 0;
  const double base = std::ldexp(unit, exact_log2(number.times) + kMantissaBits - offset);
  const double excess = base - range(format, number).low * unit;
  if (static_cast<float>(excess) != excess) throw std::logic_error(format.name + ": " + number.field + " is not exact");
  return fmt::format("raise_field({}, {:#x}, {:#010x}) - {:a}F", word, ((1 << width) - 1) << offset,
                     std::bit_cast<std::uint32_t>(static_cast<float>(base)) | sign << offset, excess);
}

}  // namespace

std::string ProductLowering::at(const Product& product, int step, std::array<double, 2> units) {
  ClassWriter& out = writer_.out;
  std::string real = writer_.real(product, 2 * step);
  if (product.negated) real = out.keep("Float2", "negated", real + " * -1", 0);
  for (double& unit : units) unit = std::ldexp(unit, remaining_exponent(product));
  if (product.integer)
    return out.let("Float2", "product", fmt::format("{} * {}", real, integers(*product.integer, step, units)), 2);
  if (units[0] == 1 && units[1] == 1) return real;
  return out.keep("Float2", "product", fmt::format("{} * Float2{{{:a}F, {:a}F}}", real, units[0], units[1]), 2);
}

/// Fields are left where they lie, so one shift serves all those that the odd row has in a word.
std::string ProductLowering::integers(const Int& number, int step, std::array<double, 2> units) {
  const Format& format = writer_.format;
  const int width = format.field(number.field).width();
  int offset = 0;
  std::string both;
  if (own_scales_ && !writer_.tile.shared(number.field)) {
    both = writer_.factor_bits(number.field, 2 * step);
  } else {
    const Halves bits = writer_.tile.at(number.field, step * gpu::kStepK);
    if (const int place = writer_.reader.place(bits.low.front()) % 16; place + width <= 16) offset = place;
    both = writer_.reader.gather(bits, offset);
  }
  const bool in_reach = 16 + offset + width <= kMantissaBits;
  const std::string odd = in_reach ? both : writer_.out.let("u32", "moved", both + " >> 16");
  return writer_.out.let("Float2", number.field,
                         fmt::format("Float2{{{}, {}}}", integer_from(format, number, both, offset, units[0]),
                                     integer_from(format, number, odd, in_reach ? 16 + offset : offset, units[1])),
                         4);
}

}  // namespace qj::cuda
