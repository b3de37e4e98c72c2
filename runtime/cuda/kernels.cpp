#include "runtime/cuda/kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>

#include "codegen/cuda/composition.hpp"
#include "codegen/cuda/programs.hpp"
#include "codegen/cuda/sibling_planner.hpp"
#include "codegen/cuda/tcgen05_family.hpp"
#include "runtime/cuda/prefill.hpp"
#include "runtime/cuda/verdict.hpp"
#include "runtime/cuda/weights.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {
namespace {

/// Null if there is none, and the user did not ask for it.
const Cublas* open_cublas(const Gpu& gpu, const Routing& routing) try {
  return &Cublas::of(gpu);
} catch (const Error& error) {
  if (routing.is_demanded()) throw;
  gpu.library().log().warn_once(
      fmt::format("long prompts on {} would run faster with cuBLAS, but there is {}", gpu.info().name, error.what()));
  return nullptr;
}

class GpuKernel final : public Kernel {
 public:
  GpuKernel(const Gpu& gpu, Blueprint blueprint, std::span<const Function> functions, const Cublas* cublas)
      : gpu_(gpu),
        problem_(blueprint.problem),
        stored_(as_stored(problem_, gpu.target().architecture)),
        matrix_(problem_.format != nullptr ? weight_matrix(problem_) : gpu::WeightMatrix{}),
        function_(functions.front()),
        routing_(std::move(blueprint.routing)) {
    const std::size_t for_cublas = routing_ && routing_->uses_cublas() ? CublasPlan::kSteps : 0;
    if (blueprint.product)
      product_ = Product::make(gpu, std::move(*blueprint.product), functions.first(functions.size() - for_cublas));
    if (for_cublas > 0 && cublas != nullptr)
      prefill_.emplace(gpu, *cublas, routing_->plan(), functions.last(for_cublas));
  }

  [[nodiscard]] std::size_t packed_bytes() const override {
    if (problem_.format == nullptr) return 0;
    Problem packed = problem_;
    packed.packed = true;
    return problem_.matrices() * expert_bytes(as_stored(packed, gpu_.target().architecture));
  }
  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    if (!routing_) return 0;
    const std::int64_t first = routing_->first_tokens();
    if (max_tokens < first) return product_->workspace_bytes(max_tokens);
    return std::max(product_ ? product_->workspace_bytes(first - 1) : 0, routing_->workspace_bytes(max_tokens));
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override {
    return tokens < routing_.value().first_tokens() ? product_->plan(tokens) : routing_->plan().text();
  }

  [[nodiscard]] std::size_t least_workspace_bytes(std::int64_t tokens) const override {
    return product_ ? product_->least_workspace_bytes(tokens) : routing_->plan().least_bytes();
  }
  [[nodiscard]] bool fits(const qj_matmul_args& args) const override {
    return args.workspace_bytes >= least_workspace_bytes(args.tokens) || routing_->choose(args).cublas;
  }

  [[nodiscard]] std::string explain(const qj_matmul_args& args) const override {
    const auto [cublas, reason] = routing_->choose(args);
    if (!cublas) return fmt::format(", route mmq, since {}: {}", reason, product_->explain(args));
    const Panels panels = routing_->panels(args);
    return fmt::format(", route cublas, since {}, in panels of {} tokens x {} rows: {}", reason, panels.tokens,
                       panels.rows, routing_->plan().text());
  }

  void matmul(const qj_matmul_args& args, qj_stream stream) const override {
    if (prefill_ && routing_->choose(args).cublas)
      prefill_->run(weights(stored_, args.weights, args.weight_scales), args, routing_->panels(args),
                    static_cast<CUstream>(stream));
    else
      product_->run(args, static_cast<CUstream>(stream));
  }

  void matmul_slice(const qj_matmul_args& /*args*/, int /*stage*/, int /*slice*/, int /*slices*/) const override {
    throw std::invalid_argument("only a CPU matmul runs in slices");
  }

