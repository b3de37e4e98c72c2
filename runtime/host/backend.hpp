// The CPU, as the API sees it.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/backend.hpp"

namespace qj {
class Library;
}

namespace qj::host {

std::shared_ptr<Device> open_device(std::shared_ptr<Library> library);
/// One that starts no threads, for a caller that runs the slices on its own.
std::shared_ptr<Device> open_device_without_pool(std::shared_ptr<Library> library);
/// Null if `target` does not name a CPU target.
std::unique_ptr<Toolchain> open_toolchain(const std::shared_ptr<Library>& library, std::string_view target);
/// "cpu", then the named levels of this machine's architecture, lowest first.
std::vector<std::string> target_names();
std::string compiler_name();

}  // namespace qj::host
