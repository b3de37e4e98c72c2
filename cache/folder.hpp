// One folder of entries: whether it can be trusted, what it holds, and making room in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cache/entry.hpp"

namespace qj::cache {

/// Entries are executable code, so they come only from files and folders that no other user but root can change.
/// Returns why this one fails that test, or nothing if it passes or does not exist.
std::optional<std::string> distrust(const std::filesystem::path& folder);

struct Reading {
  enum class Fault : std::uint8_t { none, absent, denied, untrusted, damaged };

  Fault fault = Fault::none;
  std::string reason{};
  Entry entry{};
};

struct ReadOptions {
  bool trust_anyone = false;
  bool mark_used = false;
};

/// Any error but a lack of permission makes a file absent: a network file system may list one that it cannot open.
Reading read_entry(const std::filesystem::path& path, ReadOptions options);

/// The files that are named as entries, in order of name. Empty if the folder cannot be read.
std::vector<std::filesystem::path> entry_paths(const std::filesystem::path& folder);

struct Usage {
  std::size_t entries = 0;
  std::uint64_t bytes = 0;
};

struct Eviction {
  Usage removed;
  Usage kept;
};

/// If the entries take more than `limit`, removes the least recently used until at most `keep` bytes are left.
/// Also removes what killed writers left behind, and never anything else.
Eviction evict(const std::filesystem::path& folder, std::uint64_t limit, std::uint64_t keep);

}  // namespace qj::cache
