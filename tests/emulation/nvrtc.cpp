// A stand-in for NVRTC that compiles kernels for the CPU.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "host_compiler.hpp"
#include "machine/sanitizer.hpp"

struct _nvrtcProgram : qj::emulation::Compilation {
  /// A compute_NN target has none.
  [[nodiscard]] std::string cubin() const { return image.is_ptx != 0 ? "" : image.encode(); }
  [[nodiscard]] std::string ptx() const {
    qj::emulation::Image text = image;
    text.is_ptx = 1;
    return text.encode() + '\0';
  }
};

namespace {

using qj::emulation::sanitizing;

constexpr int kPlayedVersion = QJ_MAJOR == 12 ? 12090 : 13000;

std::vector<int> capabilities() {
  std::vector<int> all =
      QJ_MAJOR == 12 ? std::vector{50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121}
                     : std::vector{75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
  if (const char* const newest = std::getenv("QJ_EMULATED_NVRTC_NEWEST"))
    std::erase_if(all, [&](int capability) { return capability > std::atoi(newest); });
  return all;
}

}  // namespace

/// The minor version is a digest of the emulation. So the cache keeps its entries apart from real ones, and from those
/// of an emulation that has since changed. It is odd for sanitized code.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = QJ_MAJOR;
  *minor = QJ_MINOR + (sanitizing() ? 1 : 0);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  return result == NVRTC_ERROR_COMPILATION ? "NVRTC_ERROR_COMPILATION" : "the emulation does not support this";
}

nvrtcResult nvrtcGetNumSupportedArchs(int* numArchs) {
  *numArchs = static_cast<int>(capabilities().size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supportedArchs) {
  std::ranges::copy(capabilities(), supportedArchs);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* name, int numHeaders,
                               const char* const* headers, const char* const* includeNames) {
  *prog = new _nvrtcProgram{{.file_name = name, .source = src, .headers = {}, .image = {}, .log = {}}};
  for (int i = 0; i < numHeaders; ++i)
    if (!std::string(includeNames[i]).ends_with("primitives.cuh")) (*prog)->headers[includeNames[i]] = headers[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete *prog;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  qj::emulation::Image& image = prog->image;
  image.cuda_version = kPlayedVersion;
  for (const std::string option : std::span(options, numOptions))
    if (option.starts_with("--gpu-architecture=")) {
      image.is_ptx = option.starts_with("--gpu-architecture=compute_") ? 1 : 0;
      image.capability = std::stoi(option.substr(option.find('_') + 1));
      image.arch_specific = option.ends_with('a') ? 1 : 0;
    }
  if (std::ranges::count(capabilities(), image.capability) == 0) return NVRTC_ERROR_INVALID_OPTION;
  return qj::emulation::compile(*prog) ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  *cubinSizeRet = prog->cubin().size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) {
  std::ranges::copy(prog->cubin(), cubin);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t* ptxSizeRet) {
  *ptxSizeRet = prog->ptx().size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char* ptx) {
  std::ranges::copy(prog->ptx(), ptx);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  *logSizeRet = prog->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) {
  std::memcpy(log, prog->log.c_str(), prog->log.size() + 1);
  return NVRTC_SUCCESS;
}
