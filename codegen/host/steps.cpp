#include "codegen/host/steps.hpp"

#include <algorithm>
#include <array>

#include "codegen/host/primitives.hpp"
#include "codegen/problem.hpp"

namespace qj::host {

std::string_view name_of(Rounding rounding) {
  return std::array{"f32", "int8", "bf16"}.at(static_cast<std::size_t>(rounding));
}

bool has_narrow_scales(const Format& format) {
  return format.scale->real.type == FloatType::f16 || format.scale->real.type == FloatType::ue4m3;
}

Steps::Steps(const Format& format, std::int64_t k, const Isa& isa, Rounding rounding)
    : quantized(!std::holds_alternative<Float>(format.code)),
      int8(quantized && rounding == Rounding::int8),
      bf16(quantized && rounding == Rounding::bf16),
      weights(quantized ? kOperandBytes : kOperandBytes / 4),
      bytes(static_cast<int>(format.bytes_in_line(weights))),
      whole(k / weights),
      tail(static_cast<int>(k % weights)) {
  if (!quantized) return;
  group = kActivationRun;
  for (const std::optional<Product>& product : {format.scale, format.minimum}) {
    if (product) group = std::min(group, format.run(product->real.field));
    if (product && product->integer) group = std::min(group, format.run(product->integer->field));
  }
  evens_first = int8 && isa.vector_bytes == kActivationRun && group < kActivationRun;
  const Range plain = code_range(format);
  bias = bf16 ? 0 : code_bias(isa, format);
  codes = {plain.low + bias, plain.high + bias};
}

int Steps::record_bytes() const { return int8 ? round_up(offsets_at() + 4 * groups(), kCacheLine) : operand_bytes(); }

}  // namespace qj::host
