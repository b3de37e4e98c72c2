#include "runtime/host/matmul.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "codegen/host/steps.hpp"
#include "codegen/siblings.hpp"
#include "runtime/gate_formula.hpp"
#include "runtime/launch_args.hpp"

namespace qj::host {
namespace {

std::array<std::string, 2> plan_lines(const Request& request, const Isa& isa) {
  const auto line = [&](int tokens) {
    return choose_plan(request.problem, isa, tokens, request.preferences, request.plan).text();
  };
  const int few = few_tokens(request.problem);
  return {line(few), line(few + 1)};
}

/// An output has the plans that it would have alone, and so the same bits. A plan's words describe the first weight,
/// so what they ask of the others is its family.
Shape shape_of(const Problem& own, const Request& request, const Isa& isa) {
  const std::vector<Plan> lines = candidates(request.problem, isa, 1, request.preferences);
  const auto is_wanted = [&](const Plan& plan) {
    return plan_matches(std::ranges::find(lines, plan.family, &Plan::family)->text(), request.plan);
  };
  const auto plan = [&](int tokens) {
    const std::vector<Plan> plans = candidates(own, isa, tokens, request.preferences);
    return is_wanted(plans.front()) ? plans.front() : plans.back();
  };
  return {own, {plan(few_tokens(own)), plan(few_tokens(own) + 1)}};
}

}  // namespace

/// One call's arguments, and the stages that run on them.
class Matmul::Launch {
 public:
  Launch(const Matmul& matmul, const qj_matmul_args& args) : matmul_(matmul), args_(args) {
    sides_[0] = {args.weights, args.y, args.y_stride, args.bias, args.multiplier, args.weight_scales, args.y_scales};
    sides_[1] = {args.up_weights, nullptr, 0, args.up_bias, args.up_multiplier, args.up_scales, nullptr};
    std::copy_n(args.siblings, problem_.siblings.size(), &sides_[1]);
  }

  void run(int stage, int slice, int slices) const {
    if (stage == 0) prepare(slice, slices);
    if (stage == 1) problem_.gated() ? multiply<2>(slice, slices) : multiply<1>(slice, slices);
    if (stage == 2 && problem_.combine) combine(slice, slices);
  }

  /// About how many bytes a stage reads or writes.
  [[nodiscard]] std::int64_t bytes(int stage) const {
    if (stage == 0) return inputs_ * problem_.k * 4 * std::ssize(matmul_.conversions_);
    if (stage == 2) return problem_.combine ? slots_ * problem_.n * 4 : 0;
    // A tile of tokens takes about as long as one pass over a matrix. The cap keeps the product within 64 bits.
    const std::int64_t tiles = ceil_div(slots_, matmul_.shapes_[0].plans[0].tokens);
    const std::int64_t passes = std::max(tiles, std::min<std::int64_t>(slots_, problem_.experts));
    std::int64_t weights = 0;
    for (std::size_t side = 0; side < matmul_.sides_.size(); ++side)
      weights += matmul_.shapes_[problem_.gated() ? 0 : side].n * matmul_.sides_[side].storage.row_bytes();
    return std::min<std::int64_t>(passes, kPanelTokens) * weights;
  }

 private:
  /// Of one side of one expert.
  struct Matrix {
    Rows weights;
    const float* bias;
    float multiplier;
  };

  template <class Element>
  [[nodiscard]] Element* at(std::size_t offset) const {
    return reinterpret_cast<Element*>(round_up(reinterpret_cast<std::uintptr_t>(args_.workspace), kCacheLine) + offset);
  }

  [[nodiscard]] bool is_expert(std::int32_t id) const { return id >= 0 && id < problem_.experts; }

  [[nodiscard]] gpu::ScaleOrder y_order(int output) const {
    return {Problem::scale_columns(matmul_.shapes_[output].n), problem_.tiled_output_scales};
  }

  [[nodiscard]] Output y(int output) const {
    const qj_sibling_args& own = sides_[output];
    return {own.y, own.y_stride * bytes_of(problem_.output), args_.beta != 0, {own.y_scales, y_order(output)}};
  }

  [[nodiscard]] Matrix matrix(int side, std::int64_t expert) const {
    const qj_sibling_args& own = sides_[problem_.fused_weight ? 0 : side];
    const std::int64_t row = problem_.fused_weight ? side * problem_.n : 0;
    return {matmul_.sides_[side].storage.rows(own.weights, own.weight_scales, expert, row),
            own.bias ? own.bias + expert * problem_.matrix_rows() + row : nullptr,
            own.multiplier ? own.multiplier[expert] : 1};
  }

