#include "platform/own_folder.hpp"

#include <dlfcn.h>

namespace qj::platform {
namespace {

std::filesystem::path find_own_folder() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(find_own_folder), &info);
  std::error_code error;
  const std::filesystem::path file = std::filesystem::canonical(info.dli_fname, error);
  return error ? "/" : file.parent_path();
}

// Found on loading, because the loader's name for the file may be relative to the working folder of that moment.
// Never destroyed, because other threads may outlive the exit handlers.
const std::filesystem::path& kOwnFolder = *new std::filesystem::path(find_own_folder());

}  // namespace

const std::filesystem::path& own_folder() { return kOwnFolder; }

}  // namespace qj::platform
