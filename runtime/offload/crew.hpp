// The threads of one call, which wait for each other and give up together.
#pragma once

#include <atomic>
#include <exception>
#include <stdexcept>
#include <thread>

#include "runtime/cuda/gpu.hpp"
#include "runtime/host/thread_pool.hpp"

namespace qj::offload {

class Crew {
 public:
  /// Waits are of microseconds, which is less than waking a thread takes. So members spin, unless the program needs
  /// their processors.
  explicit Crew(bool sleeps) : sleeps_(sleeps) {}

  [[nodiscard]] bool sleeps() const { return sleeps_; }

  /// Calls `work(member)` for each member, in the GPU's context, and throws what the first to fail threw. The pool may
  /// run them one after another, so a member waits only for work that another has begun.
  template <class Work>
  void run(const cuda::Gpu& gpu, const host::ThreadPool& pool, int members, const Work& work) {
    pool.run(members, [&](int member) {
      try {
        const cuda::ContextScope scope = gpu.enter();
        const cuda::BesideCapture beside_capture;
        work(member);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
        announce();
      }
    });
    if (failure_) std::rethrow_exception(failure_);
  }

  /// Whoever meets the condition must announce it.
  template <class Condition>
  void await(const Condition& is_met) const {
    for (unsigned heard = announcements_; !is_met(); heard = announcements_) {
      if (has_failed_) throw std::runtime_error("another thread has failed");
      sleeps_ ? announcements_.wait(heard) : std::this_thread::yield();
    }
  }

  void announce() {
    if (!sleeps_) return;
    ++announcements_;
    announcements_.notify_all();
  }

 private:
  bool sleeps_;
  std::atomic<unsigned> announcements_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace qj::offload
