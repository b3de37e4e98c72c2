// Each field is drawn from a short list of equally likely raw values, so that a sample costs a few nanoseconds a
// weight.
#include "codegen/sample.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "codegen/field_access.hpp"
#include "codegen/floats.hpp"
#include "codegen/scales_apart.hpp"

namespace qj {
namespace {

constexpr double kDeviation = 0.02;  // typical of a trained layer
constexpr double kReach = 2.4;       // the greatest of 32 normal draws, in deviations: where a quantizer ends its range
constexpr int kDrawBits = 12;
constexpr int kChoices = 1 << kDrawBits;

/// kChoices equally likely raw values of a field, and the root mean square of what they mean.
struct Choices {
  std::vector<std::uint32_t> raw;
  double spread = 0;
};

/// What the engine gives is fixed by the standard, unlike what the distributions make of it.
class Draws {
 public:
  explicit Draws(std::uint64_t seed) : engine_(seed) {}

  /// In [0, kChoices).
  int index() {
    if (bits_left_ < kDrawBits) bits_ = engine_(), bits_left_ = 64;
    bits_left_ -= kDrawBits;
    return static_cast<int>(bits_ >> bits_left_ & (kChoices - 1));
  }
  double uniform(double low, double high) { return low + (high - low) * (index() + 0.5) / kChoices; }
  /// A sum of four uniform draws, of deviation 1.
  double bell() { return (uniform(-1, 1) + uniform(-1, 1) + uniform(-1, 1) + uniform(-1, 1)) * std::sqrt(0.75); }

 private:
  std::mt19937_64 engine_;
  std::uint64_t bits_ = 0;
  int bits_left_ = 0;
};

std::vector<int> meanings(const Format& format, const Int& integer) {
  const FieldAccess access(format.field(integer.field));
  std::vector<int> all(std::size_t{1} << format.field(integer.field).width());
  for (std::uint32_t raw = 0; raw < all.size(); ++raw) all[raw] = access.meaning(integer, raw);
  return all;
}

/// Rounds `wanted(i)` to the nearest of `values`, which raw values index. The spread is taken about `centre`.
template <class Wanted>
Choices nearest(const std::vector<int>& values, double centre, Wanted wanted) {
  Choices choices;
  for (int i = 0; i < kChoices; ++i) {
    const auto best =
        std::ranges::min_element(values, {}, [to = wanted(i)](int value) { return std::abs(value - to); });
    choices.raw.push_back(static_cast<std::uint32_t>(best - values.begin()));
    choices.spread += (*best - centre) * (*best - centre) / kChoices;
  }
  choices.spread = std::sqrt(choices.spread);
  return choices;
}

Choices uniform(const Field& field, double spread) {
  Choices choices{.raw = {}, .spread = spread};
  for (std::uint32_t i = 0; i < kChoices; ++i) choices.raw.push_back(i % (1U << field.width()));
  return choices;
}

/// Sub-scales fill the upper half of their range, since the greatest in a block sets the block's float.
Choices sub_scales(const Format& format, const Int& integer) {
  const Range span = range(format, integer);
  return nearest(meanings(format, integer), 0, [&](int i) {
    return (span.low < 0 && i % 2 == 1 ? span.low : span.high) * (0.5 + 0.5 * i / kChoices);
  });
}

/// Fills in one block at a time.
class Sampler {
 public:
  Sampler(const Format& format, std::uint64_t seed) : draws_(seed) {
    if (const auto* code = std::get_if<Float>(&format.code)) {
      reals_.push_back({FieldAccess(format.field(code->field)), code->type, kDeviation});
      is_float_ = true;
      return;
    }
    const Range codes = code_range(format);
    const double centre = format.minimum ? (codes.low + codes.high) / 2.0 : 0;
    double spread = add_code(format, centre, (codes.high - codes.low) / (2 * kReach));

    double minimum_ratio = centre;
    if (format.scale && format.scale->integer) {
      const Choices scales = sub_scales(format, *format.scale->integer);
      spread *= scales.spread;
      minimum_ratio *= scales.spread;
      add(format, format.scale->integer->field, scales);
    }
    if (format.minimum && format.minimum->integer) {
      const Choices minimums = sub_scales(format, *format.minimum->integer);
      minimum_ratio /= minimums.spread;
      add(format, format.minimum->integer->field, minimums);
      integers_.back().follows = format.scale && format.scale->integer;
    }
    const auto add_real = [&](const Product& product, double size) {
      reals_.push_back({FieldAccess(format.field(product.real.field)), product.real.type,
                        std::ldexp(product.negated ? -size : size, -product.exponent)});
    };
    if (format.scale) add_real(*format.scale, kDeviation / spread);
    if (format.minimum) add_real(*format.minimum, kDeviation / spread * minimum_ratio);
    is_symmetric_ = !format.minimum;
  }

