// Writes a format's decoder: the `Weights` struct through which every kernel template reads it.
#pragma once

#include <cstdint>
#include <string>

#include "codegen/cuda/tile.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

enum class Decoding : std::uint8_t {
  scaled,  // to MMA fragments: f16, times a gain per row that the kernel chooses from the tile's peak
  exact,   // to the reference's own f32 values
};

/// The generated struct, and what the planner must know of it.
struct Decoder {
  Tile tile;
  std::string name;  // for kernel names: "Q4_K_packed"
  std::string source;
  int tile_bytes;      // at most this many in shared memory
  int codebook_bytes;  // in shared memory
  int instructions;    // to fetch and decode one tile
};

Decoder write_decoder(const Problem& problem, Decoding decoding);

}  // namespace qj::cuda
