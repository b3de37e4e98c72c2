// What a GPU can do. Code asks about a capability, never about a card's number.
#pragma once

#include <span>
#include <string_view>

namespace qj::cuda {

/// An architecture and a problem fix the set of kernels.
struct Architecture {
  std::string_view name;  // NVRTC's: "sm_90a"
  int major;              // the compute capability that runs it; code for a name ending in 'a' runs on no other
  int minor;
  bool bulk_copies;  // and mbarriers that count bytes, and overlapped launches
  bool wgmma;
  int shared_bytes;        // of one multiprocessor, which also keeps kReservedSharedBytes for each block
  int typical_processors;  // of the card for which the set of kernels is chosen
  // Rates per multiprocessor and clock, for the cost model.
  double memory_bytes_per_clock;
  double l2_bytes_per_clock;
  double tensor_products_per_clock;
};

inline constexpr int kReservedSharedBytes = 1024;
inline constexpr int kRegistersPerProcessor = 65536;

std::span<const Architecture> architectures();
/// Null if there are no kernels for it.
const Architecture* find_architecture(std::string_view name);
const Architecture* find_architecture(int major, int minor);

}  // namespace qj::cuda
