// The right to make one entry, so that processes and threads which all lack it make it about once.
// It only saves work: entries are published atomically, with or without a claim.
#pragma once

#include <chrono>
#include <filesystem>
#include <memory>
#include <optional>
#include <thread>

#include "platform/file_lock.hpp"

namespace qj::cache {

/// The system releases a killed holder's lock. A live holder touches its lock file, so a suspended one shows too.
class Claim {
 public:
  static constexpr std::chrono::seconds kHeartbeat{1};
  /// A lock that has missed this many heartbeats is taken from its holder.
  static constexpr std::chrono::seconds kSilence = 5 * kHeartbeat;

  /// Null while a live holder has it. Throws std::system_error if no lock can be made there.
  static std::unique_ptr<Claim> try_take(const std::filesystem::path& lock);

  /// Excludes nobody: for places where no lock can be made.
  Claim() = default;
  explicit Claim(platform::FileLock lock);

 private:
  std::optional<platform::FileLock> lock_;
  std::jthread heartbeat_;
};

}  // namespace qj::cache
