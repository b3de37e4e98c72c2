#include "codegen/cuda/decoder.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <optional>

#include "codegen/cuda/codes.hpp"
#include "codegen/cuda/source.hpp"
#include "templates/types.cuh"

namespace qj::cuda {
namespace {

constexpr int kChunkPairs = 2 * gpu::kChunkSteps;
constexpr int kHalfLimit = 16;  // every finite f16 is below 2^16

std::string power_of_two(int exponent) { return fmt::format("0x1p{}F", exponent); }

class DecoderWriter {
 public:
  DecoderWriter(const Tile& tile, std::optional<int> alignment)
      : tile_(tile),
        format_(tile.format()),
        float_code_(std::get_if<Float>(&format_.code)),
        reader_(out_, tile, alignment),
        codes_(out_, reader_, tile) {}

  void write(Decoding decoding) {
    write_constructor();
    if (decoding == Decoding::scaled) write_set_gain();
    for (int chunk = 0; chunk < tile_.pairs() / kChunkPairs; ++chunk) {
      out_.begin_method(fmt::format("void decode(Chunk<{}>, {})", chunk,
                                    decoding == Decoding::scaled ? "Fragment (&out)[4]" : "Float2 (&out)[4][4]"));
      for (int i = 0; i < 2 * kChunkPairs; ++i) {
        const int pair = chunk * kChunkPairs + i / 2;
        const std::string weights = decoding == Decoding::scaled ? scaled(pair, i % 2) : exact(pair, i % 2);
        out_.statement(fmt::format("out[{}][{}] = {};", i / 4, i % 4, weights), scaled_at_all() ? 1 : 0);
      }
      out_.end_method();
    }
  }

  [[nodiscard]] std::string source() const {
    const std::vector<std::uint32_t> codebook = codes_.codebook();
    std::string text = codebook.empty() ? "" : table("u32", "kCodebook", codebook);
    text += fmt::format("/// {}: 16 rows x {} k.\nstruct Weights {{\n  using Tile = {};\n", format_.name, tile_.k(),
                        reader_.tile_type());
    text += constants({{"kTileK", tile_.k()},
                       {"kRun", tile_.run()},
                       {"kScaled", scaled_at_all() ? 1 : 0},
                       {"kPeakLimit", peak_limit()},
                       {"kEvenUnit", codes_.unit(0)},
                       {"kOddUnit", codes_.unit(1)},
                       {"kCodebookWords", static_cast<int>(codebook.size())}});
    if (!codebook.empty()) text += "  QJ_DEVICE static const u32* codebook() { return kCodebook; }\n";
    return text + fmt::format("\n  struct Decoder {{\n{}    Tile tile_;\n    const u32* codebook_;\n{}  }};\n}};\n\n",
                              out_.methods(), out_.members());
  }

  [[nodiscard]] int instructions() const { return out_.instructions(); }
  [[nodiscard]] int codebook_bytes() const { return static_cast<int>(4 * codes_.codebook().size()); }

 private:
  [[nodiscard]] bool scaled_at_all() const { return float_code_ == nullptr || float_code_->type != FloatType::f16; }

  /// The bits of the largest integer factor, rounded up.
  [[nodiscard]] int integer_bits(const Product& product) const {
    return product.integer ? std::bit_width(static_cast<unsigned>(range(format_, *product.integer).magnitude() - 1)) : 0;
  }

  /// Nothing overflows while peak * gain < 2^limit. A scale has f16's precision; a wider float may round upwards.
  [[nodiscard]] int peak_limit() const { return kHalfLimit - (format_.scale ? integer_bits(*format_.scale) : 1); }

  // ---- Values that are read from the tile

  /// Two floats, from the two halves of `bits`.
  std::string floats(const Halves& bits, FloatType type) {
    if (type == FloatType::f32)
      return fmt::format("Float2{{float_of({}), float_of({})}}", reader_.gather(split_word(bits.low)),
                         reader_.gather(split_word(bits.high)));
    return fmt::format("{}({})", type == FloatType::f16 ? "from_half2" : "from_bfloat2", reader_.gather(bits));
  }

