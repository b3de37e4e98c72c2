// mma and wgmma. A wgmma takes A when it starts, but reads its tile and adds to its sums only when it is awaited.
#include <algorithm>
#include <array>
#include <cstring>

#include "machine/block.hpp"
#include "machine/faults.hpp"
#include "machine/half.hpp"

#ifdef __x86_64__
#define QJ_WIDEST_VECTORS [[gnu::target_clones("avx2", "default")]]
#else
#define QJ_WIDEST_VECTORS
#endif

namespace qj::emulation {
namespace {

using namespace gpu;

constexpr int kDepth = 16;  // an instruction's k
constexpr int kMaxColumns = 256;
constexpr u64 kAddressBits = 0x3fff;
constexpr u64 kTileMode = u64{1} << 16 | u64{1024 / 16} << 32 | u64{1} << 62;

using Column = std::array<u16, kDepth>;

struct Lane {
  const Half2* a;
  float* sums;
};

/// Lane 4g + t holds the sums of rows g and g + 8 in columns 2t and 2t + 1 of every 8, and A as Fragment says.
QJ_WIDEST_VECTORS void multiply_warp(const std::array<Lane, kWarpSize>& lanes, std::span<const Column> b) {
  using EightRows [[gnu::vector_size(32)]] = float;
  EightRows a[kDepth][2];
  for (int lane = 0; lane < kWarpSize; ++lane)
    for (int i = 0; i < 8; ++i)
      a[i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2][lane / 4] =
          kHalfValues[lanes[lane].a[i / 2] >> i % 2 * 16 & 0xffff];
  for (std::size_t column = 0; column < b.size(); ++column) {
    EightRows upper{};
    EightRows lower{};
    for (int k = 0; k < kDepth; ++k) {
      upper += a[k][0] * kHalfValues[b[column][k]];
      lower += a[k][1] * kHalfValues[b[column][k]];
    }
    for (std::size_t g = 0; g < 8; ++g) {
      float* const sums = lanes[4 * g + column % 8 / 2].sums + column / 8 * 4 + column % 2;
      sums[0] += upper[g];
      sums[2] += lower[g];
    }
  }
}

/// Reads 16 k of each column, which is a row of the tile.
void read_tile(u64 descriptor, std::span<Column> columns, const char* when) {
  constexpr std::size_t kRowBytes = 128;
  constexpr std::size_t kPiece = SharedMemory::kPiece;
  const std::size_t first = (descriptor & kAddressBits) * kPiece - SharedMemory::kFirstAddress;
  if ((descriptor & ~kAddressBits) != kTileMode || first % 1024 + sizeof(Column) > kRowBytes)
    fail(fmt::format("wgmma: descriptor {:#x} does not start in the first row of a tile", descriptor));
  const SharedMemory& shared = Block::current().shared();
  const auto tile = shared.range("wgmma", shared.data() + first / 1024 * 1024, columns.size() * kRowBytes, 1024);
  for (std::size_t row = 0; row < columns.size(); ++row)
    for (std::size_t part = 0; part < sizeof(Column); part += kPiece) {
      const std::size_t offset = swizzle(first + row * kRowBytes + part);
      if (shared.in_flight(offset))
        fail(fmt::format("a copy into the tile at offset {} is in flight when a wgmma {}", tile.offset, when));
      std::memcpy(&columns[row][part / sizeof(u16)], shared.data() + offset, kPiece);
    }
}

void complete_wgmmas(std::span<Thread* const> threads) {
  const Thread& leader = *threads.front();
  const int last_group = leader.groups_committed - operands_of<int>(&leader);
  for (const Thread* thread : threads)
    if (!std::ranges::equal(thread->wgmmas, leader.wgmmas, [](const Wgmma& x, const Wgmma& y) {
          return x.columns == y.columns && x.b == y.b && x.group == y.group;
        }))
      fail("the lanes of a warp started different wgmmas");

  std::size_t done = 0;
  for (; done < leader.wgmmas.size() && leader.wgmmas[done].group < last_group; ++done) {
    std::array<Column, kMaxColumns> storage;
    const std::span b(storage.data(), leader.wgmmas[done].columns);
    read_tile(leader.wgmmas[done].b, b, "that reads it is awaited");
    std::array<Lane, kWarpSize> lanes;
    for (int lane = 0; lane < kWarpSize; ++lane)
      lanes[lane] = {threads[lane]->wgmmas[done].a.data(), threads[lane]->wgmmas[done].sums};
    multiply_warp(lanes, b);
  }
  for (Thread* thread : threads) thread->wgmmas.erase(thread->wgmmas.begin(), thread->wgmmas.begin() + done);
}

}  // namespace

void start_wgmma(float* sums, int columns, const Fragment& a, u64 b) {
  if (columns <= 0 || columns > kMaxColumns || columns % 8 != 0) fail(fmt::format("a wgmma of {} columns", columns));
  if (position.thread / kWarpgroupSize >= Block::current().launch().threads / kWarpgroupSize)
    fail("a wgmma outside a whole warpgroup");
  if (position.thread % kWarpSize == 0) {
    std::array<Column, kMaxColumns> unused;
    read_tile(b, std::span(unused.data(), columns), "starts to read it");
  }
  Thread& thread = Block::current().thread();
  thread.wgmmas.push_back({sums, columns, std::to_array(a), b, thread.groups_committed});
  ++thread.wgmmas_started;
}

void wait_for_wgmma(int pending) { Block::current().meet_warp("wgmma_wait", &pending, complete_wgmmas); }

}  // namespace qj::emulation

namespace qj::gpu {

using namespace emulation;

void mma(float (&sums)[4], const Fragment& a, const Half2 (&b)[2]) {
  struct Operands {
    Lane lane;
    const Half2* b;
  } mine{{a, sums}, b};
  Block::current().meet_warp("mma", &mine, [](std::span<Thread* const> threads) {
    std::array<Lane, kWarpSize> lanes;
    std::array<Column, 8> columns;
    // Lane 4g + t holds column g at k = 2t and 2t + 1, then at k = 2t + 8 and 2t + 9.
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto& operands = operands_of<Operands>(threads[lane]);
      lanes[lane] = operands.lane;
      for (int i = 0; i < 4; ++i) columns[lane / 4][i / 2 * 8 + lane % 4 * 2 + i % 2] = operands.b[i / 2] >> i % 2 * 16;
    }
    multiply_warp(lanes, columns);
  });
}

u64 describe_tile(const void* tile) { return (shared_address(tile) / SharedMemory::kPiece & kAddressBits) | kTileMode; }

void wgmma_commit() { ++Block::current().thread().groups_committed; }

}  // namespace qj::gpu
