// Runs launches: their clusters one after another, in a shuffled order.
#pragma once

#include <array>
#include <deque>

#include "machine/instructions.hpp"

namespace qj::emulation {

inline constexpr int kMaxArgumentBytes = 4096;

struct Launch {
  const KernelImage* kernel = nullptr;
  int blocks = 0;
  int cluster_blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  bool overlaps_previous = false;
  alignas(gpu::TensorMap) std::array<gpu::u8, kMaxArgumentBytes> argument{};
};

/// What the driver writes in a tensor map: rows of elements, in boxes.
struct TensorLayout {
  static constexpr gpu::u64 kMark = 0x70616d5f726f736e;
  static constexpr gpu::u64 kBit85 = gpu::u64{1} << 21;

  gpu::u64 mark = kMark;
  gpu::u64 flags;  // the second word, as in a real map
  const gpu::u8* first;
  gpu::i64 columns;
  gpu::i64 rows;
  gpu::i64 row_bytes;
  int element_bytes;
  int box_columns;
  int box_rows;
  bool swizzled;  // in spans of 128 bytes, which are then the rows of a box
};

/// In order, except that one cluster of a launch that overlaps runs ahead of the earlier launches, as far as it can
/// without await_previous_kernel. So what it reads too early is stale, and what it writes too early is overwritten.
void run(const std::deque<Launch>& launches);

}  // namespace qj::emulation