  [[nodiscard]] const std::byte* first_row(int side, const Piece& piece) const {
    return matrix(side, piece.matrix).weights.blocks + piece.rows.first * matmul_.sides_[side].storage.row_bytes();
  }

  // Stage 0.
  void prepare(int slice, int slices) const {
    if (problem_.experts > 0 && slice == 0) group_by_expert();
    if (problem_.experts > 0 && !problem_.combine && args_.beta == 0) zero_idle_slots(share_of(slots_, slice, slices));
    const Interval inputs = share_of(inputs_, slice, slices);
    for (std::size_t i = 0; i < matmul_.conversions_.size(); ++i) {
      const ActivationsArgs call{args_.x,
                                 args_.x_stride * bytes_of(problem_.input),
                                 {args_.x_scales, problem_.input_scales()},
                                 at<void>(layout_.records[i]),
                                 inputs_};
      matmul_.conversions_[i].entry(&call, 0, 0, inputs.first, inputs.end);
    }
  }

  /// A counting sort, which keeps each expert's slots in order. It is a few nanoseconds a slot, so one slice does it.
  void group_by_expert() const {
    auto* starts = at<std::int64_t>(layout_.starts);
    std::fill_n(starts, problem_.experts + 1, 0);
    for (std::int64_t slot = 0; slot < slots_; ++slot)
      if (is_expert(args_.ids[slot])) ++starts[args_.ids[slot]];
    std::partial_sum(starts, starts + problem_.experts + 1, starts);
    for (std::int64_t slot = slots_ - 1; slot >= 0; --slot) {
      if (!is_expert(args_.ids[slot])) continue;
      const std::int64_t position = --starts[args_.ids[slot]];
      at<std::int64_t>(layout_.places)[position] = slot;
      at<std::int64_t>(layout_.sources)[position] = inputs_ == slots_ ? slot : slot / problem_.top_k;
    }
  }

  void zero_idle_slots(Interval slots) const {
    const gpu::BlockScales<gpu::u8> scales{static_cast<gpu::u8*>(args_.y_scales), y_order(0)};
    const int value_bytes = bytes_of(problem_.output);
    for (std::int64_t slot = slots.first; slot < slots.end; ++slot) {
      if (is_expert(args_.ids[slot])) continue;
      std::memset(static_cast<std::byte*>(args_.y) + slot * args_.y_stride * value_bytes, 0, problem_.n * value_bytes);
      for (int column = 0; problem_.scaled_output() && column < scales.order.columns; ++column)
        scales.at(static_cast<int>(slot), column) = 0;
    }
  }

  // Stage 1. It is never inlined, so that a plain matmul's stack holds the sums of one side only.
  template <int kSides>
  [[gnu::noinline]] void multiply(int slice, int slices) const {
    alignas(kCacheLine) std::array<std::array<float, kPieceSums>, kSides> sums;
    const bool is_routed = problem_.experts > 0;
    const std::array<std::int64_t, 2> dense{0, slots_};
    const std::span starts(is_routed ? at<std::int64_t>(layout_.starts) : dense.data(), problem_.matrices() + 1);
    EpilogueArgs epilogue{.projections = {},
                          .sums_stride = 0,
                          .formula = kSides == 2 ? gate_formula(problem_, args_) : gpu::GateFormula{},
                          .places = is_routed ? at<std::int64_t>(layout_.places) : nullptr,
                          .output = {}};

    Schedule schedule(matmul_.shapes_, starts, slice, slices);
    for (std::optional<Piece> next = schedule.next(); next;) {
      const Piece piece = *std::exchange(next, schedule.next());
      const Piece following = next.value_or(piece);
      for (int i = 0; i < kSides; ++i) {
        const std::byte* ahead = i + 1 < kSides ? first_row(i + 1, piece) : first_row(following.output, following);
        epilogue.projections[i] = project(piece.output + i, piece, ahead, sums[i].data());
      }
      epilogue.sums_stride = piece.stride * 4;
      epilogue.output = problem_.combine ? Output{at<float>(layout_.slots), problem_.n * 4, 0} : y(piece.output);
      matmul_.epilogue_(&epilogue, piece.rows.first, piece.rows.end, piece.tokens.first, piece.tokens.end);
    }
  }

