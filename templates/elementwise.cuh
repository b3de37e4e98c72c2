// The kernels that end a matmul of several parts: the activation of an unfused one, and the sum over a token's slots.
#pragma once

#include "elementwise_arguments.cuh"
#include "gating.cuh"
#include "scaled_store.cuh"

namespace qj::gpu {

/// Writes make(line, column) to an even column of y and the next. No load, not even of y, waits for another.
template <class Out, class Make>
QJ_DEVICE void write_pair(const Elementwise& lines, int line, int column, Make make) {
  if constexpr (kIsScaled<Out>) {
    await_previous_kernel();
    const Float2 pair = make(line, lesser(column, lines.columns - 2));
    store_scaled<2>({lines.y, lines.y_stride, nullptr, nullptr, false, lines.scales}, line, column, {{pair.x, pair.y}},
                    column < lines.columns);
  } else if (column < lines.columns) {
    Out* const place = static_cast<Out*>(lines.y) + i64{line} * lines.y_stride + column;
    await_previous_kernel();
    const u32 first = load_if(lines.accumulate, place);
    const u32 second = load_if(lines.accumulate && column + 1 < lines.columns, place + 1);
    const Float2 made = make(line, column);
    const Float2 pair[1] = {lines.accumulate ? made + Float2{Element<Out>::value(first), Element<Out>::value(second)}
                                             : made};
    store_pairs<Out>(
        pair, [&](int /*i*/) { return place; }, [&](int /*i*/) { return column; }, lines.columns, lines.columns - 1,
        lines.columns % 2 == 0 && rows_aligned<Out, 2>(lines.y, lines.y_stride));
  }
}

/// Plan: Out and kThreads. When decoding, these kernels are all latency, so a thread has one pair.
template <class Plan, class Make>
QJ_DEVICE void write_pairs(const Elementwise& lines, Make make) {
  allow_next_kernel();
  for (int job = block_index(); job < lines.jobs; job += block_count())
    write_pair<typename Plan::Out>(lines, lines.jobs_per_line.quotient(job),
                                   2 * (lines.jobs_per_line.remainder(job) * Plan::kThreads + thread_index()), make);
}

template <class Plan>
QJ_DEVICE void activate_lines(const ActivateArguments& arguments) {
  const Elementwise& lines = arguments.lines;
  write_pairs<Plan>(lines, [&](int line, int column) {
    const float* const gate = lines.sums + i64{line} * lines.sum_stride + column;
    const float* const up = gate + lines.columns;
    const int next = column + 1 < lines.columns ? 1 : 0;
    const Float2 pair{activate(arguments.formula, gate[0], up[0]), activate(arguments.formula, gate[next], up[next])};
    // A slot that has no expert is to stay as it is, and -0 + 0 is not -0.
    const bool stays = lines.accumulate && arguments.experts > 0 && !is_expert(arguments.ids[line], arguments.experts);
    return stays ? Float2{-0.0F, -0.0F} : pair;
  });
}

/// Plan has kTopK too. A slot that has no expert holds zeros, but its weight may be anything.
template <class Plan>
QJ_DEVICE void combine(const CombineArguments& arguments) {
  const Elementwise& lines = arguments.lines;
  write_pairs<Plan>(lines, [&](int token, int column) {
    const i64 first_slot = token * Plan::kTopK;
    const int* const ids = arguments.ids + first_slot;
    const float* const weights = arguments.slot_weights + first_slot;
    const float* const sums = lines.sums + first_slot * lines.sum_stride + column;
    Float2 total{};
    QJ_UNROLL
    for (int slot = 0; slot < Plan::kTopK; ++slot) {
      const Float2 pair = *reinterpret_cast<const Float2*>(sums + i64{slot} * lines.sum_stride);
      const float given = weights[slot];
      const float weight = is_expert(ids[slot], arguments.experts) ? given : 0;
      total = {fused_multiply_add(weight, pair.x, total.x), fused_multiply_add(weight, pair.y, total.y)};
    }
    return total;
  });
}

}  // namespace qj::gpu
