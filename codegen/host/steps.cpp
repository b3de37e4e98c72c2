#include "codegen/host/steps.hpp"

#include <algorithm>

#include "codegen/host/primitives.hpp"
#include "codegen/problem.hpp"

namespace qj::host {

Steps::Steps(const Format& format, std::int64_t k, const Isa& isa, bool allow_int8)
    : quantized(!std::holds_alternative<Float>(format.code)),
      int8(quantized && allow_int8),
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
  const Range plain = code_range(format);
  bias = code_bias(isa, plain);
  codes = {plain.low + bias, plain.high + bias};
}

int Steps::record_bytes() const { return int8 ? round_up(offsets_at() + 4 * groups(), kCacheLine) : operand_bytes(); }

}  // namespace qj::host
