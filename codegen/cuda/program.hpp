// A generated kernel: its CUDA source, and what launching it takes.
#pragma once

#include <string>

namespace qj::cuda {

struct Program {
  std::string name;    // of its one kernel, which takes one struct: letters, digits and '_'
  std::string source;  // includes the embedded headers by their bare names, and nothing else
  int threads = 0;
  int shared_bytes = 0;  // all dynamic
};

}  // namespace qj::cuda
