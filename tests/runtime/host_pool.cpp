// The thread pool: every slice runs once, whoever calls, and whether or not its helpers exist.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <latch>
#include <thread>
#include <vector>

#include "runtime/host/thread_pool.hpp"
#include "support/catch.hpp"

namespace qj::host {
namespace {

bool runs_each_slice_once(const ThreadPool& pool, int slices) {
  std::vector<int> runs(slices);
  pool.run(slices, [&](int slice) { ++runs[slice]; });
  return std::ranges::count(runs, 1) == slices;
}

/// Returns only if all the pool's threads are in the job at once.
void meet(const ThreadPool& pool) {
  std::latch all(pool.threads());
  pool.run(pool.threads(), [&](int) { all.arrive_and_wait(); });
}

}  // namespace

TEST_CASE("A pool runs each slice once, started or not, awake or asleep", "[host][pool]") {
  ThreadPool pool(4);
  CHECK(runs_each_slice_once(pool, 9));
  pool.start();
  pool.start();
  for (const int slices : {0, 1, 2, 5, 1000}) {
    CHECK(runs_each_slice_once(pool, slices));
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
    meet(pool);
  }
}

TEST_CASE("Many callers share one pool", "[host][pool]") {
  ThreadPool pool(3);
  std::atomic<int> failures = 0;
  std::vector<std::jthread> callers(6);
  for (std::jthread& caller : callers)
    caller = std::jthread([&] {
      pool.start();
      for (int job = 0; job < 3000; ++job) failures += !runs_each_slice_once(pool, 1 + job % 11);
    });
  callers.clear();
  CHECK(failures == 0);
}

TEST_CASE("A child forked in the middle of a job uses, restarts and destroys the pool", "[host][pool]") {
  const bool restarts = GENERATE(false, true);
  auto pool = std::make_unique<ThreadPool>(3);
  pool->start();
  std::latch inside(pool->threads());
  std::latch forked(1);
  std::jthread caller([&] {
    pool->run(10, [&](int slice) {
      if (slice < pool->threads()) inside.count_down();
      forked.wait();
    });
  });
  inside.wait();

  const pid_t child = fork();
  if (child == 0) {
    alarm(60);  // a hang becomes a failure
    const bool works = runs_each_slice_once(*pool, 20);
    if (restarts) {
      pool->start();
      meet(*pool);
    }
    pool.reset();
    _exit(works ? 0 : 1);
  }
  forked.count_down();
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}

}  // namespace qj::host
