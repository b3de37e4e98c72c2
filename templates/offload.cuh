// The small kernels around a matmul whose experts come from host memory in batches, or stay there for the CPU.
// `gather` and `merge` reach into pinned host memory themselves, so that they wait behind no copy of weights.
#pragma once

#include "elementwise.cuh"
#include "offload_arguments.cuh"

namespace qj::gpu {

/// Numbers a batch's experts from 0. Every other slot becomes a stray.
template <class Plan>
QJ_DEVICE void select_batch(const SelectArguments& arguments) {
  for (int slot = block_index() * Plan::kThreads + thread_index(); slot < arguments.slots;
       slot += block_count() * Plan::kThreads) {
    const int id = arguments.placement.place_of(slot) - arguments.first;
    arguments.ids[slot] = id >= 0 && id < arguments.count ? id : -1;
  }
}

/// Clears y for batches to add to. The slots that they will reach get -0, since only that leaves every addend's bits.
template <class Plan>
QJ_DEVICE void blank(const BlankArguments& arguments) {
  for (int slot = block_index(); slot < arguments.slots; slot += block_count()) {
    const u32 sign = arguments.placement.place_of(slot) >= 0 ? 0x8000 : 0;
    u8* const row = arguments.y + slot * arguments.pitch;
    for (int column = thread_index(); column < arguments.columns; column += Plan::kThreads) {
      if (arguments.element_bytes == 4)
        reinterpret_cast<u32*>(row)[column] = sign << 16;
      else
        reinterpret_cast<u16*>(row)[column] = static_cast<u16>(sign);
    }
  }
}

template <class Piece, int kThreads>
QJ_DEVICE void gather_in_pieces(const GatherArguments& arguments) {
  const int pieces = arguments.row_bytes / static_cast<int>(sizeof(Piece));
  for (int row = block_index(); row < arguments.count; row += block_count()) {
    const RowMove move = arguments.moves[row];
    const auto* const from = reinterpret_cast<const Piece*>(arguments.from + move.from * arguments.from_pitch);
    auto* const to = reinterpret_cast<Piece*>(arguments.to + move.to * arguments.to_pitch);
    for (int i = thread_index(); i < pieces; i += kThreads) to[i] = from[i];
  }
}

/// Copies the rows of x that the CPU needs. Their new places are aligned.
template <class Plan>
QJ_DEVICE void gather(const GatherArguments& arguments) {
  using Wide = Vector<u32, 4>;
  if (rows_aligned<u8, sizeof(Wide)>(arguments.from, arguments.from_pitch | arguments.row_bytes))
    gather_in_pieces<Wide, Plan::kThreads>(arguments);
  else
    gather_in_pieces<u16, Plan::kThreads>(arguments);
}

/// Plan has Out. Brings the CPU's results to their lines.
template <class Plan>
QJ_DEVICE void merge(const MergeArguments& arguments) {
  const Elementwise& lines = arguments.lines;
  for (int job = block_index(); job < lines.jobs; job += block_count()) {
    const RowMove move = arguments.moves[lines.jobs_per_line.quotient(job)];
    const float* const sums = lines.sums + i64{move.from} * lines.sum_stride;
    write_pair<typename Plan::Out>(
        lines, move.to, 2 * (lines.jobs_per_line.remainder(job) * Plan::kThreads + thread_index()),
        [&](int /*line*/, int column) { return *reinterpret_cast<const Float2*>(sums + column); });
  }
}

}  // namespace qj::gpu
