// A matmul on a class of cards, and the arithmetic that it may use.
#pragma once

#include <string>
#include <vector>

#include "codegen/cuda/decoder/decoder.hpp"
#include "codegen/cuda/staging.hpp"
#include "codegen/cuda/target.hpp"
#include "codegen/cuda/tile.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

/// It outlives its plans.
struct Workload {
  Problem problem;
  const Architecture& architecture;
  const Card& card;
  Preferences preferences;
  Tile tile;

  /// Of one expert: gate and up, or the one.
  [[nodiscard]] int halves() const { return problem.gated() ? 2 : 1; }
  /// Of those together.
  [[nodiscard]] int row_tiles() const { return halves() * static_cast<int>(ceil_div(problem.n, gpu::kTileRows)); }
  [[nodiscard]] int k_tiles() const { return static_cast<int>(ceil_div(problem.k, tile.k())); }
  /// Whether the card, the problem and the user all admit it.
  [[nodiscard]] bool allows(Arithmetic with) const;
  /// Those among which the families that stage activations choose.
  [[nodiscard]] std::vector<Arithmetic> arithmetics_for_many_tokens() const;
  /// The most that a block takes. dp4a kernels keep to what every card gives a block without being asked.
  [[nodiscard]] int shared_bytes(Arithmetic with) const {
    return with == Arithmetic::int8 && card.products.int8 == 0 ? 48 << 10 : architecture.shared_bytes;
  }
  [[nodiscard]] DecoderLimits decoder_limits(Arithmetic with) const {
    return {.codebook_bytes = shared_bytes(with) / 3, .fp8_conversions = architecture.has().fp8_conversions};
  }
  /// The clocks in which memory delivers `bytes` to all the multiprocessors.
  [[nodiscard]] double memory_clocks(double bytes, int processors) const {
    return bytes / (card.memory_bytes_per_clock * processors);
  }
  /// Of one expert's.
  [[nodiscard]] double weight_clocks(int processors) const {
    constexpr double kUnpackedCost = 1.3;  // short pieces of many rows waste part of every burst
    return memory_clocks(static_cast<double>(halves() * problem.n * problem.format->bytes(problem.k)), processors) *
           (problem.packed ? 1 : kUnpackedCost);
  }
};

/// Empty if the families take this gated problem.
std::string why_not_fused(const Problem& problem);
/// What one matrix of n rows takes, as the problem has it, less any scales that are not among its rows.
std::int64_t matrix_bytes(const Problem& problem, std::int64_t n);
/// From one expert's weights to the next's.
std::int64_t expert_bytes(const Problem& problem);

/// Whether the format's packed form is the joined one there: tcgen05 takes codes and tiled scales as they are.
inline bool packs_joined(const Format& format, const Architecture& architecture) {
  return format.scales_apart && architecture.tcgen05;
}
/// The problem that kernels are written for. Packed weights of such a format are read as unpacked ones.
Problem as_stored(Problem problem, const Architecture& architecture);

/// The members of `Plan`, and the end of a kernel's name, that say whether it is gated and has experts.
std::string variant_constants(const Problem& problem);
std::string variant_suffix(const Problem& problem);

/// The decoder that yields whole weights for this arithmetic.
Decoder decoder_for(const Workload& workload, Arithmetic with);

}  // namespace qj::cuda
