#include "runtime/cuda/product.hpp"

#include <algorithm>
#include <utility>

#include "codegen/cuda/composition.hpp"
#include "runtime/cuda/elementwise.hpp"
#include "runtime/cuda/matmul.hpp"
#include "runtime/cuda/siblings.hpp"
#include "runtime/gate_formula.hpp"
#include "runtime/launch_args.hpp"

namespace qj::cuda {
namespace {

using Parts = std::vector<std::unique_ptr<const Product>>;

class Whole final : public Product {
 public:
  Whole(const Gpu& gpu, ProductPlan plan, std::span<const Function> functions)
      : weights_(weight_matrix(plan.problem)), matmul_(gpu, std::move(plan.planner), functions) {}

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    return matmul_.workspace_bytes(max_tokens);
  }
  [[nodiscard]] std::size_t least_workspace_bytes(std::int64_t tokens) const override {
    return matmul_.least_workspace_bytes(tokens);
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override { return matmul_.plan(tokens); }
  [[nodiscard]] std::string explain(const qj_matmul_args& args) const override { return matmul_.plan(args); }

  void run(const qj_matmul_args& args, CUstream stream) const override {
    gpu::WeightMatrix weights = weights_;
    weights.bytes = static_cast<const gpu::u8*>(args.weights);
    matmul_.run(weights, args, stream);
  }

 private:
  gpu::WeightMatrix weights_;
  Matmul matmul_;
};

/// Its parts leave a line of f32 sums for each slot at the start of the workspace, and take turns with the rest of it.
/// Then one kernel makes y of those lines.
class Composite final : public Product {
 public:
  Composite(const Gpu& gpu, Problem problem, Parts parts, const Function& last)
      : gpu_(gpu), problem_(std::move(problem)), parts_(std::move(parts)), last_(last) {}

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const override {
    return sum_bytes(problem_, max_tokens) +
           std::max(parts_.front()->workspace_bytes(max_tokens), parts_.back()->workspace_bytes(max_tokens));
  }
  [[nodiscard]] std::size_t least_workspace_bytes(std::int64_t tokens) const override {
    return sum_bytes(problem_, tokens) +
           std::max(parts_.front()->least_workspace_bytes(tokens), parts_.back()->least_workspace_bytes(tokens));
  }
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const override {
    if (parts_.size() == 1) return parts_.front()->plan(tokens);
    return plans_.keep(parts_.front()->plan(tokens) + kForUp + parts_.back()->plan(tokens));
  }

  [[nodiscard]] std::string explain(const qj_matmul_args& args) const override {
    std::string text = parts_.front()->explain(part_args(args, 0));
    if (parts_.size() > 1) text += kForUp + parts_.back()->explain(part_args(args, 1));
    return text + (problem_.combine ? "; then combine" : "; then activate, since " + why_not_fused(problem_));
  }

  void run(const qj_matmul_args& args, CUstream stream) const override {
    for (std::size_t part = 0; part < parts_.size(); ++part) parts_[part]->run(part_args(args, part), stream);
    if (problem_.combine)
      finish(gpu::CombineArguments{lines(args), args.ids, args.slot_weights, problem_.experts}, args, stream);
    else
      finish(gpu::ActivateArguments{lines(args), gate_formula(problem_, args), args.ids, problem_.experts}, args,
             stream);
  }

 private:
  static constexpr const char* kForUp = " and for up ";

  /// A second part is of the up weight, whose sums lie beside the gate's as a fused weight's would.
  [[nodiscard]] qj_matmul_args part_args(const qj_matmul_args& args, std::size_t part) const {
    qj_matmul_args own = args_for_sums(problem_, args);
    if (part == 1) {
      own.y = static_cast<float*>(own.y) + problem_.n;
      own.weights = args.up_weights;
      own.weight_scales = args.up_scales;
      own.bias = args.up_bias;
      own.multiplier = args.up_multiplier;
    }
    return own;
  }

  [[nodiscard]] gpu::Elementwise lines(const qj_matmul_args& args) const {
    return lines_of(problem_, last_, args.workspace, sum_stride_of(problem_), args,
                    args.tokens * problem_.output_rows());
  }

  template <class Arguments>
  void finish(const Arguments& arguments, const qj_matmul_args& args, CUstream stream) const {
    const auto scope = gpu_.enter();
    launch(last_, blocks_for(gpu_, arguments.lines.jobs, args), &arguments, stream, true);
  }

  const Gpu& gpu_;
  Problem problem_;
  Parts parts_;  // one or two
  Function last_;
  mutable PlanTexts plans_;
};

}  // namespace

gpu::WeightMatrix weight_matrix(const Problem& problem) {
  gpu::WeightMatrix matrix{};
  matrix.rows = static_cast<int>(problem.n);
  matrix.row_bytes = static_cast<int>(problem.row_bytes());
  matrix.row_tiles = static_cast<int>(ceil_div(problem.n, gpu::kTileRows));
  matrix.k_tiles = static_cast<int>(ceil_div(problem.k, Tile(*problem.format, problem.k).k()));
  matrix.read_once = true;
  return matrix;
}

std::unique_ptr<const Product> Product::make(const Gpu& gpu, ProductPlan plan, std::span<const Function> functions) {
  if (plan.siblings) return make_siblings(gpu, std::move(plan.siblings), functions);
  if (plan.planner) return std::make_unique<Whole>(gpu, std::move(plan), functions);
  Parts parts;
  for (ProductPlan& part : plan.parts) {
    const std::size_t count = part.programs.size();
    parts.push_back(make(gpu, std::move(part), functions.first(count)));
    functions = functions.subspan(count);
  }
  return std::make_unique<Composite>(gpu, plan.problem, std::move(parts), functions.front());
}

}  // namespace qj::cuda
