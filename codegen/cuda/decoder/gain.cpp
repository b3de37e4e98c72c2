#include "codegen/cuda/decoder/gain.hpp"

#include <fmt/format.h>

namespace qj::cuda {

GainWriter::GainWriter(DecoderWriter& writer, bool close_fit)
    : writer_(writer), out_(writer.out), way_(choose_way(writer, close_fit)) {}

GainWriter::Way GainWriter::choose_way(const DecoderWriter& writer, bool close_fit) {
  if (writer.float_code != nullptr) return writer.float_code->type == FloatType::f16 ? Way::in_one_half : Way::widened;
  const Format& format = writer.format;
  const auto is_f16 = [](const std::optional<Product>& product) {
    return !product || product->real.type == FloatType::f16;
  };
  const Product& scale = format.scale.value();
  if (is_power_of_two(scale) && !format.minimum) return Way::in_exponents;
  // Under one gain, f16 holds every such scale times a code of 4 bits exactly.
  if (scale.real.type == FloatType::ue4m3 && !scale.integer && !format.minimum && code_range(format).magnitude() < 16 &&
      !close_fit)
    return Way::constant;
  // Cutting the gain in two costs about as much as widening two floats.
  const bool many = writer.tile.k() > 2 * format.run(scale.real.field);
  return many && is_f16(format.scale) && is_f16(format.minimum) ? Way::in_two_halves : Way::widened;
}

/// Of one row's float codes, in this thread. Those of 16 bits are compared two at a time, as they are.
std::string GainWriter::row_peak(int parity) {
  const Float& code = *writer_.float_code;
  std::string peak = "0";
  for (int pair = 0; pair < writer_.tile.pairs(); ++pair) {
    if (code.type == FloatType::f32) {
      const std::string two = writer_.float_pair(pair, parity);
      peak = out_.let("float", "peak", fmt::format("max_magnitude(max_magnitude({0}, {1}.x), {1}.y)", peak, two), 2);
    } else {
      const std::string two = writer_.reader.gather(writer_.tile.along_k(code.field, pair, parity));
      peak = pair == 0 ? two : out_.let("u32", "peak", fmt::format("max_magnitudes({}, {})", peak, two));
    }
  }
  return peak;
}

std::string GainWriter::code_peak() {
  const std::string even = row_peak(0);
  const std::string odd = row_peak(1);
  if (writer_.float_code->type == FloatType::f32)
    return fmt::format("Float2{{max_over_lanes<4>({}), max_over_lanes<4>({})}}", even, odd);
  return widen_pair(writer_.float_code->type, fmt::format("peak_of_rows({}, {})", even, odd));
}

/// Both rows' bytes, each alone in its half, where they order as bf16 numbers do.
std::string GainWriter::exponents(const std::string& field, int pair) {
  return out_.keep_as(fmt::format("exponents {} {}", field, writer_.tile.value_index(field, pair)), "u32", "exponents",
                      1, [&] { return writer_.factor_bits(field, pair) + " & 0x00ff00ff"; });
}

std::string GainWriter::factor_peak(const Product& product) {
  const Float& number = product.real;
  const bool widened = way_ == Way::widened;
  std::string peak;
  for (int pair = 0; pair < writer_.tile.pairs(); pair += writer_.format.run(number.field) / 8) {
    const std::string value = widened                     ? writer_.real(product, pair)
                              : way_ == Way::in_exponents ? exponents(number.field, pair)
                                                          : writer_.factor_bits(number.field, pair);
    peak = pair == 0 ? value
                     : out_.let("auto", "peak", fmt::format("max_magnitudes({}, {})", peak, value), widened ? 2 : 1);
  }
  return widened ? peak : widen_pair(number.type, peak);
}

std::string GainWriter::peak(int limit, int minimum_excess) {
  if (way_ == Way::constant) return "Float2{1, 1}";
  const Format& format = writer_.format;
  std::string peak = writer_.float_code != nullptr ? code_peak() : factor_peak(format.scale.value());
  const auto raise = [&](const std::string& other) {
    peak = out_.let("Float2", "peak", fmt::format("max_magnitudes({}, {})", peak, other), 2);
  };
  if (format.minimum) raise(factor_peak(*format.minimum) + " * " + power_of_two(-minimum_excess));
  // Each f16 of the gain is then at most 2^15.
  const int halves = way_ == Way::in_two_halves ? 2 : 1;
  if (way_ != Way::widened && way_ != Way::in_exponents)
    raise(fmt::format("Float2{{{0}, {0}}}", power_of_two(limit - 1 - halves * (kHalfLimit - 1))));
  return peak;
}

void GainWriter::write(int limit, int minimum_excess) {
  writer_.begin();
  const std::string tile_peak = out_.keep("Float2", "tile_peak", peak(limit, minimum_excess), 0);
  out_.end_method();
  out_.begin_method("Float2 peak() const");
  out_.statement(fmt::format("return {};", tile_peak));
  out_.end_method();

  out_.begin_method("void set_gain(Float2 gain)");
  if (way_ == Way::widened)
    gain_ = out_.keep("Float2", "gain", "gain", 0);
  else if (way_ == Way::in_two_halves)
    gain_ = out_.keep("SplitGain", "gain", "SplitGain::of(gain)", 8);
  else if (way_ == Way::in_exponents)
    gain_ =
        out_.keep(fmt::format("ExponentGain<{}>", limit), "gain", fmt::format("ExponentGain<{}>::of(gain)", limit), 8);
  else
    gain_ = out_.keep("Half2", "gain", "to_half2(gain)");
  // Once they are narrow again, they take half the registers.
  for (int pair = 0; way_ == Way::widened && pair < writer_.tile.pairs(); ++pair)
    for (const auto& product : {writer_.format.scale, writer_.format.minimum})
      if (product) factor(*product, pair);
  out_.end_method();
}

std::string GainWriter::factor(const Product& product, int pair) {
  const std::string& field = product.real.field;
  const std::string key = fmt::format("gained {} {}", field, writer_.tile.value_index(field, pair));
  const int instructions = way_ == Way::constant ? 6 : way_ == Way::in_two_halves ? 2 : 3;
  return out_.keep_as(key, "Half2", "gained", instructions, [&] {
    std::string gained;
    if (way_ == Way::widened)
      gained = fmt::format("to_half2({} * {})", writer_.real(product, pair), gain_);
    else if (way_ == Way::constant)
      gained = fmt::format("multiply(ue4m3_as_half2({}), {})", writer_.factor_bits(field, pair), gain_);
    else if (way_ == Way::in_exponents)
      gained = fmt::format("{}.times({})", gain_, exponents(field, pair));
    else
      gained = fmt::format("{}.times({})", gain_, writer_.factor_bits(field, pair));
    return product.negated ? fmt::format("negate({})", gained) : gained;
  });
}

std::string GainWriter::code(int pair, int parity) {
  const Float& code = *writer_.float_code;
  out_.count(way_ == Way::widened ? 3 : 1);
  if (way_ == Way::widened)
    return fmt::format("to_half2({} * {}.{})", writer_.float_pair(pair, parity), gain_, "xy"[parity]);
  return fmt::format("multiply({}, broadcast<{}>({}))",
                     writer_.reader.gather(writer_.tile.along_k(code.field, pair, parity)), parity, gain_);
}

}  // namespace qj::cuda
