#include "runtime/host/schedule.hpp"

#include <algorithm>

namespace qj::host {
namespace {

/// A few microseconds of work: less is not worth handing to another core.
constexpr std::int64_t kLeastSliceBytes = 64 << 10;
/// More slices than threads let fast cores make up for slow ones.
constexpr int kSlicesPerThread = 4;
/// Slices that would be this long are halved: measured, cores that share their tile unit differ greatly in speed.
constexpr std::int64_t kLongSliceBytes = 8 << 20;
/// With fewer tokens than this, decoding a panel takes a large part of the time.
constexpr int kLeastBatch = 32;
/// Measured: fetching and decoding a row takes about as long as multiplying it by this many tokens in int8, or by one
/// for each bit of a weight if that is more.
constexpr int kDecodingCost = 8;
/// Measured: how much longer a token takes in f32.
constexpr int kFloatCost = 3;
/// Measured: rounding a row to bf16 takes as long as this many tokens in int8, and tiles then take 1 for every 2.
constexpr int kRoundingCost = 8;
constexpr int kTilesGain = 2;

std::int64_t multiplying_cost(const Plan& plan, std::int64_t tokens) {
  if (plan.family == Family::tiles) return kRoundingCost + round_up(tokens, plan.tokens / 2) / kTilesGain;
  return tokens * (plan.rounding == Rounding::int8 ? 1 : kFloatCost);
}

}  // namespace

int slices_for(const ThreadPool& pool, std::int64_t bytes) {
  if (pool.threads() == 1) return 1;
  const int usual = pool.threads() * kSlicesPerThread;
  const int most = bytes / usual < kLongSliceBytes ? usual : 2 * usual;
  return static_cast<int>(std::clamp<std::int64_t>(bytes / kLeastSliceBytes, 1, most));
}

Interval share_of(std::int64_t count, int slice, int slices) {
  const auto start = [&](std::int64_t i) { return count / slices * i + count % slices * i / slices; };
  return {start(slice), start(slice + 1)};
}

void write_share(Entry entry, const void* args, std::int64_t tokens, std::int64_t rows, int slice, int slices) {
  constexpr int kRun = kCacheLine;  // rows that fill a line of the narrowest output
  const std::int64_t runs = ceil_div(rows, kRun);
  for (Interval left = share_of(tokens * runs, slice, slices); left.size() > 0;) {
    const std::int64_t token = left.first / runs;
    const std::int64_t run = left.first % runs;
    const std::int64_t count = std::min(left.size(), runs - run);
    entry(args, run * kRun, std::min((run + count) * kRun, rows), token, token + 1);
    left.first += count;
  }
}

Shape::Shape(const Problem& problem, const Variants<Plan>& its_plans)
    : plans(its_plans),
      least_tokens(host::least_tokens(problem)),
      n(problem.n),
      block(problem.scaled_output() ? gpu::kScaledCodes : 1),
      decoding_cost(std::max(kDecodingCost, 8 * problem.format->block_bytes / problem.format->block_weights)) {}

int Shape::variant(std::int64_t tokens) const {
  int found = kVariants - 1;
  while (found > 0 && tokens < least_tokens[found]) --found;
  return found;
}

Schedule::Schedule(std::span<const Shape> shapes, std::span<const std::int64_t> starts, int slice, int slices)
    : shapes_(shapes), starts_(starts), slices_(slices) {
  for (const Shape& shape : shapes) all_rows_ += shape.n;
  std::int64_t total = 0;
  for (const Shape& shape : shapes)
    for (std::int64_t matrix = 0; matrix + 1 < std::ssize(starts); ++matrix) {
      const Units units = units_of(shape, matrix);
      total += units.count * units.cost;
    }
  costs_ = share_of(total, slice, slices);
}

Schedule::Units Schedule::units_of(const Shape& shape, std::int64_t matrix) const {
  const std::int64_t tokens = starts_[matrix + 1] - starts_[matrix];
  if (tokens == 0) return {};
  const int variant = shape.variant(tokens);
  const Plan& plan = shape.plans[variant];
  const int rows = round_up(plan.rows, shape.block);
  const std::int64_t tiles = ceil_div(shape.n, rows);
  // Batches are of one size, and where rows are few, they are small enough to give every slice some work.
  const std::int64_t slices = slices_ * tokens / starts_.back() * shape.n / all_rows_;
  const int least = std::max(kLeastBatch, 2 * plan.tokens);
  const std::int64_t wanted = std::max(ceil_div(tokens, kPanelTokens), std::min(slices / tiles, tokens / least));
  const std::int64_t batch = std::min(round_up(ceil_div(tokens, wanted), plan.tokens), tokens);
  const std::int64_t cost = rows * (multiplying_cost(plan, batch) + shape.decoding_cost);
  return {variant, rows, tiles, batch, tiles * ceil_div(tokens, batch), cost};
}

std::optional<Piece> Schedule::next() {
  while (left_.size() == 0) {
    if (costs_.end <= 0) return std::nullopt;
    if (++matrix_ + 1 == std::ssize(starts_)) {
      matrix_ = 0;
      ++output_;
    }
    units_ = units_of(shapes_[output_], matrix_);
    if (units_.count == 0) continue;
    // A unit belongs to the slice in whose share it begins.
    const std::int64_t whole = units_.count * units_.cost;
    const auto unit_at = [&](std::int64_t cost) {
      return ceil_div(std::clamp<std::int64_t>(cost, 0, whole), units_.cost);
    };
    left_ = {unit_at(costs_.first), unit_at(costs_.end)};
    costs_ = {costs_.first - whole, costs_.end - whole};
  }

  const Shape& shape = shapes_[output_];
  const std::int64_t tile = left_.first % units_.tiles;
  const std::int64_t token = starts_[matrix_] + left_.first / units_.tiles * units_.batch;
  const std::int64_t most =
      shape.plans[units_.variant].family != Family::stream ? 1 : kPieceSums / units_.batch / units_.rows;
  const std::int64_t tiles = std::min({most, left_.size(), units_.tiles - tile});
  left_.first += tiles;
  return Piece{.output = output_,
               .matrix = matrix_,
               .rows = {tile * units_.rows, std::min((tile + tiles) * units_.rows, shape.n)},
               .tokens = {token, std::min(token + units_.batch, starts_[matrix_ + 1])},
               .variant = units_.variant,
               .stride = tiles * units_.rows};
}

}  // namespace qj::host
