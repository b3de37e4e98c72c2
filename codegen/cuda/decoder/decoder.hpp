// Writes a format's decoder: the `Weights` struct through which every kernel template reads it.
#pragma once

#include <optional>
#include <string>

#include "codegen/problem.hpp"

namespace qj::cuda {

struct DecoderLimits {
  int codebook_bytes = 16 << 10;  // of shared memory; every codebook has a form that fits this default
  bool fp8_conversions = false;   // the architecture has them
  /// For sums in f16: no scaled weight exceeds this power of two.
  std::optional<int> weight_exponent{};
  /// 8-bit codes are scaled as subnormals. That saves an instruction to each pair, and leaves small blocks less range.
  bool subnormal_bytes = false;
  /// For bytes: each thread scales its own sums, so the threads of a quad may have different scales for a part.
  bool own_scales = false;
};

/// The generated struct, and what the planner must know of it.
struct Decoder {
  std::string name;  // for kernel names: "Q4_K_packed"
  std::string source;
  int tile_bytes;      // in shared memory
  int codebook_bytes;  // likewise; an empty one still takes 16
  int instructions;    // to fetch and decode one tile
  // The order of k in a thread's registers, which activations must be staged in.
  int run;
  bool interleaved = false;  // of bytes: a word has its two pairs' first weights, then their second
  int part_k = 0;            // of bytes: how many weights share a scale and a minimum
  int spare_binades = 0;     // of scaled weights: how far below the greatest allowed they stay
};

/// Yields whole weights as MMA fragments, times a gain per row that the kernel chooses from the tile's peak.
Decoder scaled_decoder(const Problem& problem, DecoderLimits limits);
/// The same for 16-bit floats, with no gain.
Decoder stored_decoder(const Problem& problem);
/// Yields bare codes as MMA fragments, and then weighs their sums in f32: far less work where there are few sums.
/// The tile's k is cut into `sections`, of which each thread of a quad weighs two.
Decoder factored_decoder(const Problem& problem, int sections, DecoderLimits limits);
/// Yields a quantized format's codes as signed bytes, with their scales and minimums in f32. See byte_codes.cuh.
Decoder byte_decoder(const Problem& problem, DecoderLimits limits);
/// Yields the reference's own f32 values.
Decoder exact_decoder(const Problem& problem);

}  // namespace qj::cuda
