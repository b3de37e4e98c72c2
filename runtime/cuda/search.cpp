#include "runtime/cuda/search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <optional>
#include <set>
#include <stdexcept>
#include <vector>

#include "platform/own_folder.hpp"
#include "platform/shared_library.hpp"
#include "runtime/error.hpp"

namespace qj::cuda {
namespace {

namespace fs = std::filesystem;

/// Each holds the library directly, or is the root of a toolkit or of NVIDIA's wheels (site-packages/nvidia).
std::vector<fs::path> usual_folders() {
  std::vector<fs::path> folders;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"})
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder == '/') folders.emplace_back(folder);
  if (std::ranges::count(folders, "/usr/local/cuda") == 0) folders.emplace_back("/usr/local/cuda");
  std::set<fs::path, std::greater<>> beside;  // toolkits install side by side, as cuda-12.9 and cuda-13.0
  std::error_code ignored;
  for (const fs::path& folder : fs::directory_iterator("/usr/local", ignored))
    if (folder.filename().native().starts_with("cuda-")) beside.insert(folder);
  folders.insert(folders.end(), beside.begin(), beside.end());
  for (const char* name : {"nvidia", "nvidia-cu12"})
    if (const fs::path wheels = platform::own_folder() / name; fs::exists(wheels, ignored)) folders.push_back(wheels);
  return folders;
}

std::string file_name(const Search& search, int major) { return fmt::format("{}.so.{}", search.stem, major); }

/// Best first.
std::vector<std::string> file_names(const Search& search) {
  if (search.skips_13) return {file_name(search, 12)};
  return {file_name(search, 13), file_name(search, 12)};
}

std::vector<fs::path> files_in(const fs::path& folder, const Search& search) {
  const fs::path wheel = fs::path(search.wheel) / "lib";
  std::vector<fs::path> files;
  for (const std::string& name : file_names(search))
    for (const char* below : {"", "lib64", "lib", "cu13/lib", wheel.c_str()})
      if (std::error_code ignored; fs::exists(folder / below / name, ignored)) files.push_back(folder / below / name);
  return files;
}

/// Given a bare name, the loader prefers a library that the process already has.
std::optional<fs::path> on_loaders_path(const std::string& name) try {
  return platform::SharedLibrary(name).path();
} catch (const std::runtime_error&) {
  return std::nullopt;
}

}  // namespace

void open_first(const Search& search, const std::function<void(const std::string& file)>& open) {
  std::string faults;
  std::set<fs::path> tried;  // links lead to one toolkit by many names
  const auto opens = [&](const fs::path& file) {
    try {
      if (!tried.insert(fs::canonical(file)).second) return false;
      open(file);
      return true;
    } catch (const std::runtime_error& error) {
      // No other copy would do better.
      if (const auto* ours = dynamic_cast<const Error*>(&error); ours != nullptr && ours->status() == QJ_OUT_OF_MEMORY)
        throw;
      faults += fmt::format(" {}: {}.", file.string(), error.what());
      return false;
    }
  };
  const auto any_opens_in = [&](const fs::path& folder) {
    return std::ranges::any_of(files_in(folder, search), opens);
  };

  std::string places;
  if (search.setting.empty()) {
    for (const fs::path& folder : search.first) {
      if (any_opens_in(folder)) return;
      places += folder.string() + ", ";
    }
    places += "the loader's path";
    for (const std::string& name : file_names(search))
      if (const auto file = on_loaders_path(name); file && opens(*file)) return;
    for (const fs::path& folder : usual_folders()) {
      if (any_opens_in(folder)) return;
      places += ", " + folder.string();
    }
  } else {
    std::error_code ignored;
    if (fs::is_regular_file(search.setting, ignored) ? opens(search.setting) : any_opens_in(search.setting)) return;
    places = fmt::format("{} ({})", search.setting.string(), search.variable);
  }
  const int major = search.needs_12 ? 12 : 13;
  throw Error(
      search.if_missing,
      fmt::format("no usable {} in {}.{} Install a CUDA {} toolkit or the PyPI package {}{}{}, and set {} to the "
                  "folder that holds {}",
                  search.name, places, faults, major, search.package, search.needs_12 ? "-cu12" : "", search.condition,
                  search.variable, file_name(search, major)));
}

}  // namespace qj::cuda