  void convert(const void* from, void* to, void* scales, qj_stream stream) const override {
    const gpu::ConvertArguments arguments{.from = weights(problem_, from, scales),
                                          .to = static_cast<gpu::u8*>(to),
                                          .matrices = problem_.matrices(),
                                          .to_scales = static_cast<gpu::u8*>(scales)};
    run(tiles(), &arguments, stream);
  }

  void dequantize(const qj_dequantize_args& args, qj_stream stream) const override {
    const gpu::DequantizeArguments arguments{.weights = weights(stored_, args.weights, args.weight_scales),
                                             .k = static_cast<int>(problem_.k),
                                             .chosen_rows = args.rows,
                                             .chosen_count = static_cast<int>(args.row_count),
                                             .values = args.y,
                                             .stride = args.y_stride,
                                             .multiplier = args.multiplier};
    const std::int64_t jobs = args.rows != nullptr ? args.row_count * matrix_.k_tiles : tiles();
    run(ceil_div(jobs, function_.threads / gpu::kWarpSize), &arguments, stream);
  }

  void quantize(const qj_quantize_args& args, qj_stream stream) const override {
    const gpu::QuantizeArguments arguments{
        .x = {.values = args.x, .stride = args.x_stride, .tokens = static_cast<int>(args.tokens)},
        .y = {.values = args.y,
              .stride = args.y_stride,
              .bias = nullptr,
              .multiplier = nullptr,
              .accumulate = false,
              .scales = {static_cast<gpu::u8*>(args.y_scales), problem_.output_scales()}}};
    const std::int64_t jobs = args.tokens * ceil_div(problem_.k, gpu::kQuantizedPerThread * function_.threads);
    const auto scope = gpu_.enter();
    launch(function_, gpu_.blocks_for(jobs), &arguments, static_cast<CUstream>(stream), true);
  }

 private:
  [[nodiscard]] gpu::WeightMatrix weights(const Problem& problem, const void* bytes, const void* scales) const {
    gpu::WeightMatrix matrix = matrix_;
    matrix.bytes = static_cast<const gpu::u8*>(bytes);
    matrix.scales = scales_of(problem, bytes, scales);
    return matrix;
  }

  [[nodiscard]] std::int64_t tiles() const {
    return std::int64_t{problem_.matrices()} * matrix_.row_tiles * matrix_.k_tiles;
  }

  void run(std::int64_t jobs, const void* arguments, qj_stream stream) const {
    const auto scope = gpu_.enter();
    launch(function_, gpu_.blocks_for(jobs), arguments, static_cast<CUstream>(stream), false);
  }

  const Gpu& gpu_;
  Problem problem_;
  Problem stored_;
  gpu::WeightMatrix matrix_;
  Function function_;
  // Of a matmul. It has at least one of the two routes.
  std::optional<Routing> routing_;
  std::unique_ptr<const Product> product_;
  std::optional<Prefill> prefill_;
};

/// Makes blueprints with only the families that a GPU may use. It reads their verdict once, and only if that matters.
class Gate {
 public:
  explicit Gate(const Gpu& gpu) : gpu_(gpu) {}

  Blueprint blueprint(const Request& request) {
    Blueprint best(as_checked(request), gpu_.target());
    if (!best.uses_tcgen05() || plan_matches(request.plan, kTcgen05Name)) return best;
    if (!verdict_) verdict_ = read_verdict(gpu_, kTcgen05Name);
    if (verdict_ == QJ_PASSED) return best;
    warn_of_withheld_family(gpu_, kTcgen05Name, *verdict_);
    return {request, gpu_.target()};
  }

 private:
  const Gpu& gpu_;
  std::optional<qj_verdict> verdict_;
};

}  // namespace

Request as_checked(Request request) {
  request.preferences.checked = true;
  return request;
}

