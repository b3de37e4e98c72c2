#include "codegen/cuda/cublas_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <variant>

#include "codegen/cuda/decoder/decoder.hpp"
#include "codegen/cuda/source.hpp"
#include "codegen/cuda/staging.hpp"
#include "codegen/cuda/workload.hpp"
#include "templates/types.cuh"

namespace qj::cuda {
namespace {

constexpr std::int64_t kSumBytes = sizeof(float);
constexpr std::int64_t kFactorBytes = sizeof(float);
constexpr std::int64_t kSumsInVector = 4;  // tensor cores are fastest on lines of whole 16-byte vectors
constexpr std::int64_t kLineAlignment = 128;
/// Lost to aligning the workspace and the five parts that follow cuBLAS's own.
constexpr std::int64_t kSlackBytes = 6 * kCublasAlignment;
/// Within this, no matrix has 2^31 elements, and panels are long since large enough.
constexpr std::int64_t kMostUsefulBytes = std::int64_t{4} << 30;

// NVIDIA says that the first is always enough for cuBLAS's own workspace, and recommends the second at most.
constexpr std::int64_t kLeastCublasBytes = 16 << 10;
constexpr std::int64_t kMostCublasBytes = 32 << 20;

std::int64_t cublas_part(std::int64_t bytes, int share) {
  return std::clamp<std::int64_t>(bytes / share / kCublasAlignment * kCublasAlignment, kLeastCublasBytes,
                                  kMostCublasBytes);
}

/// What a token takes beside its sums: its line, its factor and the padding of its sums.
std::int64_t token_bytes(std::int64_t line) { return line + kFactorBytes + (kSumsInVector - 1) * kSumBytes; }
std::int64_t row_bytes(std::int64_t line) { return line + kFactorBytes; }

/// The size of the fewest equal parts of `count` that are at most `most` each, in whole tiles of cuBLAS's kernels.
std::int64_t even_part(std::int64_t count, std::int64_t most) {
  constexpr std::uint64_t kLargestTile = 128;
  if (count <= most) return count;
  const auto tile = static_cast<std::int64_t>(std::min(std::bit_floor<std::uint64_t>(most), kLargestTile));
  return round_up(ceil_div(count, ceil_div(count, most / tile * tile)), tile);
}

double f16_rate(const Card& card) {
  return card.products.cublas_f16 > 0 ? card.products.cublas_f16 : card.products.f16;
}

FloatType operands_for(const Format& format, Target target) {
  const auto* const floats = std::get_if<Float>(&format.code);
  const bool widens = floats != nullptr && floats->type == FloatType::bf16 && !target.architecture.has().wide_mma;
  return widens || f16_rate(target.card) == 0 ? FloatType::f32 : FloatType::f16;
}

Program expand_program(const Problem& problem, FloatType operands) {
  constexpr int kWarps = 4;
  constexpr int kPeakBytes = gpu::kTileRows * sizeof(float);
  const Decoder decoder = exact_decoder(problem);
  return assemble(
      {.name = fmt::format("expand_{}_{}", decoder.name, name_of(operands)),
       .header = "expand.cuh",
       .definitions = decoder.source,
       .plan = element_alias("Out", operands) + constants({{"kExponent", Staging{}.exponent()}, {"kWarps", kWarps}}),
       .function = "expand<Weights, Plan>",
       .arguments = "ExpandArguments",
       .threads = kWarps * gpu::kWarpSize,
       .registers = 128,
       .shared_bytes = kWarps * (decoder.tile_bytes + kPeakBytes) + decoder.codebook_bytes});
}

Program finish_program(FloatType from, FloatType to) {
  return assemble({.name = fmt::format("finish_{}_{}", name_of(from), name_of(to)),
                   .header = "finish.cuh",
                   .definitions = "",
                   .plan = element_alias("In", from) + element_alias("Out", to),
                   .function = "finish<Plan>",
                   .arguments = "FinishArguments",
                   .threads = 256,
                   .registers = 80,
                   .shared_bytes = 0});
}

}  // namespace

CublasPlan::CublasPlan(const Problem& problem, Target target)
    : problem_(as_stored(problem, target.architecture)),
      card_(&target.card),
      operands_(operands_for(*problem.format, target)),
      line_bytes_(round_up(problem.k * bytes_of(operands_), kLineAlignment)),
      text_(fmt::format("{} with={}", kFamily, name_of(operands_))) {}

std::vector<Program> CublasPlan::programs() const {
  return {operands_ == FloatType::f16 ? stage_program(problem_, Staging{}) : finish_program(problem_.input, operands_),
          expand_program(problem_, operands_), finish_program(FloatType::f32, problem_.output)};
}

// These two set aside an eighth for cuBLAS, which leaves room for the sixteenth of the whole that panels() gives it.
std::size_t CublasPlan::least_bytes() const {
  const std::int64_t ours = kSlackBytes + 2 * (token_bytes(line_bytes_) + kSumBytes);
  return ours + cublas_part(ours, 8);
}

std::size_t CublasPlan::most_bytes(std::int64_t tokens) const {
  const std::int64_t ours =
      kSlackBytes + tokens * token_bytes(line_bytes_) + problem_.n * (row_bytes(line_bytes_) + tokens * kSumBytes);
  return std::max<std::size_t>(std::min(ours + cublas_part(ours, 8), kMostUsefulBytes), least_bytes());
}

Panels CublasPlan::panels(std::int64_t tokens, std::size_t bytes) const {
  const std::int64_t cublas_bytes = cublas_part(static_cast<std::int64_t>(bytes), 16);
  const std::int64_t room = static_cast<std::int64_t>(bytes) - cublas_bytes - kSlackBytes;
  const std::int64_t token = token_bytes(line_bytes_);
  const std::int64_t row = row_bytes(line_bytes_);
  // Rows are decoded again for each panel of tokens, so tokens may take half, or all that every row together leaves.
  const std::int64_t n = problem_.n;
  const std::int64_t height =
      even_part(tokens, std::max(room / 2 / (token + kSumBytes), (room - n * row) / (token + n * kSumBytes)));
  const std::int64_t width = even_part(n, (room - height * token) / (row + height * kSumBytes));
  const std::int64_t sum_stride = round_up(width, kSumsInVector);

  std::size_t end = cublas_bytes;
  const auto place = [&](std::size_t size) { return std::exchange(end, round_up(end + size, kCublasAlignment)); };
  return {.tokens = height,
          .rows = width,
          .operand_stride = line_bytes_ / bytes_of(operands_),
          .sum_stride = sum_stride,
          .cublas_bytes = static_cast<std::size_t>(cublas_bytes),
          .activations = place(height * line_bytes_),
          .token_factors = place(height * kFactorBytes),
          .weights = place(width * line_bytes_),
          .row_factors = place(width * kFactorBytes),
          .sums = place(height * sum_stride * kSumBytes),
          .end = end};
}

double CublasPlan::cost(std::int64_t tokens, std::size_t bytes) const {
  constexpr double kReachedRate = 0.9;    // of the peak, on large problems
  constexpr double kLaunchClocks = 5000;  // these kernels do not overlap
  constexpr double kTile = 128;           // each product ends in half a wave of idle square tiles, on average
  const Panels panel = panels(tokens, bytes);
  const auto down = static_cast<double>(ceil_div(tokens, panel.tokens));
  const auto across = static_cast<double>(ceil_div(problem_.n, panel.rows));
  const auto m = static_cast<double>(tokens);
  const auto n = static_cast<double>(problem_.n);
  const auto k = static_cast<double>(problem_.k);
  const auto line = static_cast<double>(line_bytes_);
  const double processors = card_->typical_processors;

  const double rate = kReachedRate * (operands_ == FloatType::f16 ? f16_rate(*card_) : card_->products.f32);
  const double products = m * n * k + down * across * processors / 2 * kTile * kTile * k;
  const double expansions = across > 1 ? down : 1;
  const double moved = m * (k * bytes_of(problem_.input) + line) +
                       expansions * n * (static_cast<double>(problem_.format->bytes(problem_.k)) + line) +
                       m * n * static_cast<double>(kSumBytes + bytes_of(problem_.output));
  const double launches = down + (expansions + 2 * down) * across;
  return (products / rate + moved / card_->memory_bytes_per_clock) / processors + launches * kLaunchClocks;
}

}  // namespace qj::cuda
