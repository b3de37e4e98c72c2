// The decoder that dequantizes. Every product fits f32, so only subtracting the minimum rounds, fused or not.
#include <fmt/format.h>

#include "codegen/cuda/decoder/byte_codes.hpp"
#include "codegen/cuda/decoder/byte_products.hpp"

namespace qj::cuda {
namespace {

class ExactWriter : DecoderWriter {
 public:
  explicit ExactWriter(const Problem& problem)
      : DecoderWriter(problem, {}, ByteLowering::least_run(problem)),
        bytes_(*this, ByteLowering::Form::unsigned_bytes, 0),
        products_(*this, true) {}

  Decoder write() {
    begin();
    out.end_method();
    write_chunks("Float2 (&out)[4][4]", [&](int pair, int parity) { return weights(pair, parity); });
    return finish({}, bytes_.codebook(), tile.run());
  }

 private:
  /// A code is whole before it is scaled, or a zero might take the wrong sign.
  std::string weights(int pair, int parity) {
    if (float_code != nullptr) return float_pair(pair, parity);
    const int step = pair / 2;
    const auto in_row = [&](const Product& product) {
      return fmt::format("{}.{}", products_.at(product, step), "xy"[parity]);
    };
    if (has_fp8_codes(format)) {
      out.count(12);  // the families that use this have no conversion
      const std::string word = reader.gather(tile.step_bytes(code_field(format), step, parity));
      return fmt::format("from_fp8_pair({}{}) * {}", word, pair % 2 == 0 ? "" : " >> 16", in_row(format.scale.value()));
    }
    const Bytes bytes = bytes_.step(step, parity, step);
    const int first = bytes_.interleaved() ? pair % 2 : pair % 2 * 2;
    std::string text =
        fmt::format("widen_bytes<{}, {}>({}, {:a}F, {}) * {}", first, first + (bytes_.interleaved() ? 2 : 1),
                    bytes.word, bytes.unit, bytes.low, in_row(format.scale.value()));
    if (format.minimum) text += fmt::format(" - Float2{{{0}, {0}}}", in_row(*format.minimum));
    out.count(6);
    return text;
  }

  ByteLowering bytes_;
  ProductLowering products_;
};

}  // namespace

Decoder exact_decoder(const Problem& problem) { return ExactWriter(problem).write(); }

}  // namespace qj::cuda
