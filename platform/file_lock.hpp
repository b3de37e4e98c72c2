// A lock between processes and threads, which the system releases if its holder dies.
#pragma once

#include <filesystem>
#include <optional>

#include "platform/file.hpp"

namespace qj::platform {

/// Its file exists only while it is held, or after a holder was killed.
class FileLock {
 public:
  /// Empty if another holds it. Throws std::system_error if the file cannot be made or locked.
  static std::optional<FileLock> try_lock(const std::filesystem::path& path);

  FileLock(FileLock&&) noexcept = default;
  FileLock& operator=(FileLock&&) = delete;
  ~FileLock();

  [[nodiscard]] const File& file() const { return file_; }

 private:
  explicit FileLock(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace qj::platform
