// The matmul for many tokens on AMX. Tiles cannot apply a scale, and int8 sums would have to leave them for every 32
// weights. So one step of a panel's rows is scaled and rounded to bf16, and sums stay in tiles for the whole step.
//
// The panel is pair[vector of rows][pair along K][row], so each 32 weights of 16 rows are one tile.
#include <cmath>

#include "codegen/host/panel_rows.hpp"
#include "codegen/host/primitives.hpp"

namespace qj::host {
namespace {

using enum Scalar;

constexpr int kLines = TileRegisters::kLines;
constexpr int kLineBytes = TileRegisters::kLineBytes;
constexpr int kDepth = kLineBytes / 2;  // of a product of tiles

// Registers 0 to 3 hold the sums of two tiles of tokens by two of rows.
constexpr int kActivationTiles = 4;
constexpr int kWeightTiles = 6;

/// Weights are cut to bf16 after growing by this factor, which is free as a part of their scale. It adds half a unit in
/// the last place on average, and 0.34 to 0.69 always, so it rounds, and leaves a weight that bf16 holds as it is.
constexpr double kRoundingFactor = 1 + 0x1.6p-9;

/// Tiles take subnormals as zero. So a row whose scales all lie below 2^-96, whose bits these are, is lifted by a power
/// of two, which leaves no sum near overflow, and its sums are lowered at the end.
constexpr int kTinyScale = (127 - 96) << 23;
constexpr double kLift = 0x1p48;

/// One byte of each word, alone at its top. That is one instruction, and keeps the sign.
Value raised(Value words, int byte) {
  const Value bytes = words.as(i8);
  return bytes.shuffle(bytes.lanes(), [&](int i) { return i % 4 == 3 ? i - 3 + byte : bytes.lanes(); }).as(i32);
}

/// The upper halves of two vectors of floats, in pairs.
Value cut_to_pairs(Value even, Value odd) {
  return even.as(i16).shuffle(odd.as(i16), 2 * kLines, [](int i) { return i % 2 == 0 ? i + 1 : 2 * kLines + i; });
}

class TilesKernel {
 public:
  TilesKernel(Writer& kernel, const Plan& plan) : kernel_(kernel), plan_(plan) {}

  void write() {
    clear_sums(kernel_, operands_, plan_);
    if (!is_narrow_) find_lifts();
    kernel_.loop("step", 0, steps_.count(), 1, [&](Value step) {
      kernel_.loop("vector", 0, vectors_, 1, [&](Value vector) { decode(step, vector); });
      kernel_.loop("token", kernel_.first_token, kernel_.end_token, plan_.tokens, [&](Value token) {
        kernel_.loop("vector", 0, vectors_, 2, [&](Value vector) { multiply(step, token, vector); });
      });
    });
    tiles_.release();
    if (!is_narrow_) lower_sums();
  }

 private:
  [[nodiscard]] Value number(int value) const { return kernel_.constant({i64}, value); }

  /// It seldom reads more than a row's first step.
  void find_lifts() const {
    kernel_.loop("row", 0, plan_.rows, 1, [&](Value row) {
      const Weights::Row own = operands_.weights().row((kernel_.first_row + row).min(kernel_.end_row - 1));
      const Variable peak(kernel_.constant({i32}, 0));
      kernel_.each_step([&](Value step, int count) {
        kernel_.branch(*peak < kTinyScale, [&] {
          const Value scales = operands_.weights().decoder(own, step, count).scales().as(i32) & 0x7FFFFFFF;
          peak.set(scales.reduce([](Value a, Value b) { return a.max(b); }));
        });
      });
      (lifts_ + row * 4).store((*peak < kTinyScale).select(kernel_.constant({f32}, kLift), 1));
    });
  }

  void lower_sums() const {
    const Type rows{f32, plan_.rows};
    const Value inverses = kernel_.constant(rows, 1) / lifts_.load(rows);
    kernel_.loop("token", kernel_.first_token, kernel_.end_token, 1, [&](Value token) {
      const Value sums = operands_.sums(token);
      sums.store(sums.load(rows) * inverses);
    });
  }

  void decode(Value step, Value vector) const {
    rows_.decode(kernel_.first_row + vector * kLines, step);
    const int count = steps_.groups() * (has_minimum_ ? 2 : 1);
    std::vector<Value> square;
    for (int i = 0; i < count; ++i) {
      if (i % kLines == 0) square = rows_.across(number(rows_.operand_words() + i));
      const double factor = i < steps_.groups() ? std::ldexp(kRoundingFactor, -raised_bits_) : -kRoundingFactor;
      Value lifted = square[i % kLines];
      if (!is_narrow_) lifted = lifted * (lifts_ + vector * kLineBytes).load({f32, kLines});
      (factors_ + i * kLineBytes).store(lifted * factor);
    }
    kernel_.loop("word", 0, rows_.operand_words(), kLines, [&](Value word) {
      prefetcher_.advance();
      round_square(word, panel_ + (vector * vector_bytes_ + word * (2 * kLineBytes)));
    });
  }

