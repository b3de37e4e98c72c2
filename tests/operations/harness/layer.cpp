#include "operations/harness/layer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "operations/harness/errors.hpp"

namespace qj::test {
namespace {

constexpr qj_clamp kDefaultClamp{7, 1.702F, 1};

/// With mixed formats, a GPU names a plan for each weight. The CPU has one arithmetic for each format.
std::string plan_of_weight(const Problem& problem, const std::string& plan, bool up) {
  if (packing_of(problem, true).format == problem.format) return plan;
  if (!on_gpu()) return device().plans({.format = packing_of(problem, up).format, .k = problem.k, .n = 1}, 1).front();
  const std::size_t second = plan.find(" and for up ");
  return up ? plan.substr(second) : plan.substr(0, second);
}

Weights tall_weights(const Prepared& prepared, bool up, Scales scales) {
  Problem tall = packing_of(prepared.problem, up);
  tall.n *= std::max(tall.experts, 1);
  tall.layout = prepared.problem.layout;
  // Up starts half way through the distinct rows, so that no row of it is its gate's.
  Rows rows = sample_rows({.format = tall.format, .k = tall.k, .n = 2 * tall.n}, scales);
  const auto row_bytes = static_cast<std::int64_t>(quantjit::weight_bytes(tall.format, tall.k));
  if (up) std::ranges::rotate(rows.bytes, rows.bytes.begin() + std::ssize(rows.bytes) / row_bytes / 2 * row_bytes);
  return {{tall, {}, up ? prepared.up_packer : prepared.packer}, rows};
}

template <class T>
std::span<const std::byte> bytes_in(const std::vector<T>& values) {
  return std::as_bytes(std::span(values));
}

/// A dense problem has one, numbered 0.
bool has_expert(const Problem& problem, std::int32_t id) { return id >= 0 && id < std::max(problem.experts, 1); }

const float* floats(const Memory& memory) { return reinterpret_cast<const float*>(memory.data()); }

}  // namespace

Layer::Layer(const Prepared& prepared, Scales scales) : prepared_(prepared) {
  weights_.push_back(tall_weights(prepared, false, scales));
  if (prepared.problem.activation != QJ_NOT_GATED && prepared.problem.gated_weights != QJ_FUSED_WEIGHT)
    weights_.push_back(tall_weights(prepared, true, scales));
}

LayerTrial::LayerTrial(const Layer& layer, const LayerLaunch& launch)
    : layer_(layer),
      launch_(launch),
      gating_(problem().activation, launch.clamp.value_or(kDefaultClamp)),
      top_k_(std::max(problem().top_k, 1)),
      x_rows_(launch.tokens * (launch.per_slot ? top_k_ : 1)),
      y_rows_(launch.tokens * (problem().combine ? 1 : top_k_)),
      x_(problem().input, x_rows_, problem().k, launch.x, problem().input_scales),
      y_(problem().output, y_rows_, problem().n, launch.y, problem().output_scales),
      workspace_bytes_(layer.prepared().kernel.workspace_bytes(launch.tokens)),
      // As floats the two kinds of garbage are NaN and huge; as counters, negative and huge.
      workspace_(aligned_size(workspace_bytes_), launch.tokens % 2 == 1 ? kPoison : std::byte{0x7B}) {
  if (problem().output == QJ_MXFP8) launch_.accumulate = false;
  if (problem().experts > 0) id_memory_ = Memory(launch.tokens * top_k_ * sizeof(std::int32_t));
  if (problem().combine) slot_weight_memory_ = Memory(launch.tokens * top_k_ * sizeof(float));
  Random random(base_seed());
  for (unsigned bit = 1; const Weights& weights : layer.weights()) {
    Operand& operand = operands_.emplace_back();
    operand.limit = nmse_limit(plan_of_weight(problem(), plan(), bit == 2));
    for (std::int64_t row = 0; row < weights.period(); ++row) operand.row_sizes.push_back(rms(weights.row(row)));
    if ((launch.biases & bit) != 0) {
      // Large enough to pass the clamps on their own, now and then, under even scales.
      for (std::int64_t row = 0; row < weights.prepared().problem.n; ++row)
        operand.biases.push_back(std::ldexp(random.bell(), static_cast<int>(random.between(-4, 3))));
      operand.bias_memory = Memory(bytes_in(operand.biases));
    }
    if ((launch.multipliers & bit) != 0) {
      for (int expert = 0; expert < std::max(problem().experts, 1); ++expert)
        operand.multipliers.push_back(random.among(std::array{-0.37F, 2.3F}) * std::exp2(random.bell()));
      operand.multiplier_memory = Memory(bytes_in(operand.multipliers));
    }
    bit *= 2;
  }
  reset(launch.routing);
}

void LayerTrial::reset(Routing routing, std::uint64_t seed) {
  launch_.routing = routing;
  Random random(base_seed() << 32 ^ seed << 24 ^ launch_.tokens);
  ids_ = problem().experts > 0 ? route(problem(), launch_.tokens, routing, random)
                               : std::vector<std::int32_t>(launch_.tokens);
  id_memory_.write(bytes_in(ids_));
  slot_weights_.assign(ids_.size(), 1);
  for (std::size_t slot = 0; problem().combine && slot < ids_.size(); ++slot)
    slot_weights_[slot] = !has_expert(problem(), ids_[slot]) ? NAN : random.between(0, 15) == 0 ? 0 : random.bell();
  slot_weight_memory_.write(bytes_in(slot_weights_));
  reset(sample_activations({.k = problem().k}, x_rows_, seed));
}

void LayerTrial::reset(const Activations& x) {
  const std::int64_t k = problem().k;
  const Activations given = x_.assign(x);

  norms_.clear();
  for (Operand& operand : operands_) operand.products.clear();
  for (auto first = given.begin(); first != given.end(); first += k) {
    const std::span<const float> values(first, k);
    norms_.push_back(std::sqrt(dot(values, values)));
    for (std::size_t i = 0; i < operands_.size(); ++i)
      for (std::int64_t row = 0; row < layer_.weights()[i].period(); ++row)
        operands_[i].products.push_back(dot(values, layer_.weights()[i].row(row)));
  }
  if (launch_.accumulate)
    y_.write([&](std::int64_t y_row, std::int64_t i) { return old_y(y_row, i); }, y_rows_);
  else
    y_.poison();
}

/// Exact in every type.
float LayerTrial::old_y(std::int64_t y_row, std::int64_t row) const {
  return launch_.accumulate ? static_cast<float>((y_row * 29 + row * 13) % 127 - 63) / 64 : 0;
}

quantjit::MatmulArgs LayerTrial::args() const {
  quantjit::MatmulArgs args{.weights = layer_.weights()[0].memory().data(),
                            .x = x_.data(),
                            .y = y_.data(),
                            .tokens = launch_.tokens,
                            .x_stride = x_.stride(),
                            .y_stride = y_.stride(),
                            .bias = floats(operands_[0].bias_memory),
                            .beta = launch_.accumulate ? 1.0F : 0.0F,
                            .flags = launch_.constant_weights ? std::uint32_t{QJ_CONSTANT_WEIGHTS} : 0,
                            .workspace = workspace_.data(),
                            .workspace_bytes = workspace_bytes_,
                            .max_blocks = launch_.max_blocks,
                            .multiplier = floats(operands_[0].multiplier_memory),
                            .ids = reinterpret_cast<const std::int32_t*>(id_memory_.data()),
                            .slot_weights = floats(slot_weight_memory_)};
  args.weight_scales = layer_.weights()[0].scales().data();
  args.x_scales = x_.scales().data();
  args.y_scales = y_.scales().data();
  if (operands_.size() == 2) {
    args.up_weights = layer_.weights()[1].memory().data();
    args.up_scales = layer_.weights()[1].scales().data();
    args.up_bias = floats(operands_[1].bias_memory);
    args.up_multiplier = floats(operands_[1].multiplier_memory);
  }
  if (launch_.clamp && problem().activation == QJ_SWIGLU_CLAMPED) args.clamp = &*launch_.clamp;
  if (launch_.per_slot && problem().experts > 0) args.flags |= QJ_INPUT_PER_SLOT;
  return args;
}

std::string LayerTrial::plan() const {
  return layer_.prepared().kernel.plan(std::max<std::int64_t>(launch_.tokens, 1));
}

std::string LayerTrial::describe() const {
  Problem planned = problem();
  planned.plan = plan();
  const quantjit::MatmulArgs given = args();
  std::string text =
      fmt::format("{}\n{} tokens, {}, x {}, y {}, biases {:02b}, multipliers {:02b}, beta {}, flags {}, max_blocks {}",
                  test::describe(planned), launch_.tokens, layer_.weights()[0].name(), name_of(launch_.x),
                  name_of(launch_.y), launch_.biases, launch_.multipliers, given.beta, given.flags, given.max_blocks);
  if (given.clamp != nullptr)
    text += fmt::format(", clamp {} {} {}", given.clamp->limit, given.clamp->alpha, given.clamp->offset);
  if (problem().experts > 0)
    text += fmt::format("\nrouting: {}, from {}{}", name_of(launch_.routing),
                        fmt::join(std::span(ids_).first(std::min<std::size_t>(ids_.size(), 16)), " "),
                        problem().combine ? "" : "; a token of y is a slot");
  return text;
}

LayerTrial::Linear LayerTrial::linear(bool up, std::int64_t slot, std::int64_t row) const {
  const Operand& operand = up ? operands_.back() : operands_.front();
  const std::int64_t expert = ids_[slot];
  const std::int64_t matrix = problem().gated_weights == QJ_FUSED_WEIGHT ? 2 * expert + (up ? 1 : 0) : expert;
  const std::int64_t tall_row = matrix * problem().n + row;
  const std::int64_t distinct = tall_row % std::ssize(operand.row_sizes);
  const std::int64_t x_row = (launch_.per_slot ? slot : slot / top_k_) % std::ssize(norms_);
  const double multiplier = operand.multipliers.empty() ? 1 : operand.multipliers[expert];
  const double bias = operand.biases.empty() ? 0 : operand.biases[tall_row];
  return {multiplier * operand.products[x_row * std::ssize(operand.row_sizes) + distinct] + bias,
          std::sqrt(operand.limit) * std::abs(multiplier) * norms_[x_row] * operand.row_sizes[distinct],
          0x1p-21 * std::abs(bias)};
}

void LayerTrial::collect(std::vector<Term>& terms, std::int64_t y_row, std::int64_t row) const {
  terms.clear();
  const std::int64_t slots = problem().combine ? top_k_ : 1;
  for (std::int64_t slot = y_row * slots; slot < (y_row + 1) * slots; ++slot)
    if (has_expert(problem(), ids_[slot]))
      terms.push_back({linear(false, slot, row), linear(true, slot, row), slot_weights_[slot]});
}

// An error in y is carried back through the activation: by how many deviations must the gates and ups behind it have
// erred, at the least? They are then held to a plain matmul's limits: six for any one, and one in the mean square.
double LayerTrial::deviations(const std::vector<Term>& terms, double error) const {
  if (error == 0) return 0;
  double last_count = 0;
  double last_swing = 0;
  for (const double count : {0.25, 0.5, 1.0, 2.0, 4.0, kDeviations}) {
    double swing = 0;
    for (const auto& [gate, up, weight] : terms)
      swing += std::abs(weight) * gating_.swing(gate.value, count * gate.deviation + gate.rounding, up.value,
                                                count * up.deviation + up.rounding);
    if (error <= swing) return std::lerp(last_count, count, (error - last_swing) / (swing - last_swing));
    last_count = count, last_swing = swing;
  }
  return kDeviations * error / last_swing;
}

std::string LayerTrial::faults() const {
  const std::int64_t n = problem().n;
  const double limit = std::max(operands_.front().limit, operands_.back().limit);
  const Matrix::Contents y = y_.read();
  WrongOutputs wrong(y_rows_, n);
  std::vector<Tally> all(1);
  std::vector<Tally> by_token(y_rows_);
  std::vector<Tally> by_row(n);
  std::vector<Term> terms;
  for (std::int64_t y_row = 0; y_row < y_rows_; ++y_row) {
    for (std::int64_t row = 0; row < n; ++row) {
      collect(terms, y_row, row);
      double wanted = old_y(y_row, row);
      double sums = std::abs(wanted);  // each is rounded to f32
      double deviation = 0;
      for (const auto& [gate, up, weight] : terms) {
        wanted += weight * gating_(gate.value, up.value);
        sums += std::abs(wanted);
        deviation += gate.deviation + up.deviation;
      }
      if (!std::isfinite(deviation)) continue;
      const double got = y.nearest(y_row * n + row, wanted);
      const double count = deviations(terms, excess_error(problem().output, got, wanted, sums));
      if (count > kDeviations) wrong.add(y_row, row, got, wanted, count);
      if (deviation == 0) continue;
      const double noise = count * count * limit;
      by_token[y_row].add(noise, 1);
      // Repeats of a token err alike, and would make a small sample look fair.
      if (y_row * x_rows_ / y_rows_ < std::ssize(norms_)) by_row[row].add(noise, 1), all[0].add(noise, 1);
    }
  }
  std::string text = y.stray_write + wrong.report() + judge("the output", all, limit);
  return text.empty() ? judge("token", by_token, limit) + judge("row", by_row, limit) : text;
}

}  // namespace qj::test
