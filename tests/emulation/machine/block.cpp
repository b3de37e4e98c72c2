#include "machine/block.hpp"

#include <algorithm>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <cstring>
#include <numeric>

#include "machine/faults.hpp"

namespace qj::emulation {
namespace {

namespace context = boost::context;
using gpu::kWarpSize;

/// Stacks are kept for the next block, since mapping one costs more than most threads do.
struct ReusedStacks {
  static constexpr std::size_t kBytes = 256 << 10;

  static std::vector<context::stack_context>& spare() {
    static auto& stacks = *new std::vector<context::stack_context>;  // exit handlers may still launch
    return stacks;
  }

  static context::stack_context allocate() {
    if (spare().empty()) {
      context::stack_context stack = context::protected_fixedsize_stack(kBytes).allocate();
      static std::size_t made = 0;  // staggered, or the tops of all stacks would contend for one set of the CPU's cache
      const std::size_t stagger = made++ % 16 * 256;
      stack.sp = static_cast<char*>(stack.sp) - stagger;
      stack.size -= stagger;
      return stack;
    }
    const context::stack_context stack = spare().back();
    spare().pop_back();
    return stack;
  }

  static void deallocate(const context::stack_context& stack) { spare().push_back(stack); }
};

}  // namespace

Position position;

Block::Block(const Launch& launch, int index, SharedMemory& shared, std::minstd_rand& random)
    : launch_(launch),
      index_(index),
      shared_(shared),
      random_(random),
      threads_(launch.threads),
      warps_((launch.threads + kWarpSize - 1) / kWarpSize),
      alive_(launch.threads) {
  shared_.reset();
  for (int i = 0; i < launch.threads; ++i) {
    ++warps_[i / kWarpSize].alive;
    threads_[i].registers = launch.kernel->registers;
    threads_[i].fibre = {std::allocator_arg, ReusedStacks{}, [this, i](context::fiber&& scheduler) {
                           scheduler_ = std::move(scheduler);
                           launch_.kernel->body(launch_.argument.data());
                           --warps_[i / kWarpSize].alive;
                           --alive_;
                           return std::move(scheduler_);
                         }};
  }
}

Block::~Block() {
  if (running == this) running = nullptr;
}

std::string Block::whereabouts() {
  if (running == nullptr) return "outside any kernel";
  const std::string kernel = fmt::format("kernel {}", running->launch_.kernel->name);
  if (position.thread < 0) return fmt::format("{}, by the end of block {}", kernel, position.block);
  return fmt::format("{}, block {}, thread {}", kernel, position.block, position.thread);
}

/// Returns whether any lane got further.
bool Block::run_warp(int warp) {
  const int lanes = std::min(kWarpSize, launch_.threads - warp * kWarpSize);
  for (bool ran = false;; ran = true) {
    bool moved = false;
    const auto scramble = static_cast<int>(random_() % kWarpSize);
    for (int turn = 0; turn < kWarpSize; ++turn) {
      if ((turn ^ scramble) >= lanes) continue;
      position.thread = warp * kWarpSize + (turn ^ scramble);
      Thread& next = thread();
      if (!next.fibre || (next.is_ready != nullptr && !next.is_ready(next.condition))) continue;
      next.fibre = std::move(next.fibre).resume();
      moved = true;
    }
    if (!moved) return ran;
  }
}

void Block::run_ahead() {
  running = this;
  position = {.thread = -1, .block = index_, .blocks = launch_.blocks, .shared = shared_.data()};
  std::vector<int> order(warps_.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool moved = true; moved && alive_ > 0;) {
    moved = false;
    std::ranges::shuffle(order, random_);
    for (const int warp : order) moved |= run_warp(warp);
  }
  position.thread = -1;
}

void Block::finish() {
  previous_kernels_done_ = true;
  run_ahead();
  if (alive_ > 0) fail(describe_deadlock());
  shared_.check_idle();
  check_wgmmas();
}

void Block::check_wgmmas() const {
  for (int i = 0; i < launch_.threads; ++i) {
    if (!threads_[i].wgmmas.empty()) fail(fmt::format("thread {} ended with a wgmma in flight", i));
    if (threads_[i].wgmmas_started != threads_[i - i % kWarpgroupSize].wgmmas_started)
      fail(fmt::format("thread {} did not start the same wgmmas as the rest of its warpgroup", i));
  }
}

std::string Block::describe_deadlock() const {
  const auto state = [this](int i) -> std::string {
    const Thread& waiter = threads_[i];
    if (!waiter.fibre) return "ended";
    if (waiter.waiting_on == nullptr) return fmt::format("in {}", waiter.waiting_in);
    return fmt::format("in {} at offset {}", waiter.waiting_in,
                       static_cast<const gpu::u8*>(waiter.waiting_on) - shared_.data());
  };
  std::string text = "deadlock";
  for (int first = 0, i = 1; i <= launch_.threads; ++i)
    if (i == launch_.threads || state(i) != state(first))
      text += fmt::format("\n  threads {} to {}: {}", std::exchange(first, i), i - 1, state(i - 1));
  return text + shared_.describe_barriers();
}

void Block::meet(Meeting& meeting, const char* instruction, const int& expected, void* operands, Combine combine) {
  if (meeting.present.empty()) meeting.instruction = instruction;
  if (meeting.instruction != instruction && std::strcmp(meeting.instruction, instruction) != 0)
    fail(fmt::format("it is in {} while others of its warp are in {}", instruction, meeting.instruction));
  thread().operands = operands;
  meeting.present.push_back(&thread());
  const unsigned this_time = meeting.times_held;
  wait(instruction, [&] {
    if (meeting.times_held != this_time) return true;
    if (static_cast<int>(meeting.present.size()) < expected) return false;
    if (combine != nullptr) {
      std::ranges::sort(meeting.present);
      combine(meeting.present);
    }
    meeting.present.clear();
    ++meeting.times_held;
    return true;
  });
}

void Block::meet_warp(const char* instruction, void* operands, Combine combine) {
  Warp& warp = warps_[position.thread / kWarpSize];
  meet(warp.meeting, instruction, combine != nullptr ? kWarpSize : warp.alive, operands, combine);
}

void Block::meet_block() { meet(meeting_, "sync_block", alive_, nullptr, nullptr); }

}  // namespace qj::emulation
