// The matmul for many tokens, which is bound by arithmetic. One step of some rows is decoded into a panel that stays in
// the first-level cache while all the tokens pass over it. Lanes run across rows, so a scale costs one multiplication
// for a whole vector of results, and no lanes are ever summed.
//
// The panel is the transpose of its decoded rows, word[w][row].
#include "codegen/host/panel_rows.hpp"
#include "codegen/host/primitives.hpp"

namespace qj::host {
namespace {

using enum Scalar;

class PanelKernel {
 public:
  PanelKernel(Writer& kernel, const Plan& plan) : kernel_(kernel), plan_(plan) {}

  void write() {
    clear_sums(kernel_, operands_, plan_);
    const Value tiles = ((kernel_.end_token - kernel_.first_token) / plan_.tokens).max(1);
    const Prefetcher prefetcher(kernel_, plan_.rows * steps_.bytes / passes(), tiles, kLeastTiles);
    kernel_.loop("step", 0, steps_.count(), 1, [&](Value step) {
      decode_panel(kernel_.first_row, step);
      kernel_.each_tile(plan_.tokens, [&](Value token, int size) {
        if (steps_.int8)
          multiply_codes(step, token, size, prefetcher);
        else
          multiply_floats(step, token, size, prefetcher);
      });
    });
  }

 private:
  static constexpr int kLeastTiles = 4;  // with fewer, only a part of the rows is fetched ahead
  /// A pass of the inner loop takes one group of codes, or kFloatPass floats.
  static constexpr int kFloatPass = 4;
  [[nodiscard]] int passes() const { return steps_.int8 ? steps_.groups() : operand_words_ / kFloatPass; }

  [[nodiscard]] Value passes_in(Value step) const {
    const Value all = kernel_.constant({i64}, passes());
    if (steps_.tail == 0) return all;
    return (step < steps_.whole).select(all, ceil_div(steps_.tail, steps_.weights / passes()));
  }

  [[nodiscard]] Value vector_at(Value words, int word, int vector) const {
    return words + (word * word_bytes_ + vector * isa_.vector_bytes);
  }

  /// For each token of a tile.
  [[nodiscard]] std::vector<Value> sums_of(Value token, int size) const {
    std::vector<Value> sums(size);
    for (int t = 0; t < size; ++t) sums[t] = operands_.sums(token + t);
    return sums;
  }

  void decode_panel(Value first_row, Value step) const {
    kernel_.loop("vector", 0, plan_.rows, lanes_, [&](Value row) {
      rows_.decode(first_row + row, step);
      kernel_.loop("word", 0, rows_.words(), lanes_, [&](Value word) {
        const Value to = panel_ + (word * word_bytes_ + row * 4);
        const std::vector<Value> square = rows_.across(word);
        for (int i = 0; i < lanes_; ++i) vector_at(to, i, 0).store(square[i]);
      });
    });
  }

  /// Calls `use(t, vector, weights, activations)` for each place in the tile, with one word of each operand.
  template <class Use>
  void outer_product(Value words, const TileRecords& x, int word, int size, Type type, Use use) const {
    std::vector<Value> weights(vectors_);
    for (int v = 0; v < vectors_; ++v) weights[v] = vector_at(words, word, v).load(type);
    for (int t = 0; t < size; ++t) {
      // NEON multiplies by a lane, so one load serves a vector of words.
      const int lane = word % lanes_;
      const Value activations = isa_.is_neon()
                                    ? x.load(t, 4 * (word - lane), type).shuffle(lanes_, [&](int) { return lane; })
                                    : broadcast(x, t, 4 * word, type.scalar);
      for (int v = 0; v < vectors_; ++v) use(t * vectors_ + v, weights[v], activations);
    }
  }

  [[nodiscard]] Value broadcast(const TileRecords& records, int t, int offset, Scalar scalar) const {
    return records.load(t, offset, {scalar}).splat(lanes_);
  }

