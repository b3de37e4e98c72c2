// Where this code was loaded from.
#pragma once

#include <filesystem>

namespace qj::platform {

/// The absolute folder of the shared library or program that holds this function.
const std::filesystem::path& own_folder();

}  // namespace qj::platform
