#include "runtime/host/matmul.hpp"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <numeric>
#include <utility>

#include "codegen/host/steps.hpp"
#include "codegen/siblings.hpp"
#include "runtime/gate_formula.hpp"
#include "runtime/launch_args.hpp"

namespace qj::host {
namespace {

/// What `make` gives for a token count of each variant.
template <class Make>
auto each_variant(const Problem& problem, Make make) {
  Variants<decltype(make(1))> all;
  std::ranges::transform(least_tokens(problem), all.begin(), make);
  return all;
}

Variants<std::string> plan_lines(const Request& request, const Isa& isa) {
  return each_variant(request.problem, [&](int tokens) {
    return choose_plan(request.problem, isa, tokens, request.preferences, request.plan).text();
  });
}

Shape shape_of(const Problem& own, const Request& request, const Isa& isa) {
  return {own, each_variant(own, [&](int tokens) {
            return plan_of_output(own, request.problem, isa, tokens, request.preferences, request.plan);
          })};
}

/// Where the slots from `first` on lie in the list that is sorted by expert.
class SlotPositions {
 public:
  void find(std::span<const std::int32_t> ids, int experts, std::int64_t first) {
    const auto tally = [&](std::span<const std::int32_t> part) {
      for (const std::uint32_t id : part) ++counts_[std::min<std::uint32_t>(id, experts)];
    };
    std::fill_n(counts_.begin(), experts + 1, 0);
    tally(ids.first(first));
    std::copy_n(counts_.begin(), experts, next_.begin());
    tally(ids.subspan(first));
    for (std::int64_t expert = 0, start = 0; expert < experts; start += counts_[expert++]) next_[expert] += start;
  }

  [[nodiscard]] std::int64_t count(int expert) const { return counts_[expert]; }
  /// Of the expert's next slot.
  std::int64_t take(int expert) { return next_[expert]++; }

 private:
  std::array<std::int64_t, QJ_MAX_EXPERTS + 1> counts_;  // the last is for strays
  std::array<std::int64_t, QJ_MAX_EXPERTS> next_;
};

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
    if (stage == 0) return inputs_ * problem_.k * 4 * static_cast<std::int64_t>(conversions_for(slots_).count());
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
  using Conversions = std::bitset<kMostConversions>;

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
    if (problem_.experts > 0) {
      convert_slots(slice, slices);
      return;
    }
    const Interval inputs = share_of(inputs_, slice, slices);
    const Conversions used = conversions_for(slots_);
    for (std::int64_t input = inputs.first; input < inputs.end; ++input) convert(used, input, input);
  }

  /// Those that a matrix with so many tokens reads.
  [[nodiscard]] Conversions conversions_for(std::int64_t tokens) const {
    Conversions used;
    for (std::size_t side = 0; side < matmul_.sides_.size(); ++side)
      used.set(matmul_.sides_[side].conversion[matmul_.shapes_[problem_.gated() ? 0 : side].variant(tokens)]);
    return used;
  }

  /// Of one row of x, whose slot has `position` in the sorted list.
  void convert(Conversions wanted, std::int64_t input, std::int64_t position) const {
    for (std::size_t i = 0; i < matmul_.conversions_.size(); ++i) {
      if (!wanted[i]) continue;
      const Conversion& conversion = matmul_.conversions_[i];
      const ActivationsArgs call{args_.x,
                                 args_.x_stride * bytes_of(problem_.input),
                                 {args_.x_scales, problem_.input_scales()},
                                 at<void>(layout_.records[i]),
                                 conversion.records(inputs_, slots_)};
      const std::int64_t record = conversion.is_by_slot() ? position : input;
      conversion.entry(&call, record, record + 1, input, input + 1);
    }
  }

  /// Converts each row to the forms that its slots' experts read, and a row that has no expert to none. Slices cannot
  /// wait for the sorted list, so where tiles may run, each finds its own slots' positions.
  [[gnu::noinline]] void convert_slots(int slice, int slices) const {
    constexpr int kMostCounters = 32;  // each reads all the ids; with more, that costs as much as converting
    Conversions by_slot;
    for (std::size_t i = 0; i < matmul_.conversions_.size(); ++i) by_slot[i] = matmul_.conversions_[i].is_by_slot();
    const Conversions most = conversions_for(slots_);
    const bool counts = (most & by_slot).any();
    if (counts) slices = std::min(slices, kMostCounters);
    if (slice >= slices || inputs_ == 0) return;
    const Interval inputs = share_of(inputs_, slice, slices);
    const std::int64_t row_slots = slots_ / inputs_;
    SlotPositions positions;
    if (counts) positions.find(std::span(args_.ids, slots_), problem_.experts, inputs.first * row_slots);
    for (std::int64_t input = inputs.first; input < inputs.end; ++input) {
      Conversions done;
      for (const std::int32_t id : std::span(args_.ids + input * row_slots, row_slots)) {
        if (!is_expert(id)) continue;
        const Conversions wanted = counts ? conversions_for(positions.count(id)) : most;
        convert(wanted & ~done, input, counts ? positions.take(id) : 0);
        done |= wanted & ~by_slot;
      }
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
    const std::size_t conversion = side.conversion[piece.variant];
    const std::int64_t most = plan.family == Family::stream ? piece.rows.size() : plan.rows;
    for (std::int64_t row = piece.rows.first; row < piece.rows.end; row += most) {
      const std::int64_t end = std::min(row + most, piece.rows.end);
      const MultiplyArgs call{
          .weights = own.weights,
          .next_weights = end < piece.rows.end ? own.weights.blocks + end * side.storage.row_bytes() : ahead,
          .records = at<void>(layout_.records[conversion]),
          .inputs = matmul_.conversions_[conversion].records(inputs_, slots_),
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
  Side side{Storage(own), {}, {}};
  for (int variant = 0; variant < kVariants; ++variant) {
    const Plan plan = plan_of(shapes_.back().plans[variant].family, *own.format, isa, preferences);
    const Program activations = activations_program(own, isa, plan.rounding);
    side.conversion[variant] =
        std::ranges::find(conversions_, activations.name, &Conversion::name) - conversions_.begin();
    if (side.conversion[variant] == conversions_.size()) {
      const Steps steps(*own.format, own.k, isa, plan.rounding);
      conversions_.push_back({activations.name, find(activations), steps});
    }
    side.multiply[variant] = find(multiply_program(own, isa, plan));
  }
  sides_.push_back(side);
}

// There is room for a row of x in each slot, since only a launch says whether it has them.
Matmul::Layout Matmul::layout(std::int64_t tokens) const {
  const std::int64_t count = tokens * problem_.slots();
  Layout layout{};
  const auto take = [&](std::size_t bytes) {
    return std::exchange(layout.end, layout.end + round_up(bytes, kCacheLine));
  };
  for (std::size_t i = 0; i < conversions_.size(); ++i) {
    const Steps& steps = conversions_[i].steps;
    layout.records[i] = take(conversions_[i].records(count, count) * steps.count() * steps.record_bytes());
  }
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
