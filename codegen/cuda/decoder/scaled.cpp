// The decoder for many tokens. It yields whole weights in f16, so that one chain of MMAs can run over all of k.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "codegen/cuda/decoder/gain.hpp"

namespace qj::cuda {
namespace {

// A larger codebook would take its room from the stages of activations.
constexpr int kMostCodebookBytes = 32 << 10;

int log2_ceiling(int value) { return std::bit_width(static_cast<unsigned>(value - 1)); }

int largest_code(const Format& format) {
  constexpr int kLargestE4m3 = 448;
  return has_fp8_codes(format) ? kLargestE4m3 : code_range(format).magnitude();
}

/// Where sums are in f16, weights must be small. Codes that are free to be small then leave their scales all the range.
int free_unit(const Format& format, const DecoderLimits& limits) {
  constexpr int kLeast = -17;  // at which the numbers that codes are built from are still normal
  if (!limits.weight_exponent || !format.scale || format.minimum) return 0;
  return std::clamp(*limits.weight_exponent - kHalfLimit - log2_ceiling(largest_code(format)), kLeast, 0);
}

class ScaledWriter : DecoderWriter {
 public:
  ScaledWriter(const Problem& problem, const DecoderLimits& limits)
      : DecoderWriter(problem, {.full_range = true,
                                .subnormal_bytes = limits.subnormal_bytes,
                                .free_unit = free_unit(*problem.format, limits),
                                .codebook_bytes = std::min(limits.codebook_bytes, kMostCodebookBytes),
                                .fp8_conversions = limits.fp8_conversions}),
        allowed_(limits.weight_exponent.value_or(kHalfLimit)),
        gain_(*this, limits.weight_exponent.has_value()) {
    if (format.minimum && remaining_exponent(*format.minimum) != exponent())
      throw std::logic_error(format.name + ": a scale and a minimum must have the same exponent");
    load_ahead = true;
  }

  Decoder write() {
    gain_.write(peak_limit(), centre_bits());
    write_chunks("Fragment (&out)[4]", [&](int pair, int parity) { return weights(pair, parity); });
    Decoder decoder = finish({{"kScaled", 1},
                              {"kPeakLimit", peak_limit()},
                              {"kEvenUnit", unit(0) - exponent()},
                              {"kOddUnit", unit(1) - exponent()}});
    if (float_code == nullptr) decoder.spare_binades = allowed_ - peak_limit() - weight_bits() - unit(1);
    return decoder;
  }

 private:
  /// Both rows' weight = code * scale + offset, for the codes as they are lowered. The offset may be empty.
  struct Line {
    std::string scale;
    std::string offset;
  };

  [[nodiscard]] const Product& scale() const { return format.scale.value(); }

  [[nodiscard]] int exponent() const { return format.scale ? remaining_exponent(scale()) : 0; }
  /// A minimum balances the scale times the codes' centre, and may be that much larger.
  [[nodiscard]] int centre_bits() const { return format.minimum ? log2_ceiling(codes.bias()) : 0; }

  [[nodiscard]] int largest(const Product& product) const {
    return product.integer ? range(format, *product.integer).magnitude() : 1;
  }
  /// How much larger than the peak a weight may be.
  [[nodiscard]] int weight_bits() const {
    return log2_ceiling(largest(scale()) * largest_code(format) +
                        (format.minimum ? largest(*format.minimum) << centre_bits() : 0));
  }

  /// While peak * gain < 2^limit, no scale overflows, and no weight passes the greatest allowed.
  [[nodiscard]] int peak_limit() const {
    if (float_code != nullptr) return std::min(kHalfLimit - 1, allowed_);  // a wider float may round upwards
    const int scale_bits = format.minimum ? centre_bits() : log2_ceiling(largest(scale()));
    return std::min(kHalfLimit - scale_bits, allowed_ - weight_bits() - unit(1));
  }

  /// What is yielded is weight * gain * 2^(unit - exponent).
  [[nodiscard]] int unit(int parity) const {
    return format.minimum && scale().integer ? kSubnormalUnit + subnormal_offset() : codes.unit(parity);
  }

  /// As high as a centred format's integer factors can lie and still be linear.
  [[nodiscard]] int subnormal_offset() const {
    return kLinearBits - format.field(scale().integer.value().field).width();
  }

