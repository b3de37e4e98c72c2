// Writes a format's decoder: the `Weights` struct through which every kernel template reads it.
#pragma once

#include <string>

#include "codegen/problem.hpp"

namespace qj::cuda {

/// The generated struct, and what the planner must know of it.
struct Decoder {
  std::string name;  // for kernel names: "Q4_K_packed"
  std::string source;
  int tile_bytes;      // in shared memory
  int codebook_bytes;  // likewise; an empty one still takes 16
  int instructions;    // to fetch and decode one tile
};

/// Yields whole weights as MMA fragments, times a gain per row that the kernel chooses from the tile's peak.
Decoder scaled_decoder(const Problem& problem);
/// Yields bare codes as MMA fragments, and then weighs their sums in f32: far less work where there are few sums.
/// The tile's k is cut into `sections`, of which each thread of a quad weighs two.
Decoder factored_decoder(const Problem& problem, int sections);
/// Yields the reference's own f32 values.
Decoder exact_decoder(const Problem& problem);

}  // namespace qj::cuda