  /// A float factor of both rows, or a pair of one row's float codes. The constructor reads them all, for the peak.
  std::string real(const Float& number, int pair, int parity = 0) {
    const bool code = &number == float_code_;
    std::string& name = reals_[{number.field, tile_.value_index(number.field, pair), parity}];
    if (name.empty()) {
      const Halves bits = code ? tile_.along_k(number.field, pair, parity) : tile_.across_rows(number.field, pair);
      name = out_.keep("Float2", number.field, floats(bits, number.type), number.type == FloatType::f32 ? 0 : 2);
    }
    return name;
  }

  /// An integer factor of both rows, times 2^exponent. Or-ing a field into 1024.0 gives 1024 + field.
  std::string integer(const Int& number, int pair, int exponent) {
    constexpr int kBase = 1024;
    const Halves bits = tile_.across_rows(number.field, pair);
    const int sign = number.is_signed ? 1 << (bits.width() - 1) : 0;
    const double times = std::ldexp(number.times, exponent);
    const double plus = std::ldexp(number.plus - number.times * (kBase + sign), exponent);
    return out_.let("Half2", number.field,
                    fmt::format("multiply_add(mask_and_flip({}, {:#010x}, {:#010x}), {:#010x}, {:#010x})",
                                reader_.gather(bits), pair_mask(bits.width()), half2_bits(kBase + sign, kBase + sign),
                                half2_bits(times, times), half2_bits(plus, plus)),
                    2);
  }

  // ---- The peak, and the gain that follows from it

  void write_constructor() {
    out_.begin_method("Decoder(const Tile& tile, const u32* codebook) : tile_(tile), codebook_(codebook)");
    std::string peak = "Float2{}";
    const auto raise_peak = [&](const std::string& value) {
      peak = out_.let("Float2", "peak", fmt::format("max_magnitudes({}, {})", peak, value), 2);
    };
    std::map<std::string, bool> seen;
    for (int pair = 0; pair < tile_.pairs() && scaled_at_all(); ++pair) {
      if (float_code_ != nullptr) {
        const std::string even = real(*float_code_, pair, 0);
        const std::string odd = real(*float_code_, pair, 1);
        for (const char element : {'x', 'y'}) raise_peak(fmt::format("{{{0}.{2}, {1}.{2}}}", even, odd, element));
      }
      if (format_.scale && !std::exchange(seen[real(format_.scale->real, pair)], true))
        raise_peak(real(format_.scale->real, pair));
      // A minimum is added after the code's tiny unit is applied, so it may be far larger before it overflows.
      if (format_.minimum && !std::exchange(seen[real(format_.minimum->real, pair)], true))
        raise_peak(real(format_.minimum->real, pair) + " * " +
                   power_of_two(peak_limit() + minimum_exponent(1) - (kHalfLimit - 1)));
    }
    if (float_code_ != nullptr && scaled_at_all())
      peak = fmt::format("Float2{{max_over_lanes<4>({0}.x), max_over_lanes<4>({0}.y)}}", peak);
    peak = out_.keep("Float2", "tile_peak", peak, 0);
    out_.end_method();
    out_.begin_method("Float2 peak() const");
    out_.statement(fmt::format("return {};", peak));
    out_.end_method();
  }

  /// A minimum is in the codes' units. Its integer factor is made a fraction, which keeps the float one normal.
  [[nodiscard]] int minimum_exponent(int parity) const { return codes_.unit(parity) + integer_bits(*format_.minimum); }

  void write_set_gain() {
    out_.begin_method("void set_gain([[maybe_unused]] Float2 gain)");
    if (float_code_ != nullptr && scaled_at_all()) gain_ = out_.keep("Float2", "gain", "gain", 0);
    for (int pair = 0; pair < tile_.pairs(); ++pair) {
      if (format_.scale) gained_scale(pair);
      if (format_.minimum) gained_minimum(pair);
    }
    out_.end_method();
  }

  std::string gained_scale(int pair) {
    return out_.keep("Half2", "gained", fmt::format("to_half2({} * gain)", real(format_.scale->real, pair)), 3);
  }

  std::string gained_minimum(int pair) {
    return out_.keep("Half2", "gained",
                     fmt::format("to_half2({} * gain * Float2{{-{}, -{}}})", real(format_.minimum->real, pair),
                                 power_of_two(minimum_exponent(0)), power_of_two(minimum_exponent(1))),
                     5);
  }

