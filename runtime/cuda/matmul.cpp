#include "runtime/cuda/matmul.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace qj::cuda {
namespace {

/// Token counts share a plan in steps of 1 up to 8, of 8 up to 2048, and of 64 from there. Tiles are multiples of these.
constexpr std::int64_t bucket_of(std::int64_t tokens) {
  return tokens <= 8 ? tokens : tokens <= 2048 ? 7 + ceil_div(tokens, 8) : 231 + ceil_div(tokens, 64);
}

/// From here on there are so many waves that one plan serves.
constexpr std::int64_t kMostPlannedTokens = 32768;

constexpr std::size_t kLineBytes = 128;

/// Staged tokens start on cache lines.
std::int64_t staged_stride(const Problem& problem) { return round_up(problem.k, kLineBytes / sizeof(gpu::Half)); }

/// Where each part of the workspace starts, counted from its first whole cache line. The counters come first.
struct WorkspaceLayout {
  std::size_t partial_sums;
  std::size_t token_factors;
  std::size_t staged;
  std::size_t end;

  WorkspaceLayout(const Problem& problem, const Needs& needs, std::size_t tokens, std::size_t blocks)
      : partial_sums(round_up(blocks * needs.counters * sizeof(gpu::u32), kLineBytes)),
        token_factors(partial_sums + blocks * needs.partial_bytes),
        staged(token_factors + round_up(tokens * sizeof(float), kLineBytes)),
        end(staged + tokens * staged_stride(problem) * sizeof(gpu::Half)) {}
};

int max_blocks(const qj_matmul_args& args) {
  return args.max_blocks > 0 ? args.max_blocks : std::numeric_limits<int>::max();
}

}  // namespace

Matmul::Matmul(const Gpu& gpu, std::unique_ptr<const Planner> planner, std::vector<Function> functions)
    : gpu_(gpu),
      planner_(std::move(planner)),
      problem_(planner_->workload().problem),
      processors_(gpu.capacity().processors),
      stage_function_(functions.back()) {
  for (const auto& [plan, kernel] : planner_->options())
    routes_.push_back({plan, functions[kernel], plan->needs(), plan->text()});

  buckets_.push_back({planner_->best_option(1, processors_), {}});  // no tokens
  for (int tokens = 1; tokens <= kMostPlannedTokens; ++tokens) {
    if (bucket_of(tokens + 1) == bucket_of(tokens)) continue;
    const int route = planner_->best_option(tokens, processors_);
    const Needs& now = routes_[route].needs;
    const Needs before = buckets_.back().most;
    buckets_.push_back({route,
                        {.staged_tokens = std::max(before.staged_tokens, now.staged_tokens),
                         .counters = std::max(before.counters, now.counters),
                         .partial_bytes = std::max(before.partial_bytes, now.partial_bytes)}});
  }
}

const Matmul::Bucket& Matmul::bucket(std::int64_t tokens) const {
  return buckets_[bucket_of(std::min(tokens, kMostPlannedTokens))];
}

const std::string& Matmul::plan(std::int64_t tokens) const { return routes_[bucket(tokens).route].text; }

std::size_t Matmul::workspace_bytes(std::int64_t max_tokens) const {
  const Needs& most = bucket(max_tokens).most;
  return most.staged_tokens == 0 ? 0 : kLineBytes + WorkspaceLayout(problem_, most, max_tokens, processors_).end;
}

void Matmul::run(const gpu::WeightMatrix& weights, const qj_matmul_args& args, CUstream stream) const {
  const Route& route = routes_[bucket(args.tokens).route];
  const int tokens = static_cast<int>(args.tokens);
  const auto [blocks, schedule] = route.plan->launch(tokens, processors_, max_blocks(args));
  gpu::MatmulArguments arguments{
      .staged = {},
      .token_factors = nullptr,
      .weights = weights,
      .x = {.values = args.x, .stride = args.x_stride, .tokens = tokens},
      .y = {.values = args.y, .stride = args.y_stride, .bias = args.bias, .accumulate = args.beta != 0},
      .schedule = schedule,
      .partial = {},
      .constant_weights = (args.flags & QJ_CONSTANT_WEIGHTS) != 0};
  const auto scope = gpu_.enter();
  if (route.needs.staged_tokens > 0) stage(arguments, route.needs, args, blocks, stream);
  launch(route.function, blocks, &arguments, stream, true);
}

void Matmul::stage(gpu::MatmulArguments& arguments, const Needs& needs, const qj_matmul_args& args, int blocks,
                   CUstream stream) const {
  const WorkspaceLayout layout(problem_, needs, args.tokens, blocks);
  auto* const base = static_cast<std::byte*>(args.workspace) + -reinterpret_cast<std::uintptr_t>(args.workspace) % kLineBytes;
  arguments.partial = {.slots = reinterpret_cast<gpu::Vector<float, 4>*>(base + layout.partial_sums),
                       .counters = reinterpret_cast<gpu::u32*>(base)};
  gpu::StageArguments staging{.x = arguments.x,
                              .staged = reinterpret_cast<gpu::Half*>(base + layout.staged),
                              .staged_stride = static_cast<int>(staged_stride(problem_)),
                              .token_factors = reinterpret_cast<float*>(base + layout.token_factors),
                              .counters = arguments.partial.counters,
                              .counter_count = arguments.schedule.units() > 0 ? blocks * needs.counters : 0};

  // The copy engine can take the caller's own f16 activations, if they are aligned and need no permuting.
  const bool direct = problem_.input == FloatType::f16 && planner_->workload().decoder.tile.run() == 2 &&
                      (reinterpret_cast<std::uintptr_t>(args.x) | args.x_stride * sizeof(gpu::Half)) % 16 == 0;
  if (direct) {
    staging.x.tokens = 0;
    arguments.staged = encode_map(args.x, problem_.k, args.tokens, args.x_stride, needs.staged_tokens);
  } else {
    arguments.token_factors = staging.token_factors;
    arguments.staged = encode_map(staging.staged, problem_.k, args.tokens, staging.staged_stride, needs.staged_tokens);
  }
  if (!direct || staging.counter_count > 0)
    launch(stage_function_, std::clamp(staging.x.tokens, 1, max_blocks(args)), &staging, stream, true);
}

}  // namespace qj::cuda
