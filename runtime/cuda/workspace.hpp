// What a GPU matmul keeps in the caller's workspace, and where.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "codegen/cuda/experts.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

/// What a plan takes.
struct Scratch {
  std::size_t token_bytes = 0;  // staged
  std::size_t tail_bytes = 0;   // that a short tile of tokens reads beyond them
  std::size_t partial_bytes = 0;

  /// Enough for either.
  [[nodiscard]] Scratch or_else(const Scratch& other) const {
    return {std::max(token_bytes, other.token_bytes), std::max(tail_bytes, other.tail_bytes),
            std::max(partial_bytes, other.partial_bytes)};
  }
};

/// Each part starts on a cache line.
class Workspace {
 public:
  Workspace(const Problem& problem, const Scratch& scratch, std::int64_t tokens, void* memory = nullptr)
      : start_(reinterpret_cast<std::uintptr_t>(memory)), end_(round_up(start_, kLineBytes)) {
    const Slots routed(problem, tokens);
    staged_tokens = static_cast<int>(problem.experts > 0 ? routed.most_positions() : round_up(tokens, 8));
    token_factors = take<float>(staged_tokens);
    staged = take<std::byte>(staged_tokens * scratch.token_bytes + scratch.tail_bytes);
    if (problem.experts > 0) {
      tiles = take<gpu::ExpertTile>(routed.most_tiles(8));
      positions = take<int>(routed.count);
    }
    partial_sums = take<gpu::Vector<float, 4>>(scratch.partial_bytes / sizeof(gpu::Vector<float, 4>));
  }

  /// Wherever the memory starts.
  [[nodiscard]] std::size_t bytes() const { return kLineBytes + end_ - round_up(start_, kLineBytes); }

  int staged_tokens;
  float* token_factors;
  std::byte* staged;
  gpu::ExpertTile* tiles = nullptr;
  int* positions = nullptr;
  gpu::Vector<float, 4>* partial_sums;

 private:
  static constexpr std::size_t kLineBytes = 128;

  template <class T>
  T* take(std::size_t count) {
    const std::uintptr_t first = end_;
    end_ += round_up(count * sizeof(T), kLineBytes);
    return reinterpret_cast<T*>(first);
  }

  std::uintptr_t start_;
  std::uintptr_t end_;
};

}  // namespace qj::cuda
