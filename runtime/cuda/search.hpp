// Looks for a library of the CUDA toolkit: where a setting says, or else wherever toolkits and NVIDIA's wheels put it.
#pragma once

#include <quantjit/quantjit.h>

#include <filesystem>
#include <functional>
#include <span>
#include <string>

namespace qj::cuda {

/// CUDA 13 dropped Pascal and Volta, and needs a driver of its own. `capability` is such as 75; either may be 0, for
/// any.
constexpr bool needs_cuda_12(int capability, int driver) {
  return (capability != 0 && capability < 75) || (driver != 0 && driver < 13000);
}

struct Search {
  const char* name;     // "NVRTC"
  const char* stem;     // of its files: "libnvrtc"
  const char* package;  // on PyPI, for CUDA 13
  const char* wheel;    // its folder among CUDA 12's wheels
  const char* variable;
  std::filesystem::path setting;  // that variable's value; unless it is empty, no other place is searched
  std::span<const std::filesystem::path> first;  // folders to search ahead of the usual places
  qj_status if_missing;
  bool needs_12;
  bool skips_13 = false;    // without opening it to say what is wrong with it
  std::string condition{};  // on what to install
};

/// Calls `open` with each file's path until it does not throw std::runtime_error. Failing that, throws an Error that
/// says where it looked, what was wrong with each, and what to install.
void open_first(const Search& search, const std::function<void(const std::string& file)>& open);

}  // namespace qj::cuda
