#include "runtime/cuda/matmul.hpp"

#include <algorithm>
#include <cstdint>

#include "codegen/cuda/programs.hpp"
#include "codegen/cuda/tcgen05_family.hpp"
#include "runtime/cuda/tcgen05.hpp"
#include "runtime/cuda/weights.hpp"
#include "runtime/gate_formula.hpp"
#include "runtime/launch_args.hpp"

namespace qj::cuda {
namespace {

/// Token counts share a plan in steps of 1 up to 8, of 8 up to 2048, and of 64 from there. Tiles are multiples of
/// these.
constexpr std::int64_t bucket_of(std::int64_t tokens) {
  return tokens <= 8 ? tokens : tokens <= 2048 ? 7 + ceil_div(tokens, 8) : 231 + ceil_div(tokens, 64);
}

bool stages(const Plan* plan) { return plan->needs().tile_tokens > 0; }

}  // namespace

gpu::Activations input_of(const Problem& problem, const qj_matmul_args& args, int rows) {
  return {.values = args.x,
          .stride = args.x_stride,
          .tokens = rows,
          .scales = {static_cast<const gpu::u8*>(args.x_scales), problem.input_scales()}};
}

gpu::Output output_of(const Problem& problem, const qj_matmul_args& args) {
  return {.values = args.y,
          .stride = args.y_stride,
          .bias = args.bias,
          .multiplier = args.multiplier,
          .accumulate = args.beta != 0,
          .scales = {static_cast<gpu::u8*>(args.y_scales), problem.output_scales()}};
}

std::vector<Program> Matmul::programs(const Planner& planner) {
  const Problem& problem = planner.workload().problem;
  std::vector<Program> all;
  for (const Plan* plan : planner.kernels()) all.push_back(plan->program());
  for (const Plan* plan : planner.kernels())
    if (stages(plan))
      all.push_back(plan->needs().block_scaled ? realign_program() : stage_program(problem, plan->needs().staging));
  if (std::ranges::any_of(planner.kernels(),
                          [](const Plan* plan) { return stages(plan) && !plan->needs().block_scaled; }))
    all.push_back(problem.experts > 0 ? route_program(problem) : reduce_program(problem));
  return all;
}

Matmul::Matmul(const Gpu& gpu, std::shared_ptr<const Planner> planner, std::span<const Function> functions)
    : gpu_(gpu),
      planner_(std::move(planner)),
      problem_(planner_->workload().problem),
      processors_(gpu.processors()),
      expert_bytes_(expert_bytes(problem_)),
      // Experts need the flat order, since a block stops at its first empty tile (templates/segments.cuh).
      flat_(problem_.experts > 0 || matrix_bytes(problem_, problem_.n) * planner_->workload().halves() <=
                                        static_cast<std::int64_t>(gpu.info().cache_bytes / 2)),
      helper_(functions.back()) {
  const std::vector<const Plan*>& kernels = planner_->kernels();
  for (const auto& [plan, kernel] : planner_->options()) {
    Route& route = routes_.emplace_back(Route{plan, kernel, functions[kernel], {}, plan->needs(), {}, plan->text()});
    if (!stages(plan)) continue;
    route.stage = functions[kernels.size() + std::count_if(kernels.begin(), kernels.begin() + kernel, stages)];
    if (route.needs.block_scaled) {
      route.scratch = tcgen05_scratch(problem_);
      continue;
    }
    const Staging& form = route.needs.staging;
    route.scratch = {
        .token_bytes = static_cast<std::size_t>(form.token_bytes(problem_.k)),
        .tail_bytes = static_cast<std::size_t>(form.rows() ? 0 : (route.needs.tile_tokens - 8) * form.chunk_bytes()),
        .partial_bytes = processors_ * route.needs.partial_bytes()};
  }
  for (Route& route : routes_) {
    const auto whole = std::ranges::find_if(
        routes_, [&](const Route& other) { return other.kernel == route.kernel && other.scratch.partial_bytes == 0; });
    route.unsplit = whole != routes_.end() ? &*whole : &route;
  }

  buckets_.push_back({planner_->best_option(1, processors_), {}});  // no tokens
  for (int tokens = 1; tokens <= kMostPlannedTokens; ++tokens) {
    if (bucket_of(tokens + 1) == bucket_of(tokens)) continue;
    const int best = planner_->best_option(tokens, processors_);
    buckets_.push_back({best, buckets_.back().most.or_else(routes_[best].scratch),
                        std::max(buckets_.back().unsplit_partial_bytes, routes_[best].unsplit->scratch.partial_bytes)});
  }
}

const Matmul::Bucket& Matmul::bucket(std::int64_t tokens) const {
  return buckets_[bucket_of(std::min(tokens, kMostPlannedTokens))];
}

const std::string& Matmul::plan(std::int64_t tokens) const { return routes_[bucket(tokens).route].text; }

std::size_t Matmul::workspace_bytes(std::int64_t max_tokens) const {
  const Scratch& most = bucket(max_tokens).most;
  return most.token_bytes == 0 ? 0 : Workspace(problem_, most, max_tokens).bytes();
}

std::size_t Matmul::least_workspace_bytes(std::int64_t max_tokens) const {
  const Bucket& last = bucket(max_tokens);
  return workspace_bytes(max_tokens) - last.most.partial_bytes + last.unsplit_partial_bytes;
}

const Matmul::Route& Matmul::route_for(const qj_matmul_args& args) const {
  const Route& best = routes_[bucket(args.tokens).route];
  if (best.needs.block_scaled && args.max_blocks == 1) {  // it works in pairs
    const auto alone = std::ranges::find(routes_, 0, [](const Route& route) { return route.needs.tile_tokens; });
    return alone != routes_.end() ? *alone : best;
  }
  return best.scratch.partial_bytes == 0 || args.workspace_bytes >= workspace_bytes(args.tokens) ? best : *best.unsplit;
}

gpu::MatmulArguments Matmul::arguments_of(const gpu::WeightMatrix& weights, const qj_matmul_args& args) const {
  const int slots_per_input = problem_.slots() / rows_per_token(problem_, args);
  const int inputs = static_cast<int>(args.tokens * rows_per_token(problem_, args));
  gpu::MatmulArguments arguments{};
  arguments.weights = weights;
  arguments.weights.expert_bytes = expert_bytes_;
  arguments.weights.scales = scales_of(problem_, args);
  arguments.constant_weights = (args.flags & QJ_CONSTANT_WEIGHTS) != 0;
  arguments.x = input_of(problem_, args, inputs);
  arguments.y = output_of(problem_, args);
  arguments.gating = {args.up_bias, args.up_multiplier, weights.rows, gate_formula(problem_, args)};
  if (problem_.fused_weight) {
    arguments.weights.up_offset = problem_.packed ? expert_bytes_ / 2 : problem_.n * weights.row_bytes;
    arguments.gating.up_bias = args.bias != nullptr ? args.bias + problem_.n : nullptr;
    arguments.gating.up_multiplier = args.multiplier;
    arguments.gating.bias_stride *= 2;
  } else if (problem_.gated()) {
    arguments.weights.up_offset = bytes_between(weights.bytes, args.up_weights);
  }
  arguments.routes = {args.ids, problem_.experts, gpu::Divisor(slots_per_input), nullptr};
  return arguments;
}

void Matmul::run(const gpu::WeightMatrix& weights, const qj_matmul_args& args, CUstream stream, bool is_staged) const {
  const Route& route = route_for(args);
  const Launch grid = route.plan->launch(static_cast<int>(args.tokens), processors_, max_blocks(args));
  gpu::MatmulArguments arguments = arguments_of(weights, args);
  arguments.pace = grid.pace;
  arguments.paired = grid.paired;
  arguments.panels = grid.panels;
  arguments.schedule = grid.schedule;
  if (flat_) arguments.schedule.flatten();
  // Up to this many tokens, the blocks that share weights run at the same time.
  constexpr int kTokensInOnePass = 128;
  const std::int64_t tokens_per_matrix =
      problem_.experts > 0 ? args.tokens * problem_.top_k / problem_.experts : args.tokens;
  arguments.weights.read_once = tokens_per_matrix <= std::max(route.needs.tile_tokens, kTokensInOnePass);

  const auto scope = gpu_.enter();
  if (route.needs.block_scaled) {
    arguments.x = realign(route.stage, problem_, arguments.x, args.workspace, max_blocks(args), stream, is_staged);
    launch_tcgen05(route.function, grid.blocks, problem_, arguments, stream);
    return;
  }
  if (route.needs.tile_tokens > 0) stage(arguments, route, args, stream, is_staged);
  launch(route.function, grid.blocks, &arguments, stream, true, grid.paired);
  if (grid.schedule.split_tiles() > 0) reduce(arguments, max_blocks(args), stream);
}

gpu::Scatter Matmul::sort_slots(gpu::MatmulArguments& arguments, const Route& route, const Workspace& workspace,
                                const qj_matmul_args& args, CUstream stream) const {
  const Slots slots(problem_, args.tokens);
  arguments.routes.tiles = workspace.tiles;
  const gpu::RouteArguments routing{.routes = arguments.routes,
                                    .slots = static_cast<int>(slots.count),
                                    .tile_tokens = route.needs.tile_tokens,
                                    .most_tiles = static_cast<int>(slots.most_tiles(route.needs.tile_tokens)),
                                    .positions = workspace.positions};
  launch(helper_, 1, &routing, stream, true);
  gpu::Output results = arguments.y;
  results.stride *= bytes_of(problem_.output);
  return {.positions = workspace.positions,
          .slots_per_input = arguments.routes.slots_per_input.value(),
          .results = results,
          .row_bytes = static_cast<int>(problem_.n) * bytes_of(problem_.output)};
}

void Matmul::stage(gpu::MatmulArguments& arguments, const Route& route, const qj_matmul_args& args, CUstream stream,
                   bool is_staged) const {
  const Needs& needs = route.needs;
  const Workspace workspace(problem_, route.scratch, args.tokens, args.workspace);
  const bool experts = problem_.experts > 0;
  if (needs.split_row_tiles > 0)
    arguments.partial = {.slots = workspace.partial_sums,
                         .row_tiles = gpu::Divisor(needs.split_row_tiles * (arguments.paired ? 2 : 1)),
                         .tile_tokens = needs.tile_tokens};

  // The copy engine can take the caller's own activations, if they are of the right type, aligned and in order.
  const Staging& form = needs.staging;
  const bool as_stored = form.with == Arithmetic::bf16;
  if (!experts && form.rows() && (as_stored || problem_.input == FloatType::f16) && form.run == 2 &&
      (reinterpret_cast<std::uintptr_t>(args.x) | args.x_stride * sizeof(gpu::Half)) % 16 == 0) {
    arguments.staged = encode_map(args.x, problem_.k, args.tokens, args.x_stride, needs.box_tokens);
    return;
  }
  const int groups = workspace.staged_tokens / 8;
  const gpu::StageArguments staging{
      .x = arguments.x,
      .staged = workspace.staged,
      .staged_stride = form.rows() ? static_cast<int>(route.scratch.token_bytes / sizeof(gpu::Half)) : groups,
      .token_factors = workspace.token_factors,
      .scatter = experts ? sort_slots(arguments, route, workspace, args, stream) : gpu::Scatter{}};
  arguments.token_factors = as_stored && !experts ? nullptr : staging.token_factors;
  if (form.rows())
    arguments.staged = encode_map(staging.staged, problem_.k, experts ? workspace.staged_tokens : args.tokens,
                                  staging.staged_stride, needs.box_tokens);
  else
    arguments.x = {
        .values = staging.staged, .stride = std::int64_t{groups} * 8 * form.chunk_bytes(), .tokens = staging.x.tokens};
  if (!is_staged) launch(route.stage, std::min(staging.x.tokens, max_blocks(args)), &staging, stream, true);
}

void Matmul::reduce(const gpu::MatmulArguments& arguments, int max_blocks, CUstream stream) const {
  const int jobs_per_tile =
      ceil_div(arguments.partial.slot_size(),
               gpu::reduced_per_thread(problem_.gated(), problem_.scaled_output()) * helper_.threads);
  const gpu::ReduceArguments reduction{.schedule = arguments.schedule,
                                       .partial = arguments.partial,
                                       .jobs_per_tile = gpu::Divisor(jobs_per_tile),
                                       .token_factors = arguments.token_factors,
                                       .y = arguments.y,
                                       .rows = arguments.weights.rows,
                                       .tokens = arguments.x.tokens,
                                       .gating = arguments.gating};
  launch(helper_, std::min(arguments.schedule.split_tiles() * jobs_per_tile, max_blocks), &reduction, stream, true);
}

}  // namespace qj::cuda
