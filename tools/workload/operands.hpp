// Weights and activations in device memory. Made-up data repeats a small slab, so a large case costs little to set up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <quantjit/quantjit.hpp>
#include <span>
#include <vector>

#include "tools/workload/selection.hpp"

namespace qj::tools {

/// How many distinct rows and tokens made-up data has. They are primes, so that no tile size divides them, and a
/// kernel that reads the wrong tile reads other values.
inline constexpr std::int64_t kRowPeriod = 127;
inline constexpr std::int64_t kTokenPeriod = 31;

/// The first rows of a made-up matrix.
std::vector<std::byte> sample_rows(const Matrix& matrix);
/// kTokenPeriod tokens of standard normal values.
std::vector<std::byte> sample_tokens(std::int64_t k, qj_type type);

/// Repeats the buffer's first `period` bytes until `bytes` are filled, copying on the device.
void repeat(const quantjit::Buffer& buffer, std::size_t period, std::size_t bytes);
/// A buffer of `bytes`, filled with repeats of `slab`.
quantjit::Buffer upload_repeated(const quantjit::Device& device, std::span<const std::byte> slab, std::size_t bytes);

/// A packed copy of the weights. The packing is queued in the NULL stream.
quantjit::Buffer pack_weights(const quantjit::Device& device, const quantjit::Kernel& pack,
                              const quantjit::Buffer& unpacked);

}  // namespace qj::tools
