#include "runtime/offload/cpu_part.hpp"

#include <algorithm>
#include <utility>

#include "runtime/cuda/elementwise.hpp"

namespace qj::offload {
namespace {

/// More slices than threads let the others make up for those that feed the GPU first.
constexpr int kSlicesPerThread = 8;

}  // namespace

CpuPart::CpuPart(Station& station, const Kernel& kernel, const Problem& problem, const qj_matmul_args& whole,
                 Routes routes, std::span<const int> experts)
    : gathered_(station.gathered), kernel_(kernel), slices_(kSlicesPerThread * station.pool.threads()), args_(whole) {
  take_slots(problem, routes, experts);
  // There is room for all the caller's tokens, so that a larger share allocates nothing.
  const std::int64_t input_rows = (whole.flags & QJ_INPUT_PER_SLOT) != 0 ? std::ssize(routes.ids) : whole.tokens;
  args_.ids = ids_.data();
  args_.slot_weights = problem.combine ? weights_.data() : nullptr;
  args_.x_stride = round_up(problem.k, QJ_ALIGNMENT);
  args_.x = station.cpu_x.about(input_rows * args_.x_stride * bytes_of(problem.input));
  args_.y_stride = cuda::sum_stride_for(problem.n);
  args_.y = station.cpu_y.about(whole.tokens * problem.output_rows() * args_.y_stride * sizeof(float));
  args_.beta = 0;
  args_.workspace_bytes = kernel.workspace_bytes(whole.tokens);
  args_.workspace = station.cpu_workspace.about(args_.workspace_bytes);
}

// Which slots are the CPU's is as good as random, so the loop over them has no branch.
void CpuPart::take_slots(const Problem& problem, Routes routes, std::span<const int> experts) {
  std::vector<std::int32_t> kept(problem.experts + 1, -1);  // the last is for strays
  for (const int expert : experts) kept[expert] = expert;
  const int top_k = problem.top_k;
  const bool per_slot = (args_.flags & QJ_INPUT_PER_SLOT) != 0;
  ids_.resize(routes.ids.size());
  weights_.resize(routes.weights.size());
  std::vector<gpu::RowMove> slots(routes.ids.size() + 1);  // from the caller's to the CPU's
  std::size_t taken = 0;
  int tokens = 0;
  for (int token = 0; token < args_.tokens; ++token) {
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
  args_.tokens = tokens;
  ids_.resize(args_.tokens * top_k);
  slots.resize(taken);

  for (const auto& [slot, own] : slots) {
    if (problem.combine)
      weights_[own] = std::exchange(routes.weights[slot], 0.0F);
    else
      results_.push_back({own, slot});
  }
  for (std::size_t i = 0; problem.combine && i < results_.size(); ++i) routes.weights[results_[i].to] = 1;
  if (per_slot) inputs_ = std::move(slots);
}

void CpuPart::work(const Crew& crew) {
  const int steps = 1 + QJ_STAGES * slices_;
  for (int step = claimed_++; step < steps; step = claimed_++) {
    if (step == 0) {
      gathered_.await();
    } else {
      const int stage = (step - 1) / slices_;
      crew.await([&] { return finished_ > stage * slices_; });
      qj_matmul_args args = args_;
      if (stage == 0) args.beta = 1;  // or it clears the strays' rows, which nothing reads
      kernel_.matmul_slice(args, stage, (step - 1) % slices_, slices_);
    }
    if (++finished_ == steps) finish_time_ = std::chrono::steady_clock::now();
  }
}

}  // namespace qj::offload
