#include "runtime/host/thread_pool.hpp"

#include <unistd.h>

#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#include "codegen/host/isa.hpp"

namespace qj::host {
namespace {

/// Waking a thread takes tens of microseconds, so helpers stay awake over the gaps between a model's matmuls.
constexpr std::chrono::microseconds kSpinTime{200};

/// Whether `is_done` came true within kSpinTime.
template <class Condition>
bool spin_until(Condition is_done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!is_done()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // unlike yield, it takes some time
#endif
  }
  return true;
}

}  // namespace

/// One process's helpers, and the job that they are on.
class ThreadPool::Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    unclaimed_ = kDismissed;
    unclaimed_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  void hire() {
    helpers_.emplace_back([this] { help(); });
  }

  [[nodiscard]] bool is_in_this_process() const { return process_ == getpid(); }

  /// False if it is on another job.
  bool try_run(int slices, const void* job, Call call) {
    if (is_busy_.exchange(true, std::memory_order_acquire)) return false;
    slices_ = slices;
    job_ = job;
    call_ = call;
    unfinished_.store(slices, std::memory_order_relaxed);
    unclaimed_ = slices;
    unclaimed_.notify_all();
    take_slices();
    if (!spin_until([&] { return unfinished_ == 0; }))
      for (int left = unfinished_; left != 0; left = unfinished_) unfinished_.wait(left);
    is_busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  static constexpr int kDismissed = -1;

  void help() {
    while (unclaimed_ != kDismissed) {
      take_slices();
      if (!spin_until([&] { return unclaimed_ != 0; })) unclaimed_.wait(0);
    }
  }

  // The job is read only after a slice of it is claimed, and cannot end before that slice does.
  void take_slices() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(job_, slices_ - left);
      if (--unfinished_ == 0) unfinished_.notify_one();
    }
  }

  pid_t process_ = getpid();
  std::vector<std::thread> helpers_;
  std::atomic<bool> is_busy_ = false;
  alignas(kCacheLine) std::atomic<int> unclaimed_ = 0;
  int slices_ = 0;
  const void* job_ = nullptr;
  Call call_ = nullptr;
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
};

// A parent's team is never touched: its threads cannot be joined, and the fork may have caught it in any state.
ThreadPool::~ThreadPool() {
  if (const Team* team = team_; team && team->is_in_this_process()) delete team;
}

void ThreadPool::start() {
  Team* current = team_;
  if (threads_ == 1 || (current && current->is_in_this_process())) return;
  auto team = std::make_unique<Team>();
  for (int helper = 1; helper < threads_; ++helper) team->hire();
  Team* hired = team.release();
  if (!team_.compare_exchange_strong(current, hired)) delete hired;
}

void ThreadPool::run(int slices, const void* job, Call call) const {
  Team* team = team_;
  if (slices > 1 && team && team->try_run(slices, job, call)) return;
  for (int slice = 0; slice < slices; ++slice) call(job, slice);
}

}  // namespace qj::host
