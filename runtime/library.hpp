// What every device and toolchain shares: the settings, the log, and the way from a recipe to its binary.
#pragma once

#include <quantjit/quantjit.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/log.hpp"
#include "runtime/recipe.hpp"
#include "runtime/settings.hpp"

namespace qj {

namespace cache {
class Cache;
}
class Builder;

/// 32 hexadecimal digits that change with the text, for a Recipe's context.
std::string digest(std::string_view text);

/// Counts distinct recipes.
struct Tally {
  std::size_t compiled = 0;
  std::size_t cached = 0;
  std::size_t missing = 0;
};

/// Held by shared_ptr, and safe from any thread.
class Library {
 public:
  /// Whether a cached binary, whose checksum is right, can be used here.
  using Accept = std::function<bool(const std::string& binary)>;

  /// Reads the environment. Throws std::invalid_argument if one of the options' settings is invalid.
  explicit Library(const qj_library_options& options = {});
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const Log& log() const { return *log_; }
  [[nodiscard]] cache::Cache& cache() const { return *cache_; }

  /// Whether the host program needs the CPU's threads for itself, so that GPUs give them no share of their work.
  [[nodiscard]] bool is_pool_busy() const { return is_pool_busy_; }
  void mark_pool_busy(bool busy) { is_pool_busy_ = busy; }

  /// Each recipe's binary, from the cache or else by compiling in parallel. Equal recipes are compiled once.
  /// A recipe that names no compiler takes the newest entry that passes `accept`, which runs on many threads at once.
  [[nodiscard]] std::vector<std::string> build(std::span<const Recipe> recipes, const Accept& accept = {}) const;
  /// Leaves every binary on disk, or throws. With `check_only`, it only counts.
  [[nodiscard]] Tally prewarm(std::span<const Recipe> recipes, bool check_only) const;

 private:
  Settings settings_;
  std::unique_ptr<Log> log_;
  std::unique_ptr<cache::Cache> cache_;
  std::unique_ptr<Builder> builder_;
  std::atomic<bool> is_pool_busy_ = false;
};

}  // namespace qj
