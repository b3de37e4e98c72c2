// Compiles kernels for the CPU, with the host's compiler and the emulation's primitives.
#pragma once

#include <map>
#include <string>

#include "image.hpp"

namespace qj::emulation {

struct Compilation {
  std::string file_name;
  std::string source;
  std::map<std::string, std::string> headers;
  Image image;  // says the target, and receives the object
  std::string log;
};

/// Returns whether it compiled. One compiler runs on each processor. Callers that wait for one may be served together,
/// and then all get an object that has all their kernels.
bool compile(Compilation& compilation);

}  // namespace qj::emulation
