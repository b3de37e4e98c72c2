#include "runtime/cuda/prefill.hpp"

#include <algorithm>
#include <cstdint>

#include "runtime/launch_args.hpp"

namespace qj::cuda {
namespace {

/// Of tokens or rows.
struct Span {
  std::int64_t first;
  int count;

  Span(std::int64_t start, std::int64_t most, std::int64_t end)
      : first(start), count(static_cast<int>(std::min(most, end - start))) {}
};

}  // namespace

/// The steps of one matmul.
class Prefill::Call {
 public:
  Call(const Prefill& route, const qj_matmul_args& args, const Panels& panels, CUstream stream)
      : route_(route), args_(args), panels_(panels), stream_(stream) {}

  void stage(Span tokens) const {
    const gpu::Activations x{
        .values = static_cast<const std::byte*>(args_.x) + tokens.first * args_.x_stride * bytes_of(problem_.input),
        .stride = args_.x_stride,
        .tokens = tokens.count};
    if (is_scaled_) {
      run(CublasPlan::kStage, tokens.count,
          gpu::StageArguments{.x = x,
                              .staged = at<gpu::Half>(panels_.activations),
                              .staged_stride = static_cast<int>(panels_.operand_stride),
                              .token_factors = factors(panels_.token_factors)});
      return;
    }
    gpu::FinishArguments widening{.from = x, .columns = static_cast<int>(problem_.k)};
    widening.y.values = at<float>(panels_.activations);
    widening.y.stride = panels_.operand_stride;
    convert(CublasPlan::kStage, widening);
  }

  void expand(const gpu::WeightMatrix& weights, Span rows) const {
    run(CublasPlan::kExpand, ceil_div(rows.count, gpu::kTileRows),
        gpu::ExpandArguments{.weights = weights,
                             .k = static_cast<int>(problem_.k),
                             .first_row = static_cast<int>(rows.first),
                             .end_row = static_cast<int>(rows.first + rows.count),
                             .values = at<void>(panels_.weights),
                             .stride = panels_.operand_stride,
                             .row_factors = factors(panels_.row_factors)});
  }

  void multiply(Span tokens, Span rows) const {
    route_.cublas_.multiply({.operands = route_.plan_.operands(),
                             .tokens = tokens.count,
                             .rows = rows.count,
                             .k = static_cast<int>(problem_.k),
                             .activations = at<void>(panels_.activations),
                             .weights = at<void>(panels_.weights),
                             .operand_stride = static_cast<int>(panels_.operand_stride),
                             .sums = at<float>(panels_.sums),
                             .sum_stride = static_cast<int>(panels_.sum_stride),
                             .workspace = at<void>(0),
                             .workspace_bytes = panels_.cublas_bytes},
                            stream_);
  }

  void finish(Span tokens, Span rows) const {
    const std::int64_t corner = tokens.first * args_.y_stride + rows.first;
    convert(CublasPlan::kFinish,
            {.from = {.values = at<float>(panels_.sums), .stride = panels_.sum_stride, .tokens = tokens.count},
             .columns = rows.count,
             .token_factors = factors(panels_.token_factors),
             .row_factors = factors(panels_.row_factors),
             .y = {.values = static_cast<std::byte*>(args_.y) + corner * bytes_of(problem_.output),
                   .stride = args_.y_stride,
                   .bias = args_.bias != nullptr ? args_.bias + rows.first : nullptr,
                   .multiplier = args_.multiplier,
                   .accumulate = args_.beta != 0}});
  }

 private:
  template <class T>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<std::uintptr_t>(args_.workspace), kCublasAlignment) + offset);
  }
  [[nodiscard]] float* factors(std::size_t offset) const { return is_scaled_ ? at<float>(offset) : nullptr; }

  void convert(CublasPlan::Step step, const gpu::FinishArguments& arguments) const {
    const int jobs =
        ceil_div(arguments.columns, gpu::kFinishedColumns) * ceil_div(arguments.from.tokens, gpu::kFinishedTokens);
    run(step, ceil_div(jobs, route_.functions_.at(step).threads / gpu::kWarpSize), arguments);
  }

  /// Each step reads what the last wrote, or overwrites what it read, so none overlaps the one before.
  void run(CublasPlan::Step step, int blocks, const auto& arguments) const {
    launch(route_.functions_.at(step), std::min(blocks, max_blocks(args_)), &arguments, stream_, false);
  }

  const Prefill& route_;
  const qj_matmul_args& args_;
  const Panels& panels_;
  CUstream stream_;
  const Problem& problem_ = route_.plan_.problem();
  bool is_scaled_ = route_.plan_.operands() == FloatType::f16;
};

Prefill::Prefill(const Gpu& gpu, const Cublas& cublas, const CublasPlan& plan, std::span<const Function> functions)
    : gpu_(gpu), cublas_(cublas), plan_(plan) {
  std::ranges::copy(functions.first(functions_.size()), functions_.begin());
}

void Prefill::run(const gpu::WeightMatrix& weights, const qj_matmul_args& args, const Panels& panels,
                  CUstream stream) const {
  const std::int64_t n = plan_.problem().n;
  const Call call(*this, args, panels, stream);
  const ContextScope scope = gpu_.enter();
  for (std::int64_t token = 0; token < args.tokens; token += panels.tokens) {
    const Span tokens(token, panels.tokens, args.tokens);
    call.stage(tokens);
    for (std::int64_t row = 0; row < n; row += panels.rows) {
      const Span rows(row, panels.rows, n);
      if (token == 0 || panels.rows < n) call.expand(weights, rows);
      call.multiply(tokens, rows);
      call.finish(tokens, rows);
    }
  }
}

}  // namespace qj::cuda
