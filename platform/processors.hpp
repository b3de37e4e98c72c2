// How many threads this process can keep busy.
#pragma once

#include <filesystem>

namespace qj::platform {

/// The processors in its affinity mask, or fewer if a control group's quota allows less. Tests move `root`.
int usable_processors(const std::filesystem::path& root = "/");

}  // namespace qj::platform
