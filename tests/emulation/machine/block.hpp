// One block of threads, each a fibre, and the order in which they run.
//
// A warp runs as far ahead of the others as it can, and so does a lane within its warp. That is the order that shows
// missing synchronization soonest.
#pragma once

#include <array>
#include <bit>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "machine/fibre.hpp"
#include "machine/grid.hpp"
#include "machine/shared_memory.hpp"

namespace qj::emulation {

inline constexpr int kWarpgroupSize = 4 * gpu::kWarpSize;

/// One thread's share of a wgmma that has started.
struct Wgmma {
  float* sums;
  int columns;
  std::array<gpu::Half2, 4> a;
  gpu::u64 b;
  int group;
  bool is_bfloat;
};

struct Thread {
  Fibre fibre;

  // While it waits, other than for the rest of its warp.
  const char* waiting_in = nullptr;
  const void* waiting_on = nullptr;
  bool (*is_ready)(const void* condition) = nullptr;
  const void* condition = nullptr;

  int registers = 0;
  SharedMemory::SmallCopies small_copies;
  std::vector<Wgmma> wgmmas;  // those not yet awaited
  int wgmmas_started = 0;
  int groups_committed = 0;
};

/// The operands that each lane of a warp brought to an instruction.
using Lanes = std::array<void*, gpu::kWarpSize>;

template <class Operands>
Operands& operands_of(void* lane) {
  return *static_cast<Operands*>(lane);
}

/// Of threads from several warps.
struct Meeting {
  int present = 0;
  unsigned times_held = 0;
};

class Cluster;

class Block {
 public:
  /// Carries out an instruction for all the lanes of a warp.
  using Combine = void (*)(const Lanes& lanes);

  Block(const Launch& launch, Cluster& cluster, int index, SharedMemory& shared, std::minstd_rand& random);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Runs until every thread has ended or waits for something outside the block. Returns whether any got further.
  bool run_ahead();
  /// Fails if it is deadlocked, or ended with work in flight.
  void check_ended();

  static Block& current() { return *running; }
  /// "kernel decode, block 3, thread 64"
  static std::string whereabouts();

  // The rest is for the instructions, which run on a thread's fibre. What switches fibres is inlined into them, since
  // a return that follows a switch is mispredicted unless both threads made the same call.
  [[nodiscard]] const Launch& launch() const { return launch_; }
  [[nodiscard]] SharedMemory& shared() const { return shared_; }
  [[nodiscard]] Thread& thread() { return threads_[position.thread]; }
  [[nodiscard]] Cluster& cluster() const { return cluster_; }
  /// The threads that have not ended.
  [[nodiscard]] int alive() const { return alive_; }
  /// Those that threads have given up and none has taken.
  [[nodiscard]] int& spare_registers() { return spare_registers_; }

  /// Lets other threads run until `condition()`. `instruction` and `on`, in shared memory, are for a deadlock's
  /// message.
  template <class Condition>
  [[gnu::always_inline]] void wait(const char* instruction, const Condition& condition, const void* on = nullptr) {
    while (!condition()) {
      Thread& self = thread();
      self.waiting_in = instruction;
      self.waiting_on = on;
      self.is_ready = [](const void* erased) { return (*static_cast<const Condition*>(erased))(); };
      self.condition = &condition;
      warp_->waiting |= lane_bit();
      suspend();
    }
  }

  /// With `combine`, all 32 lanes must come. Without, those that have not ended.
  [[gnu::always_inline]] void meet_warp(const char* instruction, void* operands, Combine combine) {
    Warp& warp = *warp_;
    if (warp.met == 0) warp.instruction = instruction, warp.combine = combine;
    if (warp.combine != combine) fail_to_meet(instruction);
    warp.operands[lane()] = operands;
    warp.met |= lane_bit();
    if (!end_meeting()) suspend();
  }

  /// Waits until as many have come as `expected()`.
  template <class Expected>
  [[gnu::always_inline]] void meet(const char* instruction, Meeting& meeting, const Expected& expected) {
    ++meeting.present;
    const unsigned this_time = meeting.times_held;
    wait(instruction, [&] {
      if (meeting.times_held == this_time && meeting.present == expected()) meeting = {0, this_time + 1};
      return meeting.times_held != this_time;
    });
  }

  [[gnu::always_inline]] void meet_block() {
    meet("sync_block", meeting_, [this] { return alive_; });
  }
  [[gnu::always_inline]] void meet_team(int team, int warps) {
    meet("sync_team", team_meetings_.at(team), [warps] { return warps * gpu::kWarpSize; });
  }

 private:
  struct Warp {
    // Masks of lanes. Each that is alive is in one of the other three.
    gpu::u32 alive = 0;
    gpu::u32 runnable = 0;
    gpu::u32 waiting = 0;
    gpu::u32 met = 0;

    // What those have met for.
    const char* instruction = nullptr;
    Combine combine = nullptr;
    Lanes operands{};
  };

  static int lane() { return position.thread & (gpu::kWarpSize - 1); }
  static gpu::u32 lane_bit() { return 1U << lane(); }

  /// If everyone has come.
  [[gnu::always_inline]] bool end_meeting() {
    Warp& warp = *warp_;
    if (warp.met != (warp.combine != nullptr ? ~0U : warp.alive)) return false;
    if (warp.combine != nullptr) warp.combine(warp.operands);
    warp.runnable |= std::exchange(warp.met, 0);
    lane_order_ = static_cast<int>(random_());
    return true;
  }

  /// The fibre of the warp's next runnable lane, going up or down from some lane, or else the scheduler's.
  [[gnu::always_inline]] Fibre& choose_next() {
    if (warp_->runnable == 0) return scheduler_;
    const int start = lane_order_ & (gpu::kWarpSize - 1);
    const gpu::u32 rotated = std::rotr(warp_->runnable, start);
    const int steps = (lane_order_ & gpu::kWarpSize) != 0 ? std::countr_zero(rotated) : 31 - std::countl_zero(rotated);
    position.thread += ((start + steps) & (gpu::kWarpSize - 1)) - lane();
    return thread().fibre;
  }

  [[gnu::always_inline]] void suspend() {
    Fibre& self = thread().fibre;
    warp_->runnable &= ~lane_bit();
    self.switch_to(choose_next());
  }

  static Fibre& run_thread();
  void enter();
  bool run_warp(int index);
  [[noreturn]] void fail_to_meet(const char* instruction) const;
  [[nodiscard]] std::string describe_deadlock() const;
  void check_wgmmas() const;

  static inline Block* running = nullptr;

  const Launch& launch_;
  Cluster& cluster_;
  int index_;
  SharedMemory& shared_;
  std::minstd_rand& random_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  Warp* warp_ = nullptr;  // the one that is running
  int lane_order_ = 0;
  int alive_;
  std::array<Meeting, 15> team_meetings_{};  // a block has 16 barriers
  Meeting meeting_;
  int spare_registers_ = 0;
  Fibre scheduler_;
};

}  // namespace qj::emulation
