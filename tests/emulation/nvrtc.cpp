// A stand-in for NVRTC that compiles kernels for the CPU, with the host compiler and the emulation's primitives.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "image.hpp"
#include "machine/sanitizer.hpp"

struct _nvrtcProgram {
  std::string name;
  std::map<std::string, std::string> files;
  qj::emulation::Image image;
  std::string log;

  /// A compute_NN target has none.
  [[nodiscard]] std::string cubin() const { return image.is_ptx != 0 ? "" : image.encode(); }
  [[nodiscard]] std::string ptx() const {
    qj::emulation::Image text = image;
    text.is_ptx = 1;
    return text.encode() + '\0';
  }
};

namespace {

namespace fs = std::filesystem;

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

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

bool run_compiler(const fs::path& folder, const std::string& source, const qj::emulation::Image& image) {
  const std::string capability = std::to_string(image.capability);
  std::vector<std::string> words{
      "env", "-u", "LD_PRELOAD", QJ_HOST_COMPILER, "-x", "c++", folder / source, "-o", folder / "kernel.so",
      "-std=c++20",
      // Most kernels run for less time than they take to compile.
      "-Og", QJ_HOST_ARCHITECTURE, "-pipe", "-fPIC", "-fno-plt", "-DQJ_CAPABILITY=" + capability,
      "-DQJ_TARGET=\"sm_" + capability + (image.arch_specific != 0 ? "a\"" : "\""),
      // Like NVRTC, it has no standard headers. The kernels' own come first, and lack only primitives.cuh.
      "-nostdinc", "-I", folder, "-I", QJ_EMULATION_SOURCES,
      // Kernels read memory as whatever type suits them.
      "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-Wno-psabi",
      // The driver supplies these checks' handlers, and the instructions.
      "-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all", "-shared", "-nostdlib", "-x", "none",
      QJ_EMULATION_DRIVER};
  if (sanitizing()) words.insert(words.end(), {"-fsanitize=address", "-g1"});
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (folder / "log").c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  int status = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0 && waitpid(child, &status, 0) == child && status == 0;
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
  *prog = new _nvrtcProgram{.name = name, .files = {{name, src}}, .image = {}, .log = {}};
  for (int i = 0; i < numHeaders; ++i) (*prog)->files[includeNames[i]] = headers[i];
  std::erase_if((*prog)->files, [](const auto& file) { return file.first.ends_with("primitives.cuh"); });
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

  std::string pattern = fs::temp_directory_path() / "quantjit-emulation-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) return NVRTC_ERROR_INTERNAL_ERROR;
  const fs::path folder = pattern;
  for (const auto& [name, text] : prog->files) std::ofstream(folder / name) << text;
  if (const char* const changed = std::getenv("QJ_EMULATED_TEMPLATES"))
    fs::copy(changed, folder, fs::copy_options::overwrite_existing | fs::copy_options::recursive);
  const bool compiled = run_compiler(folder, prog->name, image);
  image.object = read_file(folder / "kernel.so");
  prog->log = read_file(folder / "log");
  fs::remove_all(folder);
  return compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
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