  void multiply_codes(Value step, Value token, int size, const Prefetcher& prefetcher) const {
    const TileRecords records = operands_.records(step, token, size);
    const std::vector<Value> sums = sums_of(token, size);
    const Type integers{i32, lanes_};
    // Neoverse cores subtract four times as fast as they convert, so there integers are summed in a float's low bits.
    const bool sums_in_floats = isa_.is_neon();
    const Value rounder = kernel_.constant(floats_, kRounder);
    kernel_.loop("group", 0, passes_in(step), 1, [&](Value group) {
      prefetcher.advance();
      const Value place = steps_.place_of(group);
      const TileRecords entries = records + place * 4;
      std::vector<DotProduct> dots;
      for (int t = 0; t < size; ++t) {
        Value start =
            steps_.bias == 0 ? kernel_.constant(integers, 0) : broadcast(entries, t, steps_.offsets_at(), i32);
        if (sums_in_floats) start = start + rounder.as(i32);
        dots.insert(dots.end(), vectors_, DotProduct(isa_, steps_.codes, start));
      }
      const Value words = panel_ + group * (steps_.group / 4 * word_bytes_);
      const TileRecords x = records + group * steps_.group;
      for (int word = 0; word < steps_.group / 4; ++word)
        outer_product(words, x, word, size, integers, [&](int i, Value a, Value b) { dots[i].add(a, b); });

      const Value factors = panel_ + (place + operand_words_) * word_bytes_;
      std::vector<Value> scales(vectors_);
      for (int v = 0; v < vectors_; ++v) scales[v] = vector_at(factors, 0, v).load(floats_);
      for (int t = 0; t < size; ++t) {
        const Value x_scale = broadcast(entries, t, Steps::scales_at(), f32);
        const Value x_sum = broadcast(entries, t, steps_.sums_at(), f32);
        for (int v = 0; v < vectors_; ++v) {
          const Value total = dots[t * vectors_ + v].total();
          const Value dot = sums_in_floats ? total.as(f32) - rounder : total.to(f32);
          const Value sum = vector_at(sums[t], 0, v);
          if (has_minimum_) {
            const Value minimums = vector_at(factors, steps_.groups(), v).load(floats_);
            sum.store(multiply_add(multiply_add(minimums, x_sum, dot * scales[v]), x_scale, sum.load(floats_)));
          } else {  // the scales meet first, since one in E8M0 may lie at the very end of f32's range
            sum.store(multiply_add(dot, scales[v] * x_scale, sum.load(floats_)));
          }
        }
      }
    });
  }

  void multiply_floats(Value step, Value token, int size, const Prefetcher& prefetcher) const {
    const TileRecords records = operands_.records(step, token, size);
    std::vector<Variable> tile;
    tile.reserve(static_cast<std::size_t>(size) * vectors_);
    for (int i = 0; i < size * vectors_; ++i) tile.emplace_back(kernel_.constant(floats_, 0));
    kernel_.loop("word", 0, passes_in(step) * kFloatPass, kFloatPass, [&](Value first) {
      prefetcher.advance();
      const Value words = panel_ + first * word_bytes_;
      const TileRecords x = records + first * 4;
      for (int word = 0; word < kFloatPass; ++word)
        outer_product(words, x, word, size, floats_,
                      [&](int i, Value a, Value b) { tile[i].set(multiply_add(a, b, *tile[i])); });
    });
    const std::vector<Value> sums = sums_of(token, size);
    for (int i = 0; i < size * vectors_; ++i) {
      const Value sum = vector_at(sums[i / vectors_], 0, i % vectors_);
      sum.store(sum.load(floats_) + *tile[i]);
    }
  }

  Writer& kernel_;
  Plan plan_;
  Operands operands_{kernel_};
  const Steps& steps_ = kernel_.steps;
  const Isa& isa_ = kernel_.isa;
  bool has_minimum_ = kernel_.problem.format->minimum.has_value();
  int lanes_ = isa_.lanes();
  Type floats_{f32, lanes_};
  int vectors_ = plan_.rows / lanes_;
  int word_bytes_ = 4 * plan_.rows;  // one word of every row
  PanelRows rows_{kernel_, operands_.weights()};
  int operand_words_ = rows_.operand_words();
  Value panel_ = kernel_.stack("panel", rows_.words() * word_bytes_);
};

}  // namespace

void write_panel(Writer& kernel, const Plan& plan) { PanelKernel(kernel, plan).write(); }

}  // namespace qj::host
