#include "cache/cache.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "cache/folder.hpp"
#include "platform/file.hpp"

namespace qj::cache {
namespace {

namespace fs = std::filesystem;

/// Eviction frees this share of the cap, and a process measures the folder again once it has stored as much. So scans
/// are rare, and each process can take the folder past its cap by at most this share.
constexpr std::uint64_t kSlackDivisor = 16;

/// Asking about "." makes it an error for the path to be a plain file.
std::error_code check_access(const fs::path& folder, int mode) {
  return {faccessat(AT_FDCWD, (folder / ".").c_str(), mode, AT_EACCESS) == 0 ? 0 : errno, std::generic_category()};
}

}  // namespace

std::uint64_t Cache::capacity() const { return options_.max_bytes - options_.max_bytes / kSlackDivisor; }

std::vector<fs::path> Cache::folders() const {
  std::vector<fs::path> all = options_.search;
  if (!options_.folder.empty() && std::ranges::count(all, options_.folder) == 0) all.push_back(options_.folder);
  return all;
}

std::optional<std::string> Cache::objection(const fs::path& folder) const {
  if (const std::error_code error = check_access(folder, R_OK))
    if (folder != options_.folder || error == std::errc::permission_denied) return "cannot be read: " + error.message();
  return options_.trust_anyone ? std::nullopt : distrust(folder);
}

std::vector<fs::path> Cache::usable_folders() const {
  std::vector<fs::path> usable;
  for (fs::path& folder : folders()) {
    if (const auto reason = objection(folder))
      options_.warn(fmt::format("not using the cache folder {}, which {}", folder.native(), *reason), folder.native());
    else
      usable.push_back(std::move(folder));
  }
  return usable;
}

std::optional<Entry> Cache::read(const fs::path& folder, const fs::path& name) const {
  const fs::path path = folder / name;
  Reading reading = read_entry(path, {.trust_anyone = options_.trust_anyone, .mark_used = folder == options_.folder});
  if (reading.fault == Reading::Fault::none) return std::move(reading.entry);
  if (reading.fault != Reading::Fault::absent)
    options_.warn(fmt::format("not using the cache entry {}, which {}", path.native(), reading.reason),
                  folder.native() + reading.reason);
  return std::nullopt;
}

std::optional<Entry> Cache::find(std::string_view key, std::string_view compiler) const {
  const fs::path name = file_name(key, compiler);
  for (const fs::path& folder : usable_folders())
    if (auto entry = read(folder, name)) return entry;
  return std::nullopt;
}

std::vector<Entry> Cache::find_all(const std::set<std::string>& keys) const {
  std::vector<Entry> entries;
  if (keys.empty()) return entries;
  for (const fs::path& folder : usable_folders())
    for (const fs::path& path : entry_paths(folder))
      if (const fs::path name = path.filename(); keys.contains(name.native().substr(0, kDigestDigits)))
        if (auto entry = read(folder, name)) entries.push_back(std::move(*entry));
  std::ranges::stable_sort(entries, std::greater{}, &Entry::created);
  return entries;
}

std::unique_ptr<Claim> Cache::try_claim(std::string_view key, std::string_view compiler) const {
  try {
    require_writable();
    return Claim::try_take(options_.folder / file_name(key, compiler).append(kLockMark));
  } catch (const std::system_error&) {
    return std::make_unique<Claim>();
  }
}

void Cache::require_writable() const {
  const fs::path& folder = options_.folder;
  if (folder.empty())
    throw std::system_error(ENOENT, std::generic_category(), "no home folder for the cache; set QUANTJIT_CACHE_DIR");
  platform::make_folders(folder);
  const std::string action = "cannot write to the cache folder " + folder.string();
  if (const std::error_code error = check_access(folder, W_OK)) throw std::system_error(error, action);
  if (const auto reason = objection(folder))
    throw std::system_error(EPERM, std::generic_category(), fmt::format("{}, which {}", action, *reason));
}

void Cache::store(const Entry& entry) {
  require_writable();
  const std::string text = encode(entry);
  // Storing it would evict everything else, and then the entry itself.
  if (text.size() > capacity())
    throw std::system_error(EFBIG, std::generic_category(),
                            fmt::format("QUANTJIT_CACHE_SIZE leaves no room for an entry of {} bytes", text.size()));
  platform::write_file(options_.folder / file_name(entry.key, entry.compiler), text,
                       platform::AtomicFile::Role::executable);

  if (allowance_.fetch_sub(std::ssize(text)) >= std::ssize(text)) return;
  const std::uint64_t used = evict(options_.folder, options_.max_bytes, capacity()).kept.bytes;
  allowance_ = static_cast<std::int64_t>(options_.max_bytes - std::clamp(used, capacity(), options_.max_bytes));
}

}  // namespace qj::cache
