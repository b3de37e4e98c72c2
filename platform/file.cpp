#include "platform/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>

namespace qj::platform {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path, int error = errno) {
  throw std::system_error(error, std::generic_category(), std::string("cannot ") + action + " " + path.string());
}

void require_regular(const char* action, const fs::path& path, mode_t mode) {
  if (S_ISDIR(mode)) fail(action, path, EISDIR);
  if (!S_ISREG(mode)) fail(action, path.string() + ", which is not a regular file", EINVAL);
}

}  // namespace

File::File(fs::path path, int flags)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  if (descriptor_ < 0) fail("open", path_);
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

struct stat File::status() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail("read", path_);
  return status;
}

std::size_t File::size() const {
  const struct stat facts = status();
  require_regular("read", path_, facts.st_mode);
  return facts.st_size;
}

std::string File::read(std::size_t bytes) const {
  std::string text(std::min(bytes, size()), '\0');
  std::size_t done = 0;
  while (done < text.size()) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor_, &text[done], text.size() - done, done));
    if (count < 0) fail("read", path_);
    if (count == 0) break;
    done += count;
  }
  text.resize(done);
  return text;
}

void File::touch() const noexcept { futimens(descriptor_, nullptr); }

MappedFile::MappedFile(const fs::path& path) {
  const File file(path, O_RDONLY);
  const std::size_t size = file.size();
  if (size == 0) return;
  const void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  if (start == MAP_FAILED) fail("map", path);
  bytes_ = {static_cast<const char*>(start), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

AtomicFile::AtomicFile(const fs::path& path, Role role) : path_(path) {
  if (struct stat existing{}; role == Role::output && stat(path.c_str(), &existing) == 0) {
    require_regular("write", path, existing.st_mode);
    if (fs::is_symlink(path)) path_ = fs::canonical(path);
  }
  temporary_ = path_.string().append(kTemporaryMark) + std::to_string(std::random_device{}());
  descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, role == Role::output ? 0666 : 0644);
  if (descriptor_ < 0) fail("write", path_);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (count < 0) fail("write", path_);
    bytes.remove_prefix(count);
  }
}

void AtomicFile::publish() {
  if (fsync(descriptor_) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0) fail("write", path_);
  temporary_.clear();
}

void write_file(const fs::path& path, std::string_view bytes, AtomicFile::Role role) {
  AtomicFile file(path, role);
  file.write(bytes);
  file.publish();
}

void make_folders(const fs::path& path) {
  fs::path folder;
  for (const fs::path& part : path) {
    folder /= part;
    if (access(folder.c_str(), F_OK) != 0 && mkdir(folder.c_str(), 0755) != 0 && errno != EEXIST) fail("create", path);
  }
}

}  // namespace qj::platform
