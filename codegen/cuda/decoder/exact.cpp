// The decoder that dequantizes. Every product fits f32, so only subtracting the minimum rounds, fused or not.
#include <fmt/format.h>

#include "codegen/cuda/decoder/writer.hpp"

namespace qj::cuda {
namespace {

std::string product_of(DecoderWriter& writer, const Product& product, int pair, int parity) {
  std::string value = writer.real(product.real, pair);
  if (product.integer)
    value = writer.out.let("Float2", "product",
                           fmt::format("{} * from_half2({})", value, writer.integer(*product.integer, pair)));
  return fmt::format("{}.{}", value, "xy"[parity]);
}

std::string weights_of(DecoderWriter& writer, int pair, int parity) {
  if (writer.float_code != nullptr) return writer.real(*writer.float_code, pair, parity);
  CodeLowering& codes = writer.codes;
  std::string text = fmt::format("from_half2({}) * {}", codes.pair(pair, parity), power_of_two(-codes.unit(parity)));
  if (codes.bias() != 0) text = fmt::format("({0} + Float2{{{1}, {1}}})", text, codes.bias());
  text += " * " + product_of(writer, writer.format.scale.value(), pair, parity);
  if (const auto& minimum = writer.format.minimum)
    text += fmt::format(" + Float2{{-{0}, -{0}}}", product_of(writer, *minimum, pair, parity));
  return text;
}

}  // namespace

Decoder exact_decoder(const Problem& problem) {
  DecoderWriter writer(problem, {});
  writer.begin();
  writer.out.end_method();
  writer.write_chunks("Float2 (&out)[4][4]", [&](int pair, int parity) { return weights_of(writer, pair, parity); });
  return writer.finish({});
}

}  // namespace qj::cuda
