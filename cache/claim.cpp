#include "cache/claim.hpp"

#include <condition_variable>
#include <mutex>
#include <system_error>

namespace qj::cache {
namespace {

namespace fs = std::filesystem;

/// Returns whether it removed the lock. A time far in the future, from a wrong clock, is no sign of life either.
bool remove_if_silent(const fs::path& lock) {
  std::error_code error;
  const fs::file_time_type beat = fs::last_write_time(lock, error);
  return !error && abs(fs::file_time_type::clock::now() - beat) > Claim::kSilence && fs::remove(lock);
}

void beat_until_stopped(const std::stop_token& stop, const platform::File& file) {
  std::mutex mutex;
  std::unique_lock held(mutex);
  std::condition_variable_any woken;
  while (!woken.wait_for(held, stop, Claim::kHeartbeat, [&] { return stop.stop_requested(); })) file.touch();
}

}  // namespace

std::unique_ptr<Claim> Claim::try_take(const fs::path& lock) {
  if (auto held = platform::FileLock::try_lock(lock)) return std::make_unique<Claim>(std::move(*held));
  if (!remove_if_silent(lock)) return nullptr;
  auto held = platform::FileLock::try_lock(lock);
  return held ? std::make_unique<Claim>(std::move(*held)) : nullptr;
}

Claim::Claim(platform::FileLock lock) {
  const platform::File& file = lock_.emplace(std::move(lock)).file();
  file.touch();
  heartbeat_ = std::jthread(beat_until_stopped, std::cref(file));
}

}  // namespace qj::cache
