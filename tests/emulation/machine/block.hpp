// One block of threads, each a fibre, and the order in which they run.
//
// A warp runs as far ahead of the others as it can, and so does a lane within its warp. That is the order that shows
// missing synchronization soonest.
#pragma once

#include <array>
#include <boost/context/fiber.hpp>
#include <random>
#include <span>
#include <string>
#include <vector>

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
};

struct Thread {
  boost::context::fiber fibre;  // empty once it has ended

  // While it waits.
  const char* waiting_in = nullptr;
  const void* waiting_on = nullptr;
  bool (*is_ready)(const void* condition) = nullptr;
  const void* condition = nullptr;
  void* operands = nullptr;  // of the instruction at which it meets other threads

  int registers = 0;
  SharedMemory::SmallCopies small_copies;
  std::vector<Wgmma> wgmmas;  // those not yet awaited
  int wgmmas_started = 0;
  int groups_committed = 0;
};

class Block {
 public:
  /// Carries out an instruction for all the lanes of a warp, which are in order.
  using Combine = void (*)(std::span<Thread* const> threads);

  Block(const Launch& launch, int index, SharedMemory& shared, std::minstd_rand& random);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Runs until every thread has ended or is held up by the previous kernel.
  void run_ahead();
  /// Runs to the end, now that the previous kernels are done.
  void finish();

  static Block& current() { return *running; }
  /// "kernel decode, block 3, thread 64"
  static std::string whereabouts();

  // The rest is for the instructions, which run on a thread's fibre.
  [[nodiscard]] const Launch& launch() const { return launch_; }
  [[nodiscard]] SharedMemory& shared() const { return shared_; }
  [[nodiscard]] Thread& thread() { return threads_[position.thread]; }
  [[nodiscard]] bool previous_kernels_done() const { return previous_kernels_done_; }
  /// Those that threads have given up and none has taken.
  [[nodiscard]] int& spare_registers() { return spare_registers_; }

  /// Lets other threads run until `condition()`. `instruction` and `on`, in shared memory, are for a deadlock's
  /// message.
  template <class Condition>
  void wait(const char* instruction, const Condition& condition, const void* on = nullptr) {
    if (condition()) return;
    Thread& self = thread();
    self.waiting_in = instruction;
    self.waiting_on = on;
    self.is_ready = [](const void* erased) { return (*static_cast<const Condition*>(erased))(); };
    self.condition = &condition;
    scheduler_ = std::move(scheduler_).resume();
  }

  /// With `combine`, all 32 lanes must come. Without, those that have not ended.
  void meet_warp(const char* instruction, void* operands, Combine combine);
  void meet_block();

 private:
  struct Meeting {
    const char* instruction = nullptr;
    std::vector<Thread*> present;
    unsigned times_held = 0;
  };

  struct Warp {
    Meeting meeting;
    int alive = 0;
  };

  void meet(Meeting& meeting, const char* instruction, const int& expected, void* operands, Combine combine);
  bool run_warp(int warp);
  [[nodiscard]] std::string describe_deadlock() const;
  void check_wgmmas() const;

  static inline Block* running = nullptr;

  const Launch& launch_;
  int index_;
  SharedMemory& shared_;
  std::minstd_rand& random_;
  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  Meeting meeting_;
  int alive_;
  int spare_registers_ = 0;
  bool previous_kernels_done_ = false;
  boost::context::fiber scheduler_;  // while a thread runs
};

/// The operands that a thread brought to a meeting.
template <class Operands>
Operands& operands_of(const Thread* thread) {
  return *static_cast<Operands*>(thread->operands);
}

}  // namespace qj::emulation
