// Links object files into this process, with LLVM's ORC.
#pragma once

#include <memory>
#include <string>

#include "codegen/host/program.hpp"

namespace qj::host {

/// For one thread at a time. Its code stays in place until it is destroyed.
class Loader {
 public:
  Loader();
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  /// `name` is that of the object's one function, and of no other that was loaded.
  Entry load(const std::string& name, const std::string& object);

 private:
  struct Linker;
  std::unique_ptr<Linker> linker_;
};

}  // namespace qj::host
