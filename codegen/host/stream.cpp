// The matmul for a few tokens, which is bound by memory. It reads each weight once, and uses it as it is decoded.
// Lanes run along K, and are summed at the row's end. The rows of a tile are taken from far apart, so that each walks
// through memory in order.
#include <algorithm>
#include <utility>

#include "codegen/host/primitives.hpp"
#include "codegen/host/writer.hpp"

namespace qj::host {
namespace {

using enum Scalar;

/// Far enough to cover the memory's latency, and the page boundaries at which hardware prefetch stops.
constexpr int kPrefetchBytes = 2048;

/// One row's running sums, one for each token of the tile.
using Sums = std::vector<Variable>;

void accumulate(const Variable& sum, Value a, Value b) { sum.set(multiply_add(a, b, *sum)); }

void add_floats(Decoder& decoder, const TileRecords& records, const Sums& sums) {
  decoder.each_vector([&](Value weights, int offset) {
    for (int t = 0; t < std::ssize(sums); ++t) accumulate(sums[t], weights, records.load(t, offset, weights.type()));
  });
}

void add_codes(Writer& kernel, Decoder& decoder, const TileRecords& records, const Sums& sums) {
  const Steps& steps = kernel.steps;
  const int lanes = kernel.isa.lanes();

  // The bias leaves in f32, once for a group. Under a scale that may be near the top of f32's range, biased codes would
  // overflow where the weights do not, so there it leaves each lane's integer sum.
  const int late_bias = has_narrow_scales(*kernel.problem.format) ? steps.bias : 0;
  const auto start = [&](Value x) {
    const Value zero = kernel.constant({i32, lanes}, 0);
    if (late_bias == steps.bias) return zero;
    DotProduct dot(kernel.isa, steps.codes, zero);
    dot.add(kernel.constant(x.type(), steps.bias), x);
    return zero - dot.total();
  };

  const Value scales = decoder.scales();
  const std::optional<Value> minimums =
      kernel.problem.format->minimum ? std::optional(decoder.minimums()) : std::nullopt;
  std::vector<Value> factors;
  for (int t = 0; t < std::ssize(sums); ++t) {
    const Value x_scales = records.load(t, Steps::scales_at(), scales.type());
    factors.push_back(scales * x_scales);
    // By how much scale * biased code exceeds the weight, in each group, times the scale of its activations.
    std::optional<Value> excess;
    if (minimums) excess = *minimums * x_scales;
    if (late_bias != 0) excess = excess ? *excess + factors[t] * late_bias : factors[t] * late_bias;
    if (!excess) continue;
    for (int first = 0, count = std::min(lanes, steps.groups()); first < steps.groups(); first += count) {
      const Value x_sums = records.load(t, steps.sums_at() + 4 * first, {f32, count});
      accumulate(sums[t], excess->slice(first, count).pad(lanes), x_sums.pad(lanes));
    }
  }

  for (int part = 0; part < decoder.parts(); ++part) {
    const Value codes = decoder.operands(part, steps.bias);
    const auto group_of = [&](int lane) { return 4 * (part * lanes + lane) / steps.group; };
    for (int t = 0; t < std::ssize(sums); ++t) {
      const Value x = records.load(t, 4 * part * lanes, codes.type());
      DotProduct dot(kernel.isa, steps.codes, start(x));
      dot.add(codes, x);
      const Value products = dot.total().to(f32);
      accumulate(sums[t], products, factors[t].shuffle(lanes, group_of));
    }
  }
}

/// Integer sums are folded until each lane is one group's, so a whole vector of groups shares one conversion and one
/// multiplication.
void add_groups(Writer& kernel, Decoder& decoder, const TileRecords& records, const Sums& sums) {
  const Steps& steps = kernel.steps;
  const int lanes = kernel.isa.lanes();
  const int part_weights = decoder.part_weights();
  const int dot_parts = ceil_div(steps.group, part_weights);
  const DotProduct empty(kernel.isa, steps.codes, kernel.constant({i32, lanes}, 0));
  const Value scales = decoder.scales();
  const std::optional<Value> minimums =
      kernel.problem.format->minimum ? std::optional(decoder.minimums()) : std::nullopt;

  const auto add_scaled = [&](int t, int place, Value products) {
    const auto entries = [&](int at, Scalar scalar) { return records.load(t, at + 4 * place, {scalar, lanes}); };
    const Value unbiased = (steps.bias == 0 ? products : products + entries(steps.offsets_at(), i32)).to(f32);
    const Value own_scales = scales.slice(place, lanes);
    const Value x_scales = entries(Steps::scales_at(), f32);
    if (minimums)
      accumulate(sums[t],
                 multiply_add(minimums->slice(place, lanes), entries(steps.sums_at(), f32), unbiased * own_scales),
                 x_scales);
    else
      accumulate(sums[t], unbiased, own_scales * x_scales);
  };

  for (int first = 0; first < decoder.parts(); first += lanes * dot_parts) {
    std::vector<Value> codes(std::min(lanes * dot_parts, decoder.parts() - first));
    for (int t = 0; t < std::ssize(sums); ++t) {
      std::vector<DotProduct> dots(lanes, empty);
      for (int i = 0; i < std::ssize(codes); ++i) {
        if (t == 0) codes[i] = decoder.operands(first + i, steps.bias);
        dots[i / dot_parts].add(codes[i], records.load(t, (first + i) * part_weights, codes[i].type()));
      }
      int place = first / dot_parts;
      for (const Value products : sum_lanes(kernel.isa, dots, steps.evens_first))
        add_scaled(t, std::exchange(place, place + lanes), products);
    }
  }
}

void write_tile(Writer& kernel, const Operands& operands, const std::vector<Value>& rows, Value token, int tokens) {
  std::vector<Sums> tile(rows.size());
  for (Sums& sums : tile)
    for (int t = 0; t < tokens; ++t) sums.emplace_back(kernel.constant({f32, kernel.isa.lanes()}, 0));

  std::vector<Weights::Row> starts(rows.size());
  std::ranges::transform(rows, starts.begin(), [&](Value row) { return operands.weights().row(row); });
  // Each row's next step is staged while the other rows are multiplied. Grids have no tail.
  std::vector<Value> staged(Decoder::stages(*kernel.problem.format, kernel.isa) ? rows.size() : 0);
  const auto stage = [&](std::size_t r, Value step) {
    operands.weights().decoder(starts[r], step, kernel.steps.weights).stage(staged[r]);
  };
  for (std::size_t r = 0; r < staged.size(); ++r) {
    staged[r] = kernel.stack("staged", Decoder::kStagedBytes);
    stage(r, kernel.constant({i64}, 0));
  }
  kernel.each_step([&](Value step, int count) {
    const TileRecords records = operands.records(step, token, tokens);
    for (std::size_t r = 0; r < rows.size(); ++r) {
      const Value blocks = operands.weights().blocks(starts[r], step);
      for (int line = 0; line < kernel.problem.format->bytes_in_line(count); line += kCacheLine)
        (blocks + (kPrefetchBytes + line)).prefetch(1);
      Decoder decoder = operands.weights().decoder(starts[r], step, count);
      if (!staged.empty()) decoder.use_staged(staged[r]);
      if (!kernel.steps.int8)
        add_floats(decoder, records, tile[r]);
      else if (kernel.isa.vector_bytes <= kActivationRun)
        add_groups(kernel, decoder, records, tile[r]);
      else
        add_codes(kernel, decoder, records, tile[r]);
      if (!staged.empty()) stage(r, (step + 1).min(kernel.steps.whole - 1));
    }
  });

  for (int t = 0; t < tokens; ++t)
    for (std::size_t r = 0; r < rows.size(); ++r)
      (operands.sums(token + t) + (rows[r] - kernel.first_row) * 4).store((*tile[r][t]).reduce(std::plus{}));
}

}  // namespace

// Rows past the end repeat the last one.
void write_stream(Writer& kernel, const Plan& plan) {
  const Operands operands(kernel);
  const Value spacing = (kernel.end_row - kernel.first_row + (plan.rows - 1)) / plan.rows;
  kernel.loop("row", kernel.first_row, kernel.first_row + spacing, 1, [&](Value row) {
    std::vector<Value> rows(plan.rows);
    for (int r = 0; r < plan.rows; ++r) rows[r] = (row + spacing * r).min(kernel.end_row - 1);
    kernel.each_tile(plan.tokens, [&](Value token, int tokens) { write_tile(kernel, operands, rows, token, tokens); });
  });
}

}  // namespace qj::host
