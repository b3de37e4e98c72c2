#include "platform/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace qj::platform {

std::optional<FileLock> FileLock::try_lock(const std::filesystem::path& path) {
  File file(path, O_RDWR | O_CREAT | O_NOFOLLOW);
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0) {
    const int error = errno;
    if (error == EWOULDBLOCK) return std::nullopt;
    throw std::system_error(error, std::generic_category(), "cannot lock " + path.string());
  }
  // A holder may have removed the file between our opening and locking it, and the name is what is being locked.
  struct stat named{};
  if (lstat(path.c_str(), &named) != 0 || named.st_ino != file.status().st_ino) return std::nullopt;
  return FileLock(std::move(file));
}

FileLock::~FileLock() {
  if (file_.descriptor() >= 0) unlink(file_.path().c_str());
}

}  // namespace qj::platform
