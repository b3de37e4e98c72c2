// Runs work in a child process, where a kernel that faults or hangs cannot take the command with it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>

namespace qj::tools {

/// The child calls this with the name of each step that has a time limit, and with none when the step is done.
using Announce = std::function<void(const std::string& step)>;

struct Outcome {
  enum class End : std::uint8_t { returned, threw, died, hung };

  End end = End::died;
  std::string text;  // what it returned or threw, or how it died
  std::string step;  // that it was in, if any
};

/// This process must not have used CUDA yet, nor have other threads: a forked child could use neither.
Outcome run_isolated(const std::function<std::string(const Announce&)>& work, std::chrono::seconds step_limit);

}  // namespace qj::tools
