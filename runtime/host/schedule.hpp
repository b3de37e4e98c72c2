// Cuts a job into slices, and a slice of a matmul into pieces whose sums stay in cache.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "codegen/host/program.hpp"
#include "runtime/host/thread_pool.hpp"

namespace qj::host {

/// How many slices to cut a job into, if it reads or writes `bytes`.
int slices_for(const ThreadPool& pool, std::int64_t bytes);

struct Interval {
  std::int64_t first;
  std::int64_t end;

  [[nodiscard]] std::int64_t size() const { return end - first; }
};

/// The part of [0, count) that falls to a slice.
Interval share_of(std::int64_t count, int slice, int slices);

/// Runs a kernel on a slice's share of the rows of all tokens. Shares are runs of rows, so one token is shared out too.
void write_share(Entry entry, const void* args, std::int64_t tokens, std::int64_t rows, int slice, int slices);

/// The sums of a piece of one matrix: those of the widest panel.
inline constexpr int kPieceSums = 64 * kPanelTokens;

/// Each result is summed within one piece, in an order that the plan alone fixes.
struct Piece {
  int output;
  std::int64_t matrix;
  Interval rows;
  Interval tokens;
  int variant;
  std::int64_t stride;  // of its sums, in floats
};

/// What a schedule knows of one of a matmul's outputs: the only one, or a sibling's.
struct Shape {
  Shape(const Problem& problem, const Variants<Plan>& its_plans);

  /// Which plan serves a matrix, by the number of its tokens.
  [[nodiscard]] int variant(std::int64_t tokens) const;

  Variants<Plan> plans;
  Variants<int> least_tokens;
  std::int64_t n;
  int block;          // rows that are written together
  int decoding_cost;  // of a row, where multiplying it by a token in int8 costs 1
};

/// One slice's pieces, in order. A unit of work is one tile of rows for one batch of a matrix's tokens. Slices take
/// runs of units of equal cost, so they part in the middle of a matrix, whether it has one token or all of them.
/// The outputs follow one another in the same way.
class Schedule {
 public:
  /// Matrix m of each output has the tokens from starts[m] to starts[m + 1].
  Schedule(std::span<const Shape> shapes, std::span<const std::int64_t> starts, int slice, int slices);

  std::optional<Piece> next();

 private:
  struct Units {
    int variant;
    int rows;  // of a tile
    std::int64_t tiles;
    std::int64_t batch;  // tokens
    std::int64_t count;
    std::int64_t cost;  // of each
  };

  [[nodiscard]] Units units_of(const Shape& shape, std::int64_t matrix) const;

  std::span<const Shape> shapes_;
  std::span<const std::int64_t> starts_;
  int slices_;
  std::int64_t all_rows_ = 0;
  Interval costs_{};  // the slice's share, counted from the end of the current matrix
  int output_ = 0;
  std::int64_t matrix_ = -1;
  Units units_{};
  Interval left_{};  // the slice's units of that matrix, yet to be given out
};

}  // namespace qj::host
