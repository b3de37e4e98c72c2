#include "codegen/cuda/target.hpp"

#include <array>

namespace qj::cuda {

std::span<const Architecture> architectures() {
  static constexpr std::array kAll{
      Architecture{.name = "sm_90a",
                   .major = 9,
                   .minor = 0,
                   .bulk_copies = true,
                   .wgmma = true,
                   .shared_bytes = 228 << 10,
                   .typical_processors = 132,
                   .memory_bytes_per_clock = 13,
                   .l2_bytes_per_clock = 28,
                   .tensor_products_per_clock = 2048},
  };
  return kAll;
}

const Architecture* find_architecture(std::string_view name) {
  for (const Architecture& architecture : architectures())
    if (architecture.name == name) return &architecture;
  return nullptr;
}

const Architecture* find_architecture(int major, int minor) {
  for (const Architecture& architecture : architectures())
    if (architecture.major == major && architecture.minor == minor) return &architecture;
  return nullptr;
}

}  // namespace qj::cuda
