// The instructions by which threads, blocks and kernels wait for each other and exchange values.
#include <algorithm>
#include <cstdint>

#include "machine/block.hpp"
#include "machine/faults.hpp"

namespace qj::emulation {

void set_registers(int registers, bool grow) {
  Block& block = Block::current();
  const int more = registers - block.thread().registers;
  if (registers < 24 || registers > 256 || registers % 8 != 0 || (grow ? more < 0 : more > 0))
    fail(fmt::format("cannot {} from {} to {} registers", grow ? "grow" : "shrink", block.thread().registers,
                     registers));
  block.wait("grow_registers", [&] { return block.spare_registers() >= more; });
  block.spare_registers() -= more;
  block.thread().registers = registers;
}

}  // namespace qj::emulation

namespace qj::gpu {

using namespace emulation;

void sync_warp() { Block::current().meet_warp("sync_warp", nullptr, nullptr); }
void sync_block() { Block::current().meet_block(); }

u32 shuffle(u32 value, int lane) {
  struct Operands {
    u32 value;
    int lane;
    u32 result;
  } mine{value, lane & (kWarpSize - 1), 0};
  Block::current().meet_warp("shuffle", &mine, [](std::span<Thread* const> lanes) {
    for (const Thread* thread : lanes) {
      auto& operands = operands_of<Operands>(thread);
      operands.result = operands_of<Operands>(lanes[operands.lane]).value;
    }
  });
  return mine.result;
}

u32 shuffle_xor(u32 value, int mask) { return shuffle(value, position.thread ^ mask); }

bool any_lane(bool vote) {
  Block::current().meet_warp("any_lane", &vote, [](std::span<Thread* const> lanes) {
    const bool any = std::ranges::any_of(lanes, operands_of<bool>);
    for (const Thread* thread : lanes) operands_of<bool>(thread) = any;
  });
  return vote;
}

void await_previous_kernel() {
  Block& block = Block::current();
  block.wait("await_previous_kernel", [&] { return block.previous_kernels_done(); });
}

}  // namespace qj::gpu
