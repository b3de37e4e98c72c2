// The matmul for a few tokens, which is bound by memory. It reads the weights once, in the order in which they lie.
// Lanes run along K: each vector of decoded weights meets every token of a tile, and lanes are summed at the row's end.
#include <algorithm>

#include "codegen/host/primitives.hpp"
#include "codegen/host/writer.hpp"

namespace qj::host {
namespace {

using enum Scalar;

/// Far enough to cover the memory's latency, and the page boundaries at which hardware prefetch stops.
constexpr int kPrefetchBytes = 2048;

/// One token's running sums. Parts alternate between two, so that an addition does not wait for the last.
struct Sums {
  explicit Sums(Writer& kernel)
      : products{Variable(kernel.constant({f32, kernel.isa.lanes()}, 0)), Variable(*products[0])},
        corrections(kernel.constant({f32, std::max(kernel.steps.groups(), 1)}, 0)) {}

  void add(int part, Value a, Value b) const { products[part % 2].set(multiply_add(a, b, *products[part % 2])); }

  [[nodiscard]] Value total() const {
    const Value sum = (*products[0] + *products[1]).reduce(std::plus{});
    return sum + (*corrections).reduce(std::plus{});
  }

  std::array<Variable, 2> products;
  Variable corrections;  // for the weights' minimums and the bias of their codes, a lane to a group
};

void add_floats(Writer& kernel, const Decoder& decoder, Value records, const std::vector<Sums>& tile) {
  for (int part = 0; part < decoder.parts(); ++part) {
    const Value weights = decoder.operands(part, 0);
    for (int t = 0; t < std::ssize(tile); ++t) {
      const Value x = records + (t * kernel.steps.record_bytes() + part * kernel.isa.vector_bytes);
      tile[t].add(part, weights, x.load(weights.type()));
    }
  }
}

void add_codes(Writer& kernel, const Decoder& decoder, Value records, const std::vector<Sums>& tile) {
  const Steps& steps = kernel.steps;
  const Isa& isa = kernel.isa;
  const auto read = [&](int t, int offset, Type type) {
    return (records + (t * steps.record_bytes() + offset)).load(type);
  };

  const Value scales = decoder.scales();
  const bool has_minimum = kernel.problem.format->minimum.has_value();
  Value excess = has_minimum ? decoder.minimums() : scales * steps.bias;  // of scale * biased code over the weight
  if (has_minimum && steps.bias != 0) excess = excess + scales * steps.bias;

  std::vector<Value> factors;
  for (int t = 0; t < std::ssize(tile); ++t) {
    const Value x_scales = read(t, Steps::scales_at(), scales.type());
    factors.push_back(scales * x_scales);
    if (!has_minimum && steps.bias == 0) continue;
    const Value x_sums = read(t, steps.sums_at(), scales.type());
    tile[t].corrections.set(multiply_add(excess * x_scales, x_sums, *tile[t].corrections));
  }

  for (int part = 0; part < decoder.parts(); ++part) {
    const Value codes = decoder.operands(part, steps.bias);
    const auto group_of = [&](int lane) { return (part * isa.vector_bytes + 4 * lane) / steps.group; };
    for (int t = 0; t < std::ssize(tile); ++t) {
      DotProduct dot(isa, steps.codes, kernel.constant({i32, isa.lanes()}, 0));
      dot.add(codes, read(t, part * isa.vector_bytes, codes.type()));
      const Value products = dot.total().to(f32);
      tile[t].add(part, products, factors[t].shuffle(isa.lanes(), group_of));
    }
  }
}

}  // namespace

void write_stream(Writer& kernel, const Plan& plan) {
  const Steps& steps = kernel.steps;
  kernel.loop("row", kernel.first_row, kernel.end_row, 1, [&](Value row) {
    kernel.each_tile(plan.tokens, [&](Value token, int size) {
      std::vector<Sums> tile;
      tile.reserve(size);
      for (int t = 0; t < size; ++t) tile.emplace_back(kernel);
      kernel.each_step([&](Value step, int count) {
        const Value ahead = kernel.blocks(row, step) + kPrefetchBytes;
        for (int line = 0; line < kernel.problem.format->bytes(count); line += kCacheLine) (ahead + line).prefetch(1);
        const Decoder decoder = kernel.decoder(row, step, count);
        (steps.quantized ? add_codes : add_floats)(kernel, decoder, kernel.record(step, token), tile);
      });
      for (int t = 0; t < size; ++t) kernel.write_output(token + t, row, tile[t].total());
    });
  });
}

}  // namespace qj::host
