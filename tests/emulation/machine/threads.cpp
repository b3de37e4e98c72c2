// The instructions by which threads, blocks and kernels wait for each other and exchange values.
#include <algorithm>
#include <cstdint>

#include "machine/cluster.hpp"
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

void await_previous_kernel() {
  Block& block = Block::current();
  block.wait("await_previous_kernel", [&] { return block.cluster().previous_kernels_done(); });
}

void sync_team(int team, int warps) { Block::current().meet_team(team, warps); }
void sync_cluster() { Block::current().cluster().meet(); }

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
  Block::current().meet_warp("shuffle", &mine, [](const Lanes& lanes) {
    for (void* each : lanes) {
      auto& operands = operands_of<Operands>(each);
      operands.result = operands_of<Operands>(lanes[operands.lane]).value;
    }
  });
  return mine.result;
}

u32 shuffle_xor(u32 value, int mask) { return shuffle(value, position.thread ^ mask); }

u32 warp_max(u32 value) {
  Block::current().meet_warp("warp_max", &value, [](const Lanes& lanes) {
    const u32 most = operands_of<u32>(std::ranges::max(lanes, {}, operands_of<u32>));
    for (void* each : lanes) operands_of<u32>(each) = most;
  });
  return value;
}

bool any_lane(bool vote) {
  Block::current().meet_warp("any_lane", &vote, [](const Lanes& lanes) {
    const bool any = std::ranges::any_of(lanes, operands_of<bool>);
    for (void* each : lanes) operands_of<bool>(each) = any;
  });
  return vote;
}

}  // namespace qj::gpu