  /// Turns 16 words of codes into 32 lines of pairs.
  void round_square(Value first_word, Value lines) const {
    const std::vector<Value> square = rows_.across(first_word);
    const Value factors = factors_ + first_word * (4 * kLineBytes / steps_.group);
    Value scale;
    Value minimum;
    for (int word = 0; word < kLines; ++word) {
      if (const int group = 4 * word / steps_.group; 4 * word % steps_.group == 0) {
        scale = (factors + group * kLineBytes).load({f32, kLines});
        if (has_minimum_) minimum = (factors + (steps_.groups() + group) * kLineBytes).load({f32, kLines});
      }
      const auto weights = [&](int byte) {
        const Value codes = raised(square[word], byte).signed_shift(24 - raised_bits_).to(f32);
        return has_minimum_ ? multiply_add(codes, scale, minimum) : codes * scale;
      };
      for (const int pair : {0, 1}) {
        const Value even = weights(2 * pair);
        (lines + (2 * word + pair) * kLineBytes).store(cut_to_pairs(even, weights(2 * pair + 1)));
      }
    }
  }

  /// One step of up to two tiles of tokens by two of rows. A tile's lines beyond the last token read whatever records
  /// follow, and reach only sums that nothing reads.
  void multiply(Value step, Value token, Value vector) const {
    const auto each_token_tile = [&](const std::function<void(int)>& body) {
      body(0);
      kernel_.branch(token + kLines < kernel_.end_token, [&] { body(1); });
    };
    const auto each_sum = [&](const std::function<void(int tile, Value address)>& body) {
      each_token_tile([&](int t) {
        for (const int v : {0, 1}) body(2 * t + v, operands_.sums(token + t * kLines) + (vector + v) * kLineBytes);
      });
    };
    const Value records = operands_.record(step, token);
    // A prompt's records outgrow the second-level cache. Each pair of vectors fetches a tile's for the next step.
    const Value ahead = operands_.record((step + 1).min(steps_.count() - 1), token + vector * (kLines / 2));
    const Value whole = number(steps_.weights);
    const Value depth = steps_.tail == 0 ? whole : (step < steps_.whole).select(whole, steps_.tail);

    each_sum([&](int tile, Value address) { tiles_.load(tile, address, sums_stride_); });
    kernel_.loop("k", 0, depth, kDepth, [&](Value k) {
      const Value weights = panel_ + (vector * vector_bytes_ + k * (kLineBytes / 2));
      each_token_tile([&](int t) {
        const int stride = steps_.record_bytes();
        tiles_.stream(kActivationTiles + t, records + (k * 2 + t * kLines * stride), number(stride));
        for (const int v : {0, 1}) {
          if (t == 0) tiles_.load(kWeightTiles + v, weights + v * vector_bytes_, number(kLineBytes));
          tiles_.multiply_add(2 * t + v, kActivationTiles + t, kWeightTiles + v);
        }
      });
      prefetcher_.advance();
      const Value lines = ahead + k * (2 * kLines);
      for (int line = 0; line < kLines; ++line) (lines + line * kCacheLine).prefetch(2);
    });
    each_sum([&](int tile, Value address) { tiles_.store(tile, address, sums_stride_); });
  }

  /// A step has this many passes of an inner loop for its decoding, and as many for each plan_.tokens.
  static constexpr int kPasses = 16;

  Writer& kernel_;
  Plan plan_;
  Operands operands_{kernel_};
  const Steps& steps_ = kernel_.steps;
  Value sums_stride_ = kernel_.argument(offsetof(MultiplyArgs, sums_stride), i64);
  bool has_minimum_ = kernel_.problem.format->minimum.has_value();
  bool is_narrow_ = has_narrow_scales(*kernel_.problem.format);
  // Codes stay at the top of their words, unless dividing the scale by as much could take it out of f32's range.
  int raised_bits_ = is_narrow_ ? 24 : 0;
  int vectors_ = plan_.rows / kLines;
  int vector_bytes_ = steps_.weights / 2 * kLineBytes;  // of the panel
  PanelRows rows_{kernel_, operands_.weights()};
  Value factors_ = kernel_.stack("factors", 2 * steps_.groups() * kLineBytes);  // scales, then minimums negated
  Value lifts_ = kernel_.stack("lifts", 4 * plan_.rows);
  Value panel_ = kernel_.stack("panel", (vectors_ * vector_bytes_));
  Value rounds_ = (kernel_.end_token - kernel_.first_token - 1) / plan_.tokens + 2;
  Prefetcher prefetcher_{kernel_, plan_.rows* steps_.bytes / kPasses, rounds_, 2};
  TileRegisters tiles_{kernel_};
};

}  // namespace

void write_tiles(Writer& kernel, const Plan& plan) { TilesKernel(kernel, plan).write(); }

}  // namespace qj::host
