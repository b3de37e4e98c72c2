#include "runtime/cuda/kernels.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "codegen/cuda/composition.hpp"
#include "codegen/cuda/programs.hpp"
#include "runtime/cuda/blueprint.hpp"
#include "runtime/cuda/prefill.hpp"
#include "runtime/cuda/product.hpp"
#include "runtime/cuda/weights.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {
namespace {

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
    const std::int64_t jobs =
        args.tokens * ceil_div(problem_.k, std::int64_t{gpu::kQuantizedPerThread} * function_.threads);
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

}  // namespace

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

}  // namespace qj::cuda
