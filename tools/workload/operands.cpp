#include "tools/workload/operands.hpp"

#include <algorithm>
#include <random>

#include "tools/floats.hpp"

namespace qj::tools {

std::vector<std::byte> sample_rows(const Matrix& matrix) {
  return quantjit::sample_weights(matrix.format, 1, std::min(matrix.n, kRowPeriod) * matrix.k);
}

std::vector<std::byte> sample_tokens(std::int64_t k, qj_type type) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): every run is to see the same data
  std::normal_distribution<float> normal;
  std::vector<float> values(kTokenPeriod * k);
  std::ranges::generate(values, [&] { return normal(random); });
  return store_floats(type, values);
}

void repeat(const quantjit::Buffer& buffer, std::size_t period, std::size_t bytes) {
  for (std::size_t filled = period; filled < bytes; filled *= 2)
    buffer.write(buffer.data(), std::min(filled, bytes - filled), filled);
}

quantjit::Buffer upload_repeated(const quantjit::Device& device, std::span<const std::byte> slab, std::size_t bytes) {
  quantjit::Buffer buffer = device.alloc(bytes);
  buffer.write(slab.data(), std::min(slab.size(), bytes));
  repeat(buffer, slab.size(), bytes);
  return buffer;
}

quantjit::Buffer pack_weights(const quantjit::Device& device, const quantjit::Kernel& pack,
                              const quantjit::Buffer& unpacked) {
  quantjit::Buffer packed = device.alloc(pack.packed_bytes());
  pack.pack(unpacked.data(), packed.data());
  return packed;
}

}  // namespace qj::tools