  /// The offset is a power of two times the scale, so it adds no rounding of its own.
  Line plain(int pair) {
    Line line{gain_.factor(scale(), pair), ""};
    if (const auto& factor = scale().integer)
      line.scale = out.let("Half2", "scale", fmt::format("multiply({}, {})", line.scale, integer(*factor, pair)));
    if (codes.bias() != 0) {
      const std::uint32_t bias = half2_bits(std::ldexp(codes.bias(), unit(0)), std::ldexp(codes.bias(), unit(1)));
      line.offset = out.let("Half2", "offset", fmt::format("multiply({}, {:#010x})", line.scale, bias));
    }
    if (const auto* const grid = std::get_if<Grid>(&format.code); grid != nullptr && grid->plus)
      line.offset = nudge(*grid->plus, line.scale, pair);
    return line;
  }

  /// The offset of codes that one bit moves up or down by one: the scale, with that bit for a sign.
  std::string nudge(const Int& plus, std::string step, int pair) {
    if (format.field(plus.field).width() != 1 || plus.times != -2 || plus.plus != 1)
      throw std::logic_error(format.name + ": a grid's plus must be 1 or -1");
    const double one = std::ldexp(1, unit(0));
    if (one != 1) step = out.let("Half2", "step", fmt::format("multiply({}, {:#010x})", step, half2_bits(one, one)));
    return out.let("Half2", "offset",
                   fmt::format("mask_and_flip({}, 0x80008000, {})", factor_bits(plus.field, pair, 15), step));
  }

  std::string subnormal(const Int& number, int pair) {
    if (!is_plain(number)) throw std::logic_error(format.name + ": with a minimum, integer factors must be plain");
    return out.let("Half2", number.field,
                   fmt::format("{} & {:#010x}", factor_bits(number.field, pair, subnormal_offset()),
                               pair_mask(format.field(number.field).width(), subnormal_offset())));
  }

  /// A whole group shares the rounding error of its offset, so activations of one sign, as after a ReLU, add that error
  /// up. With the codes centred, the offset is centre * scale - minimum, which is small; but it is accurate only if the
  /// two large terms meet unrounded. So the minimum's float is cut in two, and its upper bits times the integer are
  /// exact.
  Line centred(const Product& minimum, int pair) {
    const std::string step = gain_.factor(scale(), pair);
    const std::string floor = gain_.factor(minimum, pair);
    const std::string centre = out.keep(
        "Half2", "centre", fmt::format("multiply({}, {:#010x})", step, half2_bits(codes.bias(), codes.bias())));
    if (!minimum.integer) return {step, out.let("Half2", "offset", fmt::format("subtract({}, {})", centre, floor))};

    const std::uint32_t upper_mask = ~pair_mask(format.field(minimum.integer->field).width());
    const std::string upper = out.keep("Half2", "upper", fmt::format("{} & {:#010x}", floor, upper_mask));
    const std::string lower = out.keep("Half2", "lower", fmt::format("subtract({}, {})", upper, floor));
    const std::string s = subnormal(scale().integer.value(), pair);
    const std::string m = subnormal(*minimum.integer, pair);
    return {out.let("Half2", "scale", fmt::format("multiply({}, {})", s, step)),
            out.let("Half2", "offset",
                    fmt::format("multiply_add({0}, {1}, multiply_add({2}, {3}, negate(multiply({0}, {4}))))", m, lower,
                                s, centre, upper),
                    3)};
  }

  std::string weights(int pair, int parity) {
    if (float_code != nullptr) return gain_.code(pair, parity);
    const auto [slope, offset] = format.minimum ? centred(*format.minimum, pair) : plain(pair);
    const std::string code = codes.pair(pair, parity);
    out.count(1);
    if (offset.empty()) return fmt::format("multiply({}, broadcast<{}>({}))", code, parity, slope);
    return fmt::format("multiply_add({0}, broadcast<{1}>({2}), broadcast<{1}>({3}))", code, parity, slope, offset);
  }

  int allowed_;  // the exponent of the greatest weight
  GainWriter gain_;
};

}  // namespace

Decoder scaled_decoder(const Problem& problem, DecoderLimits limits) {
  const auto* const code = std::get_if<Float>(&problem.format->code);
  if (code != nullptr && code->type == FloatType::f16 && !limits.weight_exponent) return stored_decoder(problem);
  return ScaledWriter(problem, limits).write();
}

}  // namespace qj::cuda