  void fill(std::uint8_t* block) {
    for (const Integers& field : integers_) {
      // A minimum stays near its group's scale, so that it centres the codes.
      if (!field.follows) picks_.resize(field.access.count());
      for (int i = 0; i < field.access.count(); ++i) {
        int& pick = picks_[i % picks_.size()];
        pick = field.follows ? std::clamp(pick + (draws_.index() - kChoices / 2) / 4, 0, kChoices - 1) : draws_.index();
        field.access.write(block, i, field.raw[pick]);
      }
    }
    // The i-th scale and the i-th minimum move together, for the same reason.
    factors_.resize(reals_.front().access.count());
    for (double& factor : factors_) {
      factor = is_float_ ? draws_.bell() : draws_.uniform(0.7, 1.3);
      if (is_symmetric_ && draws_.index() % 2 == 1) factor = -factor;
    }
    for (const Reals& field : reals_)
      for (int i = 0; i < field.access.count(); ++i) {
        const double factor = factors_[i * factors_.size() / field.access.count()];
        field.access.write(block, i, to_bits(field.type, static_cast<float>(field.size * factor)));
      }
  }

 private:
  struct Integers {
    FieldAccess access;
    std::vector<std::uint32_t> raw;
    bool follows = false;  // the field before it
  };
  struct Reals {
    FieldAccess access;
    FloatType type;
    double size;
  };

  double add(const Format& format, const std::string& field, const Choices& choices) {
    integers_.push_back({FieldAccess(format.field(field)), choices.raw});
    return choices.spread;
  }

  /// Returns the spread of the codes.
  double add_code(const Format& format, double centre, double deviation) {
    // Draws come in opposite pairs, so that the list has no mean of its own.
    const auto bell = [&, last = 0.0](int i) mutable {
      last = i % 2 == 0 ? draws_.bell() : -last;
      return centre + deviation * last;
    };
    return std::visit(
        ByKind{[&](const Int& code) { return add(format, code.field, nearest(meanings(format, code), centre, bell)); },
               [&](const Table& code) {
                 return add(format, code.field, nearest({code.values.begin(), code.values.end()}, centre, bell));
               },
               [&](const Grid& code) { return add_grid(format, code); },
               [&](const Trits& code) {
                 return add(format, code.field, uniform(format.field(code.field), std::sqrt(2.0 / 3)));
               },
               [](const Float&) { return 1.0; }},
        format.code);
  }

  double add_grid(const Format& format, const Grid& code) {
    const double squares = std::inner_product(code.entries.begin(), code.entries.end(), code.entries.begin(), 0.0);
    double spread = code.times * std::sqrt(squares / static_cast<double>(code.entries.size()));
    if (!code.signs.empty()) add(format, code.signs, uniform(format.field(code.signs), 1));
    if (code.plus) {
      const Range plus = range(format, *code.plus);
      const auto evenly = [&](int i) { return plus.low + (plus.high - plus.low) * (i + 0.5) / kChoices; };
      // With two arguments, hypot needs glibc 2.35.
      spread = std::hypot(spread, add(format, code.plus->field, nearest(meanings(format, *code.plus), 0, evenly)), 0.0);
    }
    return add(format, code.field, uniform(format.field(code.field), spread));
  }

  Draws draws_;
  std::vector<Integers> integers_;
  std::vector<Reals> reals_;
  std::vector<int> picks_;
  std::vector<double> factors_;
  bool is_float_ = false;
  bool is_symmetric_ = false;
};

/// For float codes with a scale: it draws the weights, and quantizes them as activations are.
class Quantizer {
 public:
  Quantizer(const Format& format, std::uint64_t seed)
      : draws_(seed),
        codes_(format.field(code_field(format))),
        scale_(format.field(format.scale.value().real.field)),
        weights_(format.block_weights) {}

  void fill(std::uint8_t* block) {
    const double deviation = kDeviation * draws_.uniform(0.7, 1.3);
    float peak = 0;
    for (float& weight : weights_) {
      // The bell's own steps are wider than those of the smallest codes.
      const double bell = draws_.bell();
      weight = static_cast<float>(deviation * (bell + draws_.uniform(-1, 1) / kChoices));
      peak = std::max(peak, std::abs(weight));
    }
    const std::uint32_t scale = gpu::block_scale_for(std::bit_cast<std::uint32_t>(peak));
    const float step = from_bits(FloatType::e8m0, scale);
    scale_.write(block, 0, scale);
    for (int i = 0; i < codes_.count(); ++i) codes_.write(block, i, to_bits(FloatType::e4m3, weights_[i] / step));
  }

 private:
  Draws draws_;
  FieldAccess codes_;
  FieldAccess scale_;
  std::vector<float> weights_;
};

template <class Source>
void fill_blocks(const Format& format, Source source, std::int64_t count, void* blocks) {
  const StoredBlocks stored(format, static_cast<std::uint8_t*>(blocks), count);
  std::vector<std::uint8_t> block(format.block_bytes);
  for (std::int64_t i = 0; i < count / format.block_weights; ++i) {
    source.fill(block.data());
    stored.write(i, block.data());
  }
}

}  // namespace

void sample_weights(const Format& format, std::uint64_t seed, std::int64_t count, void* blocks) {
  if (format.scale && std::holds_alternative<Float>(format.code))
    fill_blocks(format, Quantizer(format, seed), count, blocks);
  else
    fill_blocks(format, Sampler(format, seed), count, blocks);
}

}  // namespace qj
