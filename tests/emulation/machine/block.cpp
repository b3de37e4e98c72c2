#include "machine/block.hpp"

#include <algorithm>
#include <numeric>

#include "machine/faults.hpp"

namespace qj::emulation {

using gpu::kWarpSize;

Position position;

Block::Block(const Launch& launch, Cluster& cluster, int index, SharedMemory& shared, std::minstd_rand& random)
    : launch_(launch),
      cluster_(cluster),
      index_(index),
      shared_(shared),
      random_(random),
      threads_(launch.threads),
      warps_((launch.threads + kWarpSize - 1) / kWarpSize),
      alive_(launch.threads) {
  shared_.reset();
  for (int i = 0; i < launch.threads; ++i) {
    Warp& warp = warps_[i / kWarpSize];
    warp.runnable = warp.alive |= 1U << i % kWarpSize;
    threads_[i].registers = launch.kernel->registers;
    threads_[i].fibre.start(run_thread);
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

Fibre& Block::run_thread() {
  Block& block = current();
  block.launch_.kernel->body(block.launch_.argument.data());
  --block.alive_;
  block.warp_->alive &= ~lane_bit();
  block.warp_->runnable &= ~lane_bit();
  block.end_meeting();
  return block.choose_next();
}

/// Returns whether any lane got further. The lanes hand over to one another until none can.
bool Block::run_warp(int index) {
  Warp& warp = *(warp_ = &warps_[index]);
  for (bool ran = false;; ran = true) {
    for (gpu::u32 unasked = warp.waiting; unasked != 0; unasked &= unasked - 1) {
      position.thread = index * kWarpSize + std::countr_zero(unasked);
      if (thread().is_ready(thread().condition)) warp.waiting ^= lane_bit(), warp.runnable |= lane_bit();
    }
    if (warp.runnable == 0) return ran;
    position.thread = index * kWarpSize;
    lane_order_ = static_cast<int>(random_());
    scheduler_.switch_to(choose_next());
  }
}

void Block::enter() {
  running = this;
  position = {.thread = -1, .block = index_, .blocks = launch_.blocks, .shared = shared_.data()};
}

bool Block::run_ahead() {
  enter();
  std::vector<int> order(warps_.size());
  std::iota(order.begin(), order.end(), 0);
  for (bool ran = false;; ran = true) {
    bool moved = false;
    std::ranges::shuffle(order, random_);
    for (const int warp : order) moved |= run_warp(warp);
    if (!moved) return ran;
  }
}

void Block::check_ended() {
  enter();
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
    const Warp& warp = warps_[i / kWarpSize];
    if ((warp.alive >> i % kWarpSize & 1) == 0) return "ended";
    if ((warp.met >> i % kWarpSize & 1) != 0) return fmt::format("in {}", warp.instruction);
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

void Block::fail_to_meet(const char* instruction) const {
  fail(fmt::format("it is in {} while others of its warp are in {}", instruction, warp_->instruction));
}

}  // namespace qj::emulation
