// Looking over a whole cache, pruning it, and carrying it to another machine. docs/cache.md gives the archive format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "cache/cache.hpp"
#include "cache/folder.hpp"

namespace qj::cache {

struct Listed {
  std::filesystem::path path;
  std::uint64_t bytes;
  std::int64_t used;  // seconds since 1970
  Reading reading;    // without the entry's bytes
};

/// Checks every entry, and changes nothing. By target and name; a folder that is passed over is listed as one fault.
std::vector<Listed> list(const Cache& cache);

/// Removes the writable folder's damaged entries, then the least recently used until at most `keep_bytes` are left.
Eviction prune(const Cache& cache, std::uint64_t keep_bytes);

/// Writes every usable entry to one file.
Usage export_archive(const Cache& cache, const std::filesystem::path& archive);
/// Checks the whole archive before it stores anything. Throws std::invalid_argument if it is foreign or damaged.
Usage import_archive(Cache& cache, const std::filesystem::path& archive);

}  // namespace qj::cache
