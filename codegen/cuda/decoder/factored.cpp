// The decoder for a few tokens. The MMA multiplies bare codes, and gives a sum for each part of the tile that has one
// scale. Scales, minimums and the codes' bias are then applied to those sums, in f32, each by one thread of the quad.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "codegen/cuda/decoder/writer.hpp"
#include "templates/types.cuh"

namespace qj::cuda {
namespace {

/// An MMA sums across the quad, so all that is applied afterwards must be the same for its four threads.
bool can_be_factored(const Problem& problem) {
  const Format& format = *problem.format;
  const auto* const grid = std::get_if<Grid>(&format.code);
  return format.scale && constant_run(format) >= 4 * Tile(format, problem.k).run() && (grid == nullptr || !grid->plus);
}

class Weigher {
 public:
  Weigher(DecoderWriter& writer, int sections)
      : writer_(writer),
        part_k_(std::min(constant_run(writer.format), writer.tile.k() / sections)),
        ways_(sections / 2),
        own_parts_(writer.tile.k() / part_k_ / ways_) {}

  [[nodiscard]] int part_steps() const { return part_k_ / gpu::kStepK; }

  /// `sums` are those of code * activation over each of the thread's parts, and `totals` those of the activations.
  /// The result is freed of the activations' 2^TokenScale::kExponent as well, which it may have no room for.
  void write() {
    const CodeLowering& codes = writer_.codes;
    writer_.out.begin_method(
        fmt::format("Float2 weigh([[maybe_unused]] int way, const Float2 (&sums)[{0}], [[maybe_unused]] const float "
                    "(&totals)[{0}])",
                    own_parts_));
    std::string result = weigh(writer_.format.scale.value(), {-codes.unit(0), -codes.unit(1)}, [&](int part) {
      if (codes.bias() == 0) return fmt::format("sums[{}]", part);
      return writer_.out.let(
          "Float2", "sum",
          fmt::format("sums[{0}] + Float2{{{1:a}F, {2:a}F}} * totals[{0}]", part,
                      std::ldexp(codes.bias(), codes.unit(0)), std::ldexp(codes.bias(), codes.unit(1))),
          2);
    });
    if (const auto& minimum = writer_.format.minimum)
      result += (minimum->negated ? " + " : " - ") +
                weigh(*minimum, {0, 0}, [](int part) { return fmt::format("totals[{}]", part); });
    writer_.out.statement(fmt::format("return {};", result), 2);
    writer_.out.end_method();
  }

 private:
  /// A register with the field's value for one of the thread's own parts, wherever in the quad it is.
  std::string own_bits(const std::string& field, int part) {
    std::vector<std::string> words(ways_);
    for (int way = 0; way < ways_; ++way)
      words[way] = writer_.factor_bits(field, (way * own_parts_ + part) * part_k_ / 8);
    if (std::ranges::count(words, words.front()) == ways_) return words.front();
    return writer_.out.let("u32", "picked", fmt::format("pick(way, {})", fmt::join(words, ", ")), ways_ - 1);
  }

  /// The sum over the thread's parts of product * term, times 2^exponent for each row.
  std::string weigh(const Product& product, std::array<int, 2> exponents, const std::function<std::string(int)>& term) {
    ClassWriter& out = writer_.out;
    const auto accumulate = [&](std::string& sum, const std::string& factor, const std::string& value) {
      sum = out.let("Float2", "weighed", fmt::format("{}{} * {}", sum.empty() ? "" : sum + " + ", factor, value), 2);
    };
    const bool subnormal = product.integer && is_plain(*product.integer);
    std::map<std::string, std::string> by_real;  // parts that share a float are added up before it is applied
    for (int part = 0; part < own_parts_; ++part) {
      std::string& sum = by_real[widen_pair(product, own_bits(product.real.field, part))];
      if (!product.integer) {
        sum = sum.empty() ? term(part) : out.let("auto", "weighed", fmt::format("{} + {}", sum, term(part)), 2);
        continue;
      }
      const std::string bits = own_bits(product.integer->field, part);
      const std::string integer =
          subnormal ? out.let("Half2", product.integer->field,
                              fmt::format("{} & {:#010x}", bits,
                                          pair_mask(writer_.format.field(product.integer->field).width())))
                    : writer_.integer(*product.integer, bits);
      accumulate(sum, out.let("Float2", "factor", fmt::format("from_half2({})", integer), 2), term(part));
    }
    const int unit = (subnormal ? kSubnormalUnit : 0) - remaining_exponent(product);
    const std::string rest = fmt::format(" * (Float2{{{}, {}}} * power_of_two(-TokenScale::kExponent))",
                                         power_of_two(exponents[0] - unit), power_of_two(exponents[1] - unit));
    // Sums of codes that are not subnormal would overflow with the greatest scales. So those take the rest first, which
    // leaves even the least of them exact.
    const bool early = is_power_of_two(product);
    std::string total;
    for (const auto& [real, sum] : by_real) {
      const int instructions = widening_instructions(product.real.type);
      accumulate(total, out.let("Float2", product.real.field, early ? real + rest : real, instructions), sum);
    }
    return early ? total : total + rest;
  }

  DecoderWriter& writer_;
  int part_k_;
  int ways_;  // threads of a quad that share a token, and so have different parts
  int own_parts_;
};

}  // namespace

Decoder factored_decoder(const Problem& problem, int sections, DecoderLimits limits) {
  if (!can_be_factored(problem)) return scaled_decoder(problem, limits);
  DecoderWriter writer(problem, {.codebook_bytes = limits.codebook_bytes, .fp8_conversions = limits.fp8_conversions});
  writer.begin();
  writer.out.end_method();
  writer.write_chunks("Fragment (&out)[4]", [&](int pair, int parity) { return writer.codes.pair(pair, parity); });
  Weigher weigher(writer, sections);
  weigher.write();
  return writer.finish({{"kPartSteps", weigher.part_steps()}});
}

}  // namespace qj::cuda
