#include "cache/folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>

#include "platform/file.hpp"

namespace qj::cache {
namespace {

namespace fs = std::filesystem;

/// No live writer leaves its lock or temporary file untouched for this long.
constexpr std::chrono::hours kAbandonedAfter{1};

/// Permission bits do not make another user's file read-only, because its owner can change them. A mount does.
std::optional<std::string> distrust(const fs::path& path, const struct stat& status) {
  // A umask of 002 opens new folders to the user's own group. That is harmless, as each file is checked as well.
  const bool group_may_write = S_ISDIR(status.st_mode) && status.st_gid == getegid();
  const bool foreign = status.st_uid != geteuid() && status.st_uid != 0;
  if (!foreign && (status.st_mode & (group_may_write ? S_IWOTH : S_IWOTH | S_IWGRP)) == 0) return std::nullopt;
  if (struct statvfs mount{}; statvfs(path.c_str(), &mount) == 0 && (mount.f_flag & ST_RDONLY) != 0)
    return std::nullopt;
  return fmt::format("{} (set QUANTJIT_CACHE_TRUST=1 if you trust everyone who can write there)",
                     foreign ? fmt::format("belongs to user {}", status.st_uid) : "other users can write");
}

std::vector<fs::path> children(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator at(folder, error), end; !error && at != end; at.increment(error))
    paths.push_back(at->path());
  return paths;
}

}  // namespace

std::optional<std::string> distrust(const fs::path& folder) {
  struct stat status{};
  return stat(folder.c_str(), &status) == 0 ? distrust(folder, status) : std::nullopt;
}

Reading read_entry(const fs::path& path, ReadOptions options) {
  using enum Reading::Fault;
  try {
    const platform::File file(path, O_RDONLY);
    if (!options.trust_anyone)
      if (const auto reason = distrust(path, file.status())) return {untrusted, *reason};
    std::optional<Entry> entry = file.size() <= kMaxEntryBytes ? decode(file.read(kMaxEntryBytes)) : std::nullopt;
    if (!entry || file_name(entry->key, entry->compiler) != path.filename()) return {damaged, "is damaged"};
    if (options.mark_used) file.touch();
    return {.entry = std::move(*entry)};
  } catch (const std::system_error& error) {
    return {error.code() == std::errc::permission_denied ? denied : absent,
            "cannot be read: " + error.code().message()};
  }
}

std::vector<fs::path> entry_paths(const fs::path& folder) {
  std::vector<fs::path> paths = children(folder);
  std::erase_if(paths, [](const fs::path& path) { return kind_of(path.filename().native()) != FileKind::entry; });
  std::ranges::sort(paths, {}, &fs::path::native);
  return paths;
}

Eviction evict(const fs::path& folder, std::uint64_t limit, std::uint64_t keep) {
  struct Candidate {
    std::chrono::nanoseconds used;
    std::uint64_t bytes;
    fs::path path;
  };
  std::vector<Candidate> candidates;
  Eviction result;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  for (fs::path& path : children(folder)) {
    const FileKind kind = kind_of(path.filename().native());
    struct stat status{};
    if (kind == FileKind::foreign || lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const auto used = std::chrono::seconds(status.st_mtim.tv_sec) + std::chrono::nanoseconds(status.st_mtim.tv_nsec);
    if (kind == FileKind::entry) {
      candidates.push_back({used, static_cast<std::uint64_t>(status.st_size), std::move(path)});
      result.kept.bytes += status.st_size;
    } else if (now - used > kAbandonedAfter) {
      unlink(path.c_str());
    }
  }

  if (result.kept.bytes > limit) {
    std::ranges::sort(candidates, {}, &Candidate::used);
    for (const Candidate& oldest : candidates) {
      if (result.kept.bytes <= keep) break;
      if (unlink(oldest.path.c_str()) != 0 && errno != ENOENT) continue;
      ++result.removed.entries;
      result.removed.bytes += oldest.bytes;
      result.kept.bytes -= oldest.bytes;
    }
  }
  result.kept.entries = candidates.size() - result.removed.entries;
  return result;
}

}  // namespace qj::cache