Blueprint::Blueprint(const Request& request, Target target) : problem(request.problem) {
  if (problem.operation != Operation::matmul) {
    programs = {problem.operation == Operation::quantize ? quantize_program(problem)
                : problem.operation == Operation::dequantize
                    ? dequantize_program(as_stored(problem, target.architecture))
                : packs_joined(*problem.format, target.architecture) ? join_program(problem)
                                                                     : convert_program(problem)};
    return;
  }
  if (!Routing::names_cublas(request))
    programs = product.emplace(problem, target, request.preferences, request.plan).programs;
  if (routing.emplace(request, target, product ? product->planner.get() : nullptr).uses_cublas())
    std::ranges::move(routing->plan().programs(), std::back_inserter(programs));
}

bool Blueprint::uses_tcgen05() const {
  return std::ranges::any_of(programs, [](const Program& program) { return program.name.starts_with(kTcgen05Name); });
}

const Program& Blueprint::main_program(std::int64_t tokens) const {
  if (!routing) return programs.front();
  if (routing->is_demanded() && tokens >= routing->first_tokens())
    return std::span(programs).last(CublasPlan::kSteps)[CublasPlan::kExpand];
  return programs[product.value().main_program(tokens)];
}

std::vector<std::unique_ptr<Kernel>> prepare(const Gpu& gpu, std::span<const Request> requests) {
  Gate gate(gpu);
  std::vector<Blueprint> blueprints;
  std::vector<Program> programs;
  const Cublas* cublas = nullptr;
  for (const Request& request : requests) {
    Blueprint& blueprint = blueprints.emplace_back(gate.blueprint(request));
    if (auto& routing = blueprint.routing; routing && routing->uses_cublas()) {
      if (cublas == nullptr) cublas = open_cublas(gpu, *routing);
      if (cublas == nullptr) {
        routing->do_without_cublas();
        blueprint.programs.resize(blueprint.programs.size() - CublasPlan::kSteps);
      }
    }
    programs.insert(programs.end(), blueprint.programs.begin(), blueprint.programs.end());
  }
  const std::vector<Function> functions = gpu.load(programs);

  std::vector<std::unique_ptr<Kernel>> kernels;
  auto next = functions.begin();
  for (Blueprint& blueprint : blueprints) {
    const std::span own(next, blueprint.programs.size());
    next += std::ssize(own);
    kernels.push_back(std::make_unique<GpuKernel>(gpu, std::move(blueprint), own, cublas));
  }
  return kernels;
}

std::unique_ptr<const Kernel> outline(const Gpu& gpu, const Request& request) {
  Blueprint blueprint = Gate(gpu).blueprint(request);
  const std::vector<Function> unloaded(blueprint.programs.size());
  return std::make_unique<GpuKernel>(gpu, std::move(blueprint), unloaded, nullptr);
}

std::vector<std::string> plans(Target target, const Gpu* gpu, const Request& request, std::int64_t tokens) {
  const int processors = gpu != nullptr ? gpu->processors() : target.card.typical_processors;
  if (!request.problem.siblings.empty())
    return SiblingPlanner(request.problem, target, request.preferences).ranked(tokens, processors);
  require_aligned_experts(request.problem);
  Preferences preferences = request.preferences;
  preferences.checked =
      gpu == nullptr || (request.problem.scaled_input() && read_verdict(*gpu, kTcgen05Name) == QJ_PASSED);
  const Planner planner(first_part_of(request.problem), target, preferences);
  std::vector<std::string> texts;
  Request any_plan = request;
  any_plan.plan.clear();
  const Routing routing(any_plan, target, &planner);
  if (tokens >= routing.first_tokens() && (gpu == nullptr || open_cublas(*gpu, routing) != nullptr))
    texts.push_back(routing.plan().text());
  for (const Plan* plan : planner.ranked(tokens, processors)) texts.push_back(plan->text());
  return texts;
}

}  // namespace qj::cuda
