#include "cache/entry.hpp"

#include <fmt/format.h>
#include <xxhash.h>

#include <charconv>

#include "platform/file.hpp"

namespace qj::cache {
namespace {

constexpr std::string_view kMagic = "quantjit-entry 1";
constexpr std::string_view kExtension = ".qjk";
constexpr std::size_t kCompilerDigits = 16;

bool is_hexadecimal(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

std::string digest(std::initializer_list<std::string_view> parts) {
  std::string joined;
  for (const std::string_view part : parts) joined.append(std::to_string(part.size())).append(":").append(part);
  const XXH128_hash_t hash = XXH3_128bits(joined.data(), joined.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string encode(const Entry& entry) {
  const std::string body =
      fmt::format("{}\n{}\n{}\n{}\n{}\n", entry.key, entry.compiler, entry.target, entry.name, entry.created) +
      entry.bytes;
  return fmt::format("{}\n{}\n", kMagic, digest({body})) + body;
}

std::optional<Entry> decode(std::string_view text) {
  if (take_line(text) != kMagic) return std::nullopt;
  const std::string_view checksum = take_line(text);
  if (checksum != digest({text})) return std::nullopt;
  Entry entry;
  for (std::string* field : {&entry.key, &entry.compiler, &entry.target, &entry.name}) *field = take_line(text);
  const std::optional<std::int64_t> created = to_number(take_line(text));
  // The key becomes part of a path, and anyone can compute a checksum.
  if (!created || !is_hexadecimal(entry.key, kDigestDigits)) return std::nullopt;
  entry.created = *created;
  entry.bytes = text;
  return entry;
}

std::string file_name(std::string_view key, std::string_view compiler) {
  return fmt::format("{}-{}{}", key, digest({compiler}).substr(0, kCompilerDigits), kExtension);
}

FileKind kind_of(std::string_view file_name) {
  constexpr std::size_t kStem = kDigestDigits + 1 + kCompilerDigits;
  if (file_name.size() < kStem || !is_hexadecimal(file_name.substr(0, kDigestDigits), kDigestDigits) ||
      file_name[kDigestDigits] != '-' ||
      !is_hexadecimal(file_name.substr(kDigestDigits + 1, kCompilerDigits), kCompilerDigits) ||
      !file_name.substr(kStem).starts_with(kExtension))
    return FileKind::foreign;
  const std::string_view rest = file_name.substr(kStem + kExtension.size());
  if (rest.empty()) return FileKind::entry;
  if (rest == kLockMark) return FileKind::lock;
  constexpr std::string_view kMark = platform::AtomicFile::kTemporaryMark;
  return rest.starts_with(kMark) && to_number(rest.substr(kMark.size())) ? FileKind::temporary : FileKind::foreign;
}

std::string_view take_line(std::string_view& text) {
  const std::size_t end = text.find('\n');
  if (end == std::string_view::npos) return text = {};
  const std::string_view line = text.substr(0, end);
  text.remove_prefix(end + 1);
  return line;
}

std::optional<std::int64_t> to_number(std::string_view text) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() ? std::optional(number) : std::nullopt;
}

}  // namespace qj::cache
