// Bytes by key on disk: atomic, checked, bounded, and shared between processes.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cache/claim.hpp"
#include "cache/entry.hpp"

namespace qj::cache {

struct Options {
  std::filesystem::path folder{};               // the writable one; empty if there is none
  std::vector<std::filesystem::path> search{};  // read ahead of it, and never changed
  bool trust_anyone = false;
  std::uint64_t max_bytes = UINT64_MAX;
  /// Hears of each entry or folder that is passed over, from any thread. Reports of one cause share a topic.
  std::function<void(std::string_view message, std::string_view topic)> warn = [](auto, auto) {};
};

/// Safe from any thread. Reading never throws for a fault on disk: it misses.
class Cache {
 public:
  explicit Cache(Options options) : options_(std::move(options)) {}

  [[nodiscard]] const Options& options() const { return options_; }
  /// The bytes that eviction leaves: a little under the cap, so that the next stores need none.
  [[nodiscard]] std::uint64_t capacity() const;
  /// In the order in which they are searched.
  [[nodiscard]] std::vector<std::filesystem::path> folders() const;
  /// Why one of them is passed over, if it is. The writable folder need not exist yet.
  [[nodiscard]] std::optional<std::string> objection(const std::filesystem::path& folder) const;
  /// Warns of the others.
  [[nodiscard]] std::vector<std::filesystem::path> usable_folders() const;

  [[nodiscard]] std::optional<Entry> find(std::string_view key, std::string_view compiler) const;
  /// Every compiler's entries for these keys, newest first.
  [[nodiscard]] std::vector<Entry> find_all(const std::set<std::string>& keys) const;

  /// Null while another is making that entry.
  [[nodiscard]] std::unique_ptr<Claim> try_claim(std::string_view key, std::string_view compiler) const;

  /// Makes the writable folder. Throws std::system_error, naming the cause, if entries cannot be stored.
  void require_writable() const;
  /// Throws std::system_error, and leaves nothing behind, if it fails.
  void store(const Entry& entry);

 private:
  [[nodiscard]] std::optional<Entry> read(const std::filesystem::path& folder, const std::filesystem::path& name) const;

  Options options_;
  std::atomic<std::int64_t> allowance_ = 0;  // bytes that may be stored before the folder is measured again
};

}  // namespace qj::cache
