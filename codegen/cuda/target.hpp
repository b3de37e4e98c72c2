// What a GPU can do, and how fast. Code asks about a capability or a rate, never about a card's number.
#pragma once

#include <span>
#include <string_view>

#include "templates/capabilities.cuh"

namespace qj::cuda {

/// Multiply-adds per multiprocessor and clock, by the kind of instruction; 0 where it is not to be used.
struct Products {
  double f16 = 0;       // MMA with f32 sums; bf16 likewise
  double f16_sums = 0;  // MMA with f16 sums
  double int8 = 0;      // MMA
  double dp4a = 0;
  double f32 = 0;
  double cublas_f16 = 0;    // if cuBLAS's peak is not `f16`, as where it has MMA instructions that our kernels lack
  double block_scaled = 0;  // tcgen05 MMA of MXFP8
};

/// A class of cards that have one architecture and the same rates.
struct Card {
  std::string_view name;    // "GeForce"
  std::string_view models;  // a regular expression that is found in their names
  int typical_processors;   // of the card for which the class's kernels are chosen
  // Per multiprocessor and clock.
  double memory_bytes_per_clock;
  double l2_bytes_per_clock;
  Products products;
};

/// An architecture and a problem fix the set of kernels: those that each of its classes of card wants.
struct Architecture {
  std::string_view name;  // NVRTC's: "sm_90a"
  int major;              // the compute capability that runs it; code for a name ending in 'a' runs on no other
  int minor;
  int shared_bytes;             // the most that a block takes
  std::span<const Card> cards;  // the last takes every model that the others leave
  bool wgmma = false;
  bool tcgen05 = false;

  [[nodiscard]] gpu::Capabilities has() const { return gpu::capabilities_of(10 * major + minor); }
  [[nodiscard]] const Card& card_for(std::string_view model) const;
};

struct Target {
  Target(const Architecture& of, const Card& kind) : architecture(of), card(kind) {}
  explicit Target(const Architecture& of) : Target(of, of.cards.back()) {}

  const Architecture& architecture;
  const Card& card;
};

inline constexpr int kRegistersPerProcessor = 65536;

/// Oldest first.
std::span<const Architecture> architectures();
/// The same without the instructions that no later card has, for PTX. Null if that would only be an older architecture.
const Architecture* generic_form(const Architecture& architecture);
/// Null if there are no kernels for it.
const Architecture* find_architecture(std::string_view name);
const Architecture* find_architecture(int major, int minor);

}  // namespace qj::cuda
