// One unit of compilation, as the cache sees it: what identifies it, and how to make it if it is missing.
#pragma once

#include <functional>
#include <string>

namespace qj {

struct Recipe {
  std::string name;       // for people and dump files: "decode-Q4_K-4096". Letters, digits, '-' and '_' only.
  std::string target;     // "sm_90a", "cpu"
  std::string source;     // the generated text: CUDA C++ or LLVM IR
  std::string extension;  // of a dumped source: "cu", "ll"
  std::string context;    // all else that shapes the code: options, CPU features, a digest of included headers
  std::string compiler;   // its name and version; empty if there is none here, and any compiler's entry will do
  /// Turns the source into a cubin or object file, on any thread. Without a compiler it throws Error(QJ_NOT_CACHED),
  /// saying how to get one.
  std::function<std::string(const std::string& source)> compile;
};

}  // namespace qj
