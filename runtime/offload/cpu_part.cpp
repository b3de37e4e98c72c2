#include "runtime/offload/cpu_part.hpp"

#include <algorithm>
#include <utility>

#include "runtime/cuda/elementwise.hpp"

namespace qj::offload {
namespace {

/// More slices than threads let the others make up for those that feed the GPU first.
constexpr int kSlicesPerThread = 8;

}  // namespace

// There is room for all the caller's tokens, so that a larger share allocates nothing.
CpuPart::CpuPart(Station& station, Steps steps, Routes routes, std::span<const int> experts)
    : gathered_(station.gathered), slices_(kSlicesPerThread * station.pool.threads()) {
  const int tokens = take_slots(steps, routes, experts);
  std::size_t workspace_bytes = 0;
  for (const auto& [code, whole] : steps) {
    const Problem& problem = code.problem;
    qj_matmul_args args = whole;
    args.tokens = tokens;
    args.ids = ids_.data();
    args.slot_weights = problem.combine ? weights_.data() : nullptr;
    args.beta = 0;
    if (runs_.empty()) {
      const std::int64_t rows = (whole.flags & QJ_INPUT_PER_SLOT) != 0 ? std::ssize(routes.ids) : whole.tokens;
      args.x_stride = round_up(problem.k, QJ_ALIGNMENT);
      args.x = station.cpu_x.about(rows * args.x_stride * bytes_of(problem.input));
    } else {
      args.x_stride = last().y_stride;
      args.x = last().y;
    }
    Reserve& y = runs_.size() + 1 < steps.size() ? station.cpu_hidden : station.cpu_y;
    args.y_stride = cuda::sum_stride_for(problem.n);
    args.y = y.about(whole.tokens * problem.output_rows() * args.y_stride * sizeof(float));
    runs_.push_back({runs_.empty() ? code.cpu.get() : code.cpu_second.get(), args});
    workspace_bytes = std::max(workspace_bytes, runs_.back().kernel->workspace_bytes(whole.tokens));
  }
  for (Run& run : runs_) {
    run.args.workspace = station.cpu_workspace.about(workspace_bytes);
    run.args.workspace_bytes = workspace_bytes;
  }
}

// Which slots are the CPU's is as good as random, so the loop over them has no branch.
int CpuPart::take_slots(Steps steps, Routes routes, std::span<const int> experts) {
  const Problem& problem = steps.back().code.problem;
  const qj_matmul_args& whole = steps.front().args;
  std::vector<std::int32_t> kept(problem.experts + 1, -1);  // the last is for strays
  for (const int expert : experts) kept[expert] = expert;
  const int top_k = problem.top_k;
  const bool per_slot = (whole.flags & QJ_INPUT_PER_SLOT) != 0;
  ids_.resize(routes.ids.size());
  weights_.resize(routes.weights.size());
  std::vector<gpu::RowMove> slots(routes.ids.size() + 1);  // from the caller's to the CPU's
  std::size_t taken = 0;
  int tokens = 0;
  for (int token = 0; token < whole.tokens; ++token) {
    const std::size_t before = taken;
    for (int slot = token * top_k, own = tokens * top_k; slot < (token + 1) * top_k; ++slot, ++own) {
      ids_[own] = kept[std::min<std::uint32_t>(routes.ids[slot], problem.experts)];
      slots[taken] = {slot, own};
      taken += ids_[own] >= 0 ? 1 : 0;
    }
    if (taken == before) continue;
    if (!per_slot) inputs_.push_back({token, tokens});
    if (problem.combine) results_.push_back({tokens, slots[before].from});
    ++tokens;
  }

  slots.resize(taken);

  for (const auto& [slot, own] : slots) {
    if (problem.combine)
      weights_[own] = std::exchange(routes.weights[slot], 0.0F);
    else
      results_.push_back({own, slot});
  }
  for (std::size_t i = 0; problem.combine && i < results_.size(); ++i) routes.weights[results_[i].to] = 1;
  if (per_slot) inputs_ = std::move(slots);
  return tokens;
}

void CpuPart::work(Crew& crew) {
  const int jobs = 1 + static_cast<int>(runs_.size()) * QJ_STAGES * slices_;
  for (int job = claimed_++; job < jobs; job = claimed_++) {
    if (job == 0) {
      gathered_.await();
    } else {
      const int round = (job - 1) / slices_;
      const int stage = round % QJ_STAGES;
      auto [kernel, args] = runs_[round / QJ_STAGES];
      if (stage == 0) args.beta = 1;  // or it clears the strays' rows, which nothing needs
      crew.await([&] { return finished_ > round * slices_; });
      kernel->matmul_slice(args, stage, (job - 1) % slices_, slices_);
    }
    if (++finished_ == jobs) finish_time_ = std::chrono::steady_clock::now();
    crew.announce();
  }
}

}  // namespace qj::offload