  // ---- A pair of one row's weights

  std::string times_integer(const std::string& value, const Product& product, int pair, int exponent,
                            std::string_view hint) {
    if (!product.integer) return value;
    return out_.let("Half2", hint, fmt::format("multiply({}, {})", value, integer(*product.integer, pair, exponent)));
  }

  std::string scaled(int pair, int parity) {
    if (!scaled_at_all()) return reader_.gather(tile_.along_k(float_code_->field, pair, parity));
    if (float_code_ != nullptr)
      return fmt::format("to_half2({} * {}.{})", real(*float_code_, pair, parity), gain_, "xy"[parity]);

    const std::string scale = times_integer(gained_scale(pair), *format_.scale, pair, 0, "scale");
    std::string offset;
    if (format_.minimum)
      offset = times_integer(gained_minimum(pair), *format_.minimum, pair, -integer_bits(*format_.minimum), "offset");
    if (codes_.bias() != 0) {
      const std::uint32_t bias =
          half2_bits(std::ldexp(codes_.bias(), codes_.unit(0)), std::ldexp(codes_.bias(), codes_.unit(1)));
      offset = out_.let("Half2", "offset",
                        offset.empty() ? fmt::format("multiply({}, {:#010x})", scale, bias)
                                       : fmt::format("multiply_add({}, {:#010x}, {})", scale, bias, offset));
    }
    const std::string code = codes_.pair(pair, parity);
    if (offset.empty()) return fmt::format("multiply({}, broadcast<{}>({}))", code, parity, scale);
    return fmt::format("multiply_add({0}, broadcast<{1}>({2}), broadcast<{1}>({3}))", code, parity, scale, offset);
  }

  std::string exact_product(const Product& product, int pair, int parity) {
    std::string value = real(product.real, pair);
    if (product.integer)
      value = out_.let("Float2", "product", fmt::format("{} * from_half2({})", value, integer(*product.integer, pair, 0)));
    return fmt::format("{}.{}", value, "xy"[parity]);
  }

  /// Every product fits f32, so only the subtraction rounds, with or without a fused multiply-add.
  std::string exact(int pair, int parity) {
    if (float_code_ != nullptr) return real(*float_code_, pair, parity);
    std::string text =
        fmt::format("from_half2({}) * {}", codes_.pair(pair, parity), power_of_two(-codes_.unit(parity)));
    if (codes_.bias() != 0) text = fmt::format("({0} + Float2{{{1}, {1}}})", text, codes_.bias());
    text += " * " + exact_product(*format_.scale, pair, parity);
    if (format_.minimum) text += fmt::format(" + Float2{{-{0}, -{0}}}", exact_product(*format_.minimum, pair, parity));
    return text;
  }

  const Tile& tile_;
  const Format& format_;
  const Float* float_code_;  // null if the code is quantized
  ClassWriter out_;
  BitReader reader_;
  CodeLowering codes_;
  std::map<std::tuple<std::string, int, int>, std::string> reals_;
  std::string gain_;
};

}  // namespace

Decoder write_decoder(const Problem& problem, Decoding decoding) {
  const Tile tile(*problem.format, problem.k);
  std::optional<int> alignment;
  if (!problem.packed) alignment = static_cast<int>(std::gcd(problem.row_bytes(), std::gcd(tile.span(), 16)));
  DecoderWriter writer(tile, alignment);
  writer.write(decoding);

  // An unpacked row is copied in 16-byte pieces, each costing a lane about ten instructions, to a line with some slack.
  const int pieces = ceil_div(tile.span() + 16 - alignment.value_or(16), 16);
  const int line_bytes = problem.packed ? tile.span() : (pieces | 1) * 16;
  const int fetch_instructions = problem.packed ? 0 : 10 * gpu::kTileRows * pieces / gpu::kWarpSize;
  return {.tile = tile,
          .name = problem.format->name + (problem.packed ? "_packed" : "_unpacked"),
          .source = writer.source(),
          .tile_bytes = gpu::kTileRows * line_bytes,
          .codebook_bytes = writer.codebook_bytes(),
          .instructions = writer.instructions() + fetch_instructions};
}

}  // namespace qj::cuda
