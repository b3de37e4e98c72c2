// The CUDA backend, as the rest of the runtime sees it. Nothing here needs CUDA's headers, a driver or NVRTC.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/backend.hpp"

namespace qj {
class Library;
}

namespace qj::cuda {

class Gpu;

/// 0 without a working driver.
int device_count(Library& library);
/// Uses the GPU's primary context. Throws QJ_NO_DEVICE, or QJ_UNSUPPORTED for a card that has no kernels.
std::shared_ptr<Device> open_device(std::shared_ptr<Library> library, int ordinal);
/// `context` is a CUcontext that the caller owns.
std::shared_ptr<Device> open_context(std::shared_ptr<Library> library, void* context);
/// Null for the CPU.
const Gpu* gpu_of(const Device& device);

/// Null if `target` is not one of target_names().
std::unique_ptr<Toolchain> open_toolchain(std::shared_ptr<Library> library, std::string_view target);
std::vector<std::string> target_names();

struct DriverFacts {
  std::string version;  // the newest CUDA that it runs: "13.0". Empty if there is no working driver,
  std::string problem;  // and then this says why.
};

struct NvrtcFacts {
  std::string version;  // "13.0". Empty if there is no usable NVRTC,
  std::string problem;  // and then this says why.
  std::string path;
};

struct GpuFacts {
  DeviceInfo info;         // `target` is empty if there are no kernels for it
  std::string capability;  // "9.0"
  std::string problem{};   // why there are none
  NvrtcFacts nvrtc{};      // the one that compiles for it
};

struct Facts {
  DriverFacts driver;
  NvrtcFacts nvrtc;
  std::vector<GpuFacts> gpus;
};

/// What this machine has. Creates no context.
Facts describe(Library& library);

}  // namespace qj::cuda
