#include "cache/maintenance.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "platform/file.hpp"

namespace qj::cache {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kArchiveMagic = "quantjit-archive ";
constexpr std::string_view kArchiveVersion = "1";

std::string trailer(std::size_t entries) { return fmt::format("end {}\n", entries); }

template <class Visit>
void for_each_entry(const fs::path& archive, std::string_view text, Visit visit) {
  const auto fault = [&](std::string_view what) {
    return std::invalid_argument(fmt::format("{} {}", archive.native(), what));
  };
  if (!text.starts_with(kArchiveMagic)) throw fault("is not a quantjit cache archive");
  text.remove_prefix(kArchiveMagic.size());
  if (take_line(text) != kArchiveVersion) throw fault("is cut off, or is an archive of another version of quantjit");
  for (std::size_t count = 0; text != trailer(count); ++count) {
    const std::int64_t size = to_number(take_line(text)).value_or(-1);
    if (size < 0 || size > std::ssize(text)) throw fault(fmt::format("is cut off or damaged after {} entries", count));
    const std::optional<Entry> entry =
        std::cmp_less_equal(size, kMaxEntryBytes) ? decode(text.substr(0, size)) : std::nullopt;
    if (!entry) throw fault(fmt::format("is damaged in entry {}", count + 1));
    visit(*entry, size);
    text.remove_prefix(size);
  }
}

}  // namespace

std::vector<Listed> list(const Cache& cache) {
  std::vector<Listed> listed;
  for (const fs::path& folder : cache.folders()) {
    if (const auto reason = cache.objection(folder)) {
      listed.push_back({folder, 0, 0, {Reading::Fault::denied, *reason}});
      continue;
    }
    for (const fs::path& path : entry_paths(folder)) {
      Reading reading = read_entry(path, {.trust_anyone = cache.options().trust_anyone});
      std::string().swap(reading.entry.bytes);
      if (struct stat status{}; stat(path.c_str(), &status) == 0)
        listed.push_back({path, static_cast<std::uint64_t>(status.st_size), status.st_mtime, std::move(reading)});
    }
  }
  std::ranges::stable_sort(
      listed, {}, [](const Listed& file) { return std::tie(file.reading.entry.target, file.reading.entry.name); });
  return listed;
}

Eviction prune(const Cache& cache, std::uint64_t keep_bytes) {
  const fs::path& folder = cache.options().folder;
  if (!fs::exists(folder)) return {};
  cache.require_writable();
  Usage damaged;
  for (const Listed& file : list(Cache({.folder = folder, .trust_anyone = true}))) {
    if (file.reading.fault != Reading::Fault::damaged || !fs::remove(file.path)) continue;
    ++damaged.entries;
    damaged.bytes += file.bytes;
  }
  Eviction result = evict(folder, keep_bytes, keep_bytes);
  result.removed.entries += damaged.entries;
  result.removed.bytes += damaged.bytes;
  return result;
}

Usage export_archive(const Cache& cache, const fs::path& archive) {
  platform::AtomicFile file(archive);
  file.write(fmt::format("{}{}\n", kArchiveMagic, kArchiveVersion));
  Usage usage;
  std::set<fs::path> written;
  for (const fs::path& folder : cache.usable_folders()) {
    for (const fs::path& path : entry_paths(folder)) {
      const Reading reading = read_entry(path, {.trust_anyone = cache.options().trust_anyone});
      if (reading.fault != Reading::Fault::none) {
        cache.options().warn(fmt::format("not exporting {}, which {}", path.native(), reading.reason), {});
      } else if (written.insert(path.filename()).second) {
        const std::string text = encode(reading.entry);
        file.write(fmt::format("{}\n", text.size()) + text);
        ++usage.entries;
        usage.bytes += text.size();
      }
    }
  }
  file.write(trailer(usage.entries));
  file.publish();
  return usage;
}

Usage import_archive(Cache& cache, const fs::path& archive) {
  const platform::MappedFile file(archive);
  Usage usage;
  for_each_entry(archive, file.bytes(), [&](const Entry&, std::uint64_t bytes) {
    ++usage.entries;
    usage.bytes += bytes;
  });
  if (usage.bytes > cache.capacity())
    throw std::invalid_argument(fmt::format("{} holds {} bytes, and QUANTJIT_CACHE_SIZE leaves room for {}",
                                            archive.native(), usage.bytes, cache.capacity()));
  for_each_entry(archive, file.bytes(), [&](const Entry& entry, std::uint64_t) { cache.store(entry); });
  return usage;
}

}  // namespace qj::cache
