// How the machine reports a bug in a kernel: it says where and what, and aborts.
#pragma once

#include <fmt/core.h>

#include <csignal>
#include <string>

namespace qj::emulation {

/// Adds the kernel, block and thread that are running.
[[noreturn]] void fail(const std::string& what);

/// For a scope, stray accesses fail with a message.
class CatchStrayAccesses {
 public:
  CatchStrayAccesses();
  CatchStrayAccesses(const CatchStrayAccesses&) = delete;
  CatchStrayAccesses& operator=(const CatchStrayAccesses&) = delete;
  ~CatchStrayAccesses();

 private:
  struct sigaction previous_{};
};

}  // namespace qj::emulation
