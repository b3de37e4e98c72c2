// NVRTC, opened at run time: finding one that works, and calling it.
#pragma once

#include <nvrtc.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "codegen/cuda/target.hpp"
#include "platform/shared_library.hpp"
#include "runtime/settings.hpp"

namespace qj::cuda {

/// Safe from any thread.
class Nvrtc {
 public:
  struct Needs {
    const Architecture* architecture = nullptr;  // null for any
    int driver = 0;                              // the version that is to load its code; 0 for any
    bool is_ptx = false;                         // the driver is to compile the code further
  };

  struct Output {
    std::string code;
    std::string log;  // warnings, and the assembler's report of registers and spills
  };

  /// The first that meets the needs. If the settings name one, no other place is searched.
  /// Throws QJ_NOT_CACHED, saying where it looked and what was wrong with each that it found.
  static std::shared_ptr<const Nvrtc> find(const Settings& settings, const Needs& needs);

  /// Throws std::runtime_error if the file is not a whole NVRTC of a version that can compile our kernels.
  explicit Nvrtc(const std::string& file);

  /// "13.0"
  [[nodiscard]] std::string version() const;
  [[nodiscard]] std::filesystem::path path() const { return file_.path(); }

  /// The source may include the embedded headers. Throws QJ_COMPILE_FAILED with the compiler's messages.
  [[nodiscard]] Output compile(const std::string& name, const std::string& source, std::vector<std::string> options,
                               bool to_ptx) const;

 private:
  void load_builtins() const;
  void require(const Needs& needs) const;
  /// Throws unless `function` succeeds.
  template <class Function, class... Arguments>
  void call(const char* function, Arguments... arguments) const;
  [[nodiscard]] std::string fetch(nvrtcProgram program, const std::string& part) const;

  platform::SharedLibrary file_;
  int major_ = 0;
  int minor_ = 0;
};

}  // namespace qj::cuda
