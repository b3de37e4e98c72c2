// From recipes to binaries: looks in the cache, and compiles the rest in parallel, about once across all processes.
#pragma once

#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "cache/cache.hpp"
#include "runtime/library.hpp"

namespace qj {

/// Library::build and Library::prewarm say what these do.
class Builder {
 public:
  Builder(const Settings& settings, const Log& log, cache::Cache& cache)
      : settings_(settings), log_(log), cache_(cache) {}

  std::vector<std::string> build(std::span<const Recipe> recipes, const Library::Accept& accept);
  Tally prewarm(std::span<const Recipe> recipes, bool check_only);

 private:
  struct Job;
  struct Batch;
  enum class Keep : std::uint8_t { on_disk, anywhere };

  void dump(const Batch& batch) const;
  void look_up(Batch& batch, const Library::Accept& accept) const;
  void make_missing(Batch& batch, Keep keep);
  /// False if another is making it and `wait` is not set.
  bool make(Job& job, Keep keep, bool wait);
  void compile(Job& job, Keep keep);

  const Settings& settings_;
  const Log& log_;
  cache::Cache& cache_;
  std::mutex unsaved_mutex_;
  std::map<std::string, std::string> unsaved_;  // binaries that the cache could not take, by file name
};

}  // namespace qj
