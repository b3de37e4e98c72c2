// One cached value, and how it is named and written on disk. docs/cache.md gives the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace qj::cache {

inline constexpr std::size_t kDigestDigits = 32;
/// Far above any kernel. A longer file is damaged, and is not read.
inline constexpr std::size_t kMaxEntryBytes = std::size_t{256} << 20;

/// A 128-bit hash in hexadecimal. Moving text from one part to the next changes it.
std::string digest(std::initializer_list<std::string_view> parts);

/// A key has at most one entry for each compiler. All but `bytes` are single lines.
struct Entry {
  std::string key;  // a digest
  std::string compiler;
  std::string target;  // this and the name are for people
  std::string name;
  std::int64_t created = 0;  // nanoseconds since 1970
  std::string bytes;
};

std::string encode(const Entry& entry);
/// Empty if the text is damaged in any way.
std::optional<Entry> decode(std::string_view text);

/// Begins with the key.
std::string file_name(std::string_view key, std::string_view compiler);
/// What a lock's name adds to its entry's.
inline constexpr std::string_view kLockMark = ".lock";

enum class FileKind : std::uint8_t { entry, lock, temporary, foreign };
FileKind kind_of(std::string_view file_name);

/// Removes the first line from `text` and returns it. Empty, as `text` then is, if the line does not end.
std::string_view take_line(std::string_view& text);
/// Empty unless all of `text` is a decimal number.
std::optional<std::int64_t> to_number(std::string_view text);

}  // namespace qj::cache
