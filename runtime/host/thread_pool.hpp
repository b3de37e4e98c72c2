// Threads that help a caller through the slices of one job.
#pragma once

#include <atomic>

namespace qj::host {

/// The caller takes slices too, and waits only for those that others have begun. So a job finishes whether the helpers
/// are asleep, busy with another caller's job, not yet started, or left behind by a fork.
class ThreadPool {
 public:
  /// `threads` counts the caller.
  explicit ThreadPool(int threads) : threads_(threads) {}
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  [[nodiscard]] int threads() const { return threads_; }
  /// Starts the helpers, unless this process has them.
  void start();

  /// Calls `job(slice)`, which must not throw, for each slice in [0, slices). Never allocates.
  template <class Job>
  void run(int slices, const Job& job) const {
    run(slices, &job, [](const void* erased, int slice) { (*static_cast<const Job*>(erased))(slice); });
  }

 private:
  class Team;
  using Call = void (*)(const void* job, int slice);

  void run(int slices, const void* job, Call call) const;

  int threads_;
  std::atomic<Team*> team_ = nullptr;
};

}  // namespace qj::host