  /// Leaves one side's sums of a piece. It is one call, unless a block of MXFP8 output takes several narrow panels.
  Projection project(int index, const Piece& piece, const std::byte* ahead, float* sums) const {
    const Side& side = matmul_.sides_[index];
    const Matrix own = matrix(index, piece.matrix);
    const Plan& plan = matmul_.shapes_[piece.output].plans[piece.variant];
    const std::int64_t most = plan.family == Family::panel ? plan.rows : piece.rows.size();
    for (std::int64_t row = piece.rows.first; row < piece.rows.end; row += most) {
      const std::int64_t end = std::min(row + most, piece.rows.end);
      const MultiplyArgs call{
          .weights = own.weights,
          .next_weights = end < piece.rows.end ? own.weights.blocks + end * side.storage.row_bytes() : ahead,
          .records = at<void>(layout_.records[side.conversion]),
          .inputs = inputs_,
          .sources = at<std::int64_t>(layout_.sources),
          .sums = sums + (row - piece.rows.first),
          .sums_stride = piece.stride * 4};
      side.multiply[piece.variant](&call, row, end, piece.tokens.first, piece.tokens.end);
    }
    return {sums, own.bias, own.multiplier};
  }

  // Stage 2.
  void combine(int slice, int slices) const {
    const CombineArgs call{
        at<float>(layout_.slots), args_.ids, args_.slot_weights, problem_.experts, problem_.top_k, problem_.n, y(0)};
    write_share(matmul_.combine_, &call, args_.tokens, problem_.n, slice, slices);
  }

  const Matmul& matmul_;
  const qj_matmul_args& args_;
  std::array<qj_sibling_args, kMostSides> sides_{};
  const Problem& problem_ = matmul_.problem_;
  Layout layout_ = matmul_.layout(args_.tokens);
  std::int64_t slots_ = args_.tokens * problem_.slots();
  std::int64_t inputs_ = args_.tokens * rows_per_token(problem_, args_);  // rows of x
};

Matmul::Matmul(const Request& request, const Isa& isa, const FindEntry& find)
    : problem_(request.problem),
      plan_lines_(plan_lines(request, isa)),
      epilogue_(find(epilogue_program(problem_, isa))),
      combine_(problem_.combine ? find(combine_program(problem_, isa)) : nullptr) {
  for (const Problem& own : each_alone(problem_)) {
    shapes_.push_back(shape_of(own, request, isa));
    add_side(own, isa, request.preferences, find);
  }
  if (!problem_.gated()) return;
  Problem up = problem_;
  up.format = up.up_format;
  add_side(up, isa, request.preferences, find);
}

void Matmul::add_side(const Problem& own, const Isa& isa, const Preferences& preferences, const FindEntry& find) {
  const Program activations = activations_program(own, isa, preferences.int8);
  const std::size_t conversion =
      std::ranges::find(conversions_, activations.name, &Conversion::name) - conversions_.begin();
  if (conversion == conversions_.size()) {
    const Steps steps(*own.format, own.k, isa, preferences.int8);
    conversions_.push_back({activations.name, find(activations), steps.count() * steps.record_bytes()});
  }
  const auto multiply = [&](int variant) {
    return find(multiply_program(own, isa, shapes_.back().plans[variant].family, preferences));
  };
  sides_.push_back({Storage(own), conversion, {multiply(0), multiply(1)}});
}

// There is room for a row of x in each slot, since only a launch says whether it has them.
Matmul::Layout Matmul::layout(std::int64_t tokens) const {
  const std::int64_t count = tokens * problem_.slots();
  Layout layout{};
  const auto take = [&](std::size_t bytes) {
    return std::exchange(layout.end, layout.end + round_up(bytes, kCacheLine));
  };
  for (std::size_t i = 0; i < conversions_.size(); ++i) layout.records[i] = take(count * conversions_[i].input_bytes);
  if (problem_.experts == 0) return layout;
  layout.starts = take((problem_.experts + 1) * sizeof(std::int64_t));
  layout.places = take(count * sizeof(std::int64_t));
  layout.sources = take(count * sizeof(std::int64_t));
  if (problem_.combine) layout.slots = take(count * problem_.n * sizeof(float));
  return layout;
}

// With room to start on a cache line.
std::size_t Matmul::workspace_bytes(std::int64_t tokens) const {
  return tokens == 0 ? 0 : layout(tokens).end + kCacheLine - QJ_ALIGNMENT;
}

const std::string& Matmul::plan(std::int64_t tokens) const {
  return plan_lines_[shapes_[0].variant(tokens_per_matrix(problem_, tokens))];
}

void Matmul::run(const qj_matmul_args& args, const ThreadPool& pool) const {
  const Launch launch(*this, args);
  for (int stage = 0; stage < QJ_STAGES; ++stage) {
    const int slices = slices_for(pool, launch.bytes(stage));
    pool.run(slices, [&](int slice) { launch.run(stage, slice, slices); });
  }
}

void Matmul::run_slice(const qj_matmul_args& args, int stage, int slice, int slices) const {
  Launch(*this, args).run(stage, slice, slices);
}

}  // namespace qj::host
