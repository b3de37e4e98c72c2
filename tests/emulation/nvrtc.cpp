// A stand-in for NVRTC that compiles kernels for the CPU, with the host compiler and the emulation's primitives.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "image.hpp"

struct _nvrtcProgram {
  std::string name;
  std::map<std::string, std::string> files;
  std::string image;
  std::string log;
};

namespace {

namespace fs = std::filesystem;

constexpr int kCapabilities[] = {75, 80, 86, 89, 90, 100, 120};

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

bool run_compiler(const fs::path& folder, const std::string& source) {
  std::vector<std::string> words{
      QJ_HOST_COMPILER, "-x", "c++", folder / source, "-o", folder / "kernel.so", "-std=c++20", "-O1", "-pipe", "-fPIC",
      // Like NVRTC, it has no standard headers. The kernels' own come first, and lack only primitives.cuh.
      "-nostdinc", "-I", folder, "-I", QJ_EMULATION_SOURCES,
      // Kernels read memory as whatever type suits them.
      "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-Wno-psabi",
      // The driver supplies these checks' handlers, and the instructions.
      "-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all", "-shared", "-nostdlib", "-Wl,-z,defs",
      "-x", "none", QJ_EMULATION_DRIVER, "-lc"};
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (folder / "log").c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  int status = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace

/// The minor version is a digest of the emulation. So the cache keeps its entries apart from real ones, and from those
/// of an emulation that has since changed.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = QJ_MAJOR;
  *minor = QJ_MINOR;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  return result == NVRTC_ERROR_COMPILATION ? "NVRTC_ERROR_COMPILATION" : "the emulation does not support this";
}

nvrtcResult nvrtcGetNumSupportedArchs(int* numArchs) {
  *numArchs = std::size(kCapabilities);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supportedArchs) {
  std::ranges::copy(kCapabilities, supportedArchs);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* name, int numHeaders,
                               const char* const* headers, const char* const* includeNames) {
  *prog = new _nvrtcProgram{.name = name, .files = {{name, src}}, .image = {}, .log = {}};
  for (int i = 0; i < numHeaders; ++i) (*prog)->files[includeNames[i]] = headers[i];
  (*prog)->files.erase("primitives.cuh");
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete *prog;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  qj::emulation::ImageHeader header{.compiler_major = QJ_MAJOR};
  for (const std::string option : std::span(options, numOptions))
    if (const std::string prefix = "--gpu-architecture=sm_"; option.starts_with(prefix)) {
      header.capability = std::stoi(option.substr(prefix.size()));
      header.arch_specific = option.ends_with('a') ? 1 : 0;
    }
  if (std::ranges::count(kCapabilities, header.capability) == 0) return NVRTC_ERROR_INVALID_OPTION;

  std::string pattern = fs::temp_directory_path() / "quantjit-emulation-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) return NVRTC_ERROR_INTERNAL_ERROR;
  const fs::path folder = pattern;
  for (const auto& [name, text] : prog->files) std::ofstream(folder / name) << text;
  const bool compiled = run_compiler(folder, prog->name);
  const std::string object = read_file(folder / "kernel.so");
  prog->log = read_file(folder / "log");
  fs::remove_all(folder);

  header.bytes = object.size();
  prog->image = std::string(reinterpret_cast<const char*>(&header), sizeof header) + object;
  return compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  *cubinSizeRet = prog->image.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) {
  std::ranges::copy(prog->image, cubin);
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

nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t*) { return NVRTC_ERROR_INVALID_PROGRAM; }
