// Libraries that are opened at run time.
#pragma once

#include <filesystem>
#include <string>

namespace qj::platform {

/// Never unloaded, because a driver's threads and exit handlers outlive any handle. So it is freely copied.
class SharedLibrary {
 public:
  /// `name` is a path, or a file name for the loader to search for. Throws std::runtime_error with the loader's reason.
  explicit SharedLibrary(const std::string& name);

  /// Null if there is no such symbol.
  [[nodiscard]] void* find(const char* symbol) const;
  /// Throws std::runtime_error, naming the symbol and the library, if there is no such symbol.
  template <class Function>
  [[nodiscard]] Function* function(const char* symbol) const {
    return reinterpret_cast<Function*>(require(symbol));
  }
  /// The file that the loader chose.
  [[nodiscard]] std::filesystem::path path() const;

 private:
  [[nodiscard]] void* require(const char* symbol) const;

  void* handle_;
};

}  // namespace qj::platform
