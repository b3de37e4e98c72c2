// Files: reading, mapping, and writing so that they appear whole or not at all.
// Failures throw std::system_error, whose message names the path and the cause.
#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace qj::platform {

/// An open descriptor.
class File {
 public:
  /// `flags` are open(2)'s. Opening never blocks, and the descriptor does not pass to other programs.
  File(std::filesystem::path path, int flags);
  File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;
  ~File();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] struct stat status() const;
  /// Throws unless this is a regular file.
  [[nodiscard]] std::size_t size() const;
  /// The first `bytes` bytes, or all if there are fewer. Unlike a mapping, it survives the file being cut short.
  [[nodiscard]] std::string read(std::size_t bytes) const;
  /// Sets the modification time to now, if that is allowed.
  void touch() const noexcept;

 private:
  std::filesystem::path path_;
  int descriptor_;
};

/// A whole regular file, mapped for reading. Pages are read when first touched.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&&) = delete;
  ~MappedFile();

  /// Starts at a page boundary, and stays in place when the object moves.
  [[nodiscard]] std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

/// Written under a temporary name beside `path`. Destroying it unpublished leaves `path` as it was.
class AtomicFile {
 public:
  /// What a temporary name adds to the final one, before some random digits.
  static constexpr std::string_view kTemporaryMark = ".partial-";

  enum class Role : std::uint8_t {
    output,     // named by the user: a link is followed, and anything else but a regular file is refused
    executable  // only its owner may write it, and it replaces whatever has its name
  };

  explicit AtomicFile(const std::filesystem::path& path, Role role = Role::output);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  /// Flushes to the disk, then replaces `path`.
  void publish();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

/// Publishes `bytes` as an AtomicFile.
void write_file(const std::filesystem::path& path, std::string_view bytes,
                AtomicFile::Role role = AtomicFile::Role::output);

/// Makes the folder and its parents, if need be, such that only their owner may write them.
void make_folders(const std::filesystem::path& path);

}  // namespace qj::platform
