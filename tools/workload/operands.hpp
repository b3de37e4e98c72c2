// Weights, activations and routes in device memory. Made-up data repeats a small slab, so a large case costs little to
// set up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <quantjit/quantjit.hpp>
#include <span>
#include <vector>

#include "tools/workload/projection.hpp"

namespace qj::tools {

/// How many distinct rows and tokens made-up data has. They are primes, so that no tile size divides them, and a
/// kernel that reads the wrong tile reads other values.
inline constexpr std::int64_t kRowPeriod = 127;
inline constexpr std::int64_t kTokenPeriod = 31;

/// The first rows of a made-up matrix. They repeat down all its experts.
std::vector<std::byte> sample_rows(const Matrix& matrix, std::uint64_t seed = 0);
/// kTokenPeriod tokens of standard normal values.
std::vector<std::byte> sample_tokens(std::int64_t k, qj_type type);

/// The expert of each slot, and the slot's weight if slots are combined. Both are empty for a dense projection.
struct Routes {
  std::vector<std::int32_t> ids{};
  std::vector<float> weights{};
};

/// Each token draws distinct experts, all equally likely. The draws are the same in every run.
Routes even_routes(const Projection& projection, std::int64_t tokens);
/// Most slots go to the last expert, even twice for one token, the second expert gets none, and some have no expert.
Routes skewed_routes(const Projection& projection, std::int64_t tokens, std::uint32_t seed);

/// Routes in a device's memory.
class DeviceRoutes {
 public:
  DeviceRoutes(const quantjit::Device& device, const Projection& projection, const Routes& routes);

  [[nodiscard]] quantjit::MatmulArgs add_to(quantjit::MatmulArgs args) const;

 private:
  quantjit::Buffer ids_;
  quantjit::Buffer weights_;
  std::uint32_t flags_;
};

/// Repeats the buffer's first `period` bytes until `bytes` are filled, copying on the device.
void repeat(const quantjit::Buffer& buffer, std::size_t period, std::size_t bytes);
/// A buffer of `bytes`, filled with repeats of `slab`.
quantjit::Buffer upload_repeated(const quantjit::Device& device, std::span<const std::byte> slab, std::size_t bytes);

/// A buffer of this extent, whose rows repeat those that the host holds, from number `first` on. The padding of its
/// scales is not finite.
quantjit::Buffer upload_rows(const quantjit::Device& device, std::span<const std::byte> held, const Extent& extent,
                             std::int64_t first = 0);

/// A packed copy of the weights. The packing is queued in the NULL stream.
quantjit::Buffer pack_weights(const quantjit::Device& device, const quantjit::Kernel& pack, const Matrix& matrix,
                              const quantjit::Buffer& unpacked);

/// A buffer for a result. Any padding of its scales, which no kernel writes, is zero.
quantjit::Buffer allocate_rows(const quantjit::Device& device, const Extent& extent);
/// MXFP8 of this extent, from the floats in `x`, which may then be freed.
quantjit::Buffer quantize_rows(const quantjit::Device& device, const quantjit::Kernel& quantize,
                               const quantjit::Buffer& x, const Extent& extent);

/// Where a matmul's arrays are, each with any scales after it.
struct Arrays {
  const std::byte* weights = nullptr;
  const std::byte* up_weights = nullptr;
  const std::byte* x = nullptr;
  std::byte* y = nullptr;
};

/// Works out once where the scales of a matmul's arrays are.
class MatmulExtents {
 public:
  MatmulExtents(const Projection& projection, const quantjit::Problem& problem, std::int64_t tokens);

  /// With its tokens, arrays and scales filled in.
  [[nodiscard]] quantjit::MatmulArgs add_to(quantjit::MatmulArgs args, const Arrays& arrays) const;
  /// Those of the sibling whose matrix is the projection's number `index`, from 1 on.
  [[nodiscard]] qj_sibling_args sibling(std::size_t index, const std::byte* weights, std::byte* y) const;
  /// The first weight's, then any siblings'.
  [[nodiscard]] const std::vector<Extent>& outputs() const { return outputs_; }

 private:
  std::int64_t tokens_;
  Extent x_;
  std::vector<Extent> outputs_;
  std::array<Extent, kMostMatrices> weights_{};  // empty if they are packed
};

}  // namespace qj::tools
