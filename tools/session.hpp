// Opens the library and a device as every command does: with progress on stderr.
#pragma once

#include <quantjit/quantjit.hpp>
#include <string>
#include <vector>

namespace qj::tools {

struct DeviceOptions {
  std::string name;  // empty for the first GPU, or else the CPU
  int threads = 0;   // 0 leaves the setting as it is
};

quantjit::Library open_library(int threads = 0);
quantjit::Device open_device(const DeviceOptions& options);

/// The targets of the GPUs that have kernels, or else the CPU's.
std::vector<std::string> detect_targets(const quantjit::Library& library);

/// "cuda:0 (NVIDIA H100 80GB HBM3, 132 multiprocessors)"
std::string device_text(const quantjit::Device& device);

}  // namespace qj::tools
