#include "runtime/cuda/siblings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <numeric>
#include <utility>

#include "runtime/cuda/matmul.hpp"
#include "runtime/cuda/weights.hpp"
#include "runtime/launch_args.hpp"
#include "runtime/sibling_args.hpp"

namespace qj::cuda {
namespace {

static_assert(gpu::kMostParts == 1 + QJ_MAX_SIBLINGS);

int chosen_tokens(std::int64_t tokens) {
  return static_cast<int>(std::clamp<std::int64_t>(tokens, 1, SiblingPlanner::kMostChosenTokens));
}

/// Takes from `left` the shares of one launch of at most `cap` blocks: all, unless there are more weights than that.
Shares take_launch(Shares& left, int cap) {
  Shares taken{};
  int count = 0;
  for (std::size_t i = 0; i < left.size() && count < cap; ++i) {
    taken.at(i) = std::exchange(left.at(i), 0);
    if (taken.at(i) > 0) ++count;
  }
  const int total = std::reduce(taken.begin(), taken.end());
  if (total > cap)
    for (int& share : taken) share = share > 0 ? 1 + (share - 1) * (cap - count) / (total - count) : 0;
  return taken;
}

/// Every kernel waits for the one before it to end before it touches the workspace. So the weights take turns with it,
/// and staged activations, which come first in it, last until the next are staged.
class Siblings final : public Product {
 public:
  Siblings(const Gpu& gpu, std::shared_ptr<const SiblingPlanner> planner, std::span<const Function> functions)
      : gpu_(gpu),
        planner_(std::move(planner)),
        decodes_(functions.begin(), functions.begin() + std::ssize(planner_->decodes())) {
    functions = functions.subspan(decodes_.size());
    for (const Workload& weight : planner_->weights()) matrices_.push_back(weight_matrix(weight.problem));
    for (const auto& own : planner_->planners()) {
      const std::size_t count = Matmul::programs(*own).size();
      matmuls_.emplace_back(gpu, own, functions.first(count));
      functions = functions.subspan(count);
      for (const Plan* plan : own->kernels())
        if (plan->needs().block_scaled && !decodes_.empty()) {
          std::fill_n(in_one_block_.shares.begin(), matrices_.size(), 1);
          in_one_block_.decode = static_cast<int>(decodes_.size()) - 1;
        }
    }
    for (int tokens = 1; tokens <= SiblingPlanner::kMostChosenTokens; ++tokens) {
      const Division& division = divisions_.emplace_back(planner_->choose(tokens, gpu.processors()));
      if (decodes_all(division) && most_decoded_ == tokens - 1) most_decoded_ = tokens;
      if (division.shares == Shares{}) break;  // decode only falls further behind
    }
  }

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    return most(&Matmul::workspace_bytes, max_tokens);
  }
  [[nodiscard]] std::size_t least_workspace_bytes(std::int64_t tokens) const override {
    return most(&Matmul::least_workspace_bytes, tokens);
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override {
    return plans_.keep(text(division_for(tokens), [&](const Matmul& matmul) { return matmul.plan(tokens); }));
  }
  [[nodiscard]] std::string explain(const qj_matmul_args& args) const override {
    return text(division_for(args), [&](const Matmul& matmul) { return matmul.plan(args); });
  }

  void run(const qj_matmul_args& args, CUstream stream) const override {
    const Division& division = division_for(args);
    std::array<bool, gpu::kMostParts> done{};
    std::ranges::transform(division.shares, done.begin(), [](int share) { return share > 0; });
    for (std::size_t first = 0; first < matmuls_.size(); ++first) {
      if (done.at(first)) continue;
      for (std::size_t i = first; i < matmuls_.size(); ++i) {
        if (done.at(i) || matmuls_[i].stager(args.tokens) != matmuls_[first].stager(args.tokens)) continue;
        const qj_matmul_args own = args_of_weight(args, i);
        matmuls_[i].run(matrix(i, own), own, stream, i > first);
        done.at(i) = true;
      }
    }
    // Last, so that it fetches weights beside any kernel that reduces.
    for (Shares left = division.shares; left != Shares{};)
      decode(division.decode, take_launch(left, max_blocks(args)), args, stream);
  }

 private:
  [[nodiscard]] const Division& division_for(std::int64_t tokens) const {
    return divisions_[std::min<std::size_t>(chosen_tokens(tokens), divisions_.size()) - 1];
  }
  [[nodiscard]] const Division& division_for(const qj_matmul_args& args) const {
    return args.max_blocks == 1 && decodes_all(in_one_block_) ? in_one_block_ : division_for(args.tokens);
  }
  [[nodiscard]] bool decodes_all(const Division& division) const {
    return std::ranges::count(std::span(division.shares).first(matrices_.size()), 0) == 0;
  }

  [[nodiscard]] std::size_t most(std::size_t (Matmul::*bytes)(std::int64_t) const, std::int64_t tokens) const {
    std::size_t largest = 0;
    if (tokens > most_decoded_)
      for (const Matmul& matmul : matmuls_) largest = std::max(largest, (matmul.*bytes)(tokens));
    return largest;
  }

  template <class PlanOf>
  [[nodiscard]] std::string text(const Division& division, PlanOf plan_of) const {
    const auto own = [&](std::size_t i) {
      return division.shares.at(i) > 0 ? planner_->decodes()[division.decode]->plan(i).text() : plan_of(matmuls_[i]);
    };
    std::string all = own(0);
    for (std::size_t i = 1; i < matrices_.size() && !decodes_all(division); ++i)
      all += fmt::format(" and for sibling {} {}", i - 1, own(i));
    return all;
  }

  [[nodiscard]] gpu::WeightMatrix matrix(std::size_t weight, const qj_matmul_args& own) const {
    gpu::WeightMatrix weights = matrices_[weight];
    weights.bytes = static_cast<const gpu::u8*>(own.weights);
    weights.scales = scales_of(planner_->weights()[weight].problem, own);
    return weights;
  }

  void decode(int kernel, const Shares& shares, const qj_matmul_args& args, CUstream stream) const {
    const SharedDecode& plan = *planner_->decodes()[kernel];
    const int tokens = static_cast<int>(args.tokens);
    gpu::SiblingArguments arguments{};
    arguments.constant_weights = (args.flags & QJ_CONSTANT_WEIGHTS) != 0;
    arguments.x = input_of(planner_->weights().front().problem, args, tokens);
    int blocks = 0;
    for (std::size_t i = 0; i < shares.size(); ++i) {
      if (const int share = shares.at(i); share > 0) {
        const qj_matmul_args own = args_of_weight(args, i);
        const Problem& problem = planner_->weights()[i].problem;
        const Launch grid = plan.plan(i).launch(tokens, share, share);
        arguments.loops[i] = static_cast<gpu::u8>(plan.loop(i));
        arguments.parts[i] = {grid.panels, matrix(i, own), output_of(problem, own)};
        blocks += grid.blocks;
      }
      arguments.ends[i] = blocks;
    }
    const auto scope = gpu_.enter();
    launch(decodes_[kernel], blocks, &arguments, stream, true);
  }

  const Gpu& gpu_;
  std::shared_ptr<const SiblingPlanner> planner_;
  std::vector<Function> decodes_;
  std::vector<gpu::WeightMatrix> matrices_;
  std::deque<Matmul> matmuls_;
  std::vector<Division> divisions_;  // from one token on; the last serves all further counts
  Division in_one_block_;            // decodes all, if a weight has a kernel that only runs in pairs of blocks
  int most_decoded_ = 0;             // up to this many tokens, no weight needs a workspace
  mutable PlanTexts plans_;
};

}  // namespace

std::vector<Program> sibling_programs(const SiblingPlanner& planner) {
  std::vector<Program> all;
  for (const SharedDecode* decode : planner.decodes()) all.push_back(decode->program());
  for (const auto& own : planner.planners()) std::ranges::move(Matmul::programs(*own), std::back_inserter(all));
  return all;
}

std::size_t main_sibling_program(const SiblingPlanner& planner, std::int64_t tokens) {
  const int processors = planner.weights().front().card.typical_processors;
  if (const Division division = planner.choose(chosen_tokens(tokens), processors); division.shares.front() > 0)
    return division.decode;
  const Planner& first = *planner.planners().front();
  return planner.decodes().size() + first.options()[first.best_option(tokens, processors)].kernel;
}

std::unique_ptr<const Product> make_siblings(const Gpu& gpu, std::shared_ptr<const SiblingPlanner> planner,
                                             std::span<const Function> functions) {
  return std::make_unique<Siblings>(gpu, std::move(planner), functions);
}

}  // namespace qj::cuda
