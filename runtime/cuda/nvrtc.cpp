#include "runtime/cuda/nvrtc.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/search.hpp"
#include "runtime/error.hpp"
#include "templates/embedded.hpp"

namespace qj::cuda {
namespace {

namespace fs = std::filesystem;

constexpr std::pair kOldest{12, 4};          // the first with __maxnreg__
constexpr std::pair kFirstWithCache{12, 9};  // from here on, NVRTC calls cuInit unless its own cache is turned off

int capability_of(const Architecture& architecture) { return architecture.major * 10 + architecture.minor; }

}  // namespace

std::shared_ptr<const Nvrtc> Nvrtc::find(const Settings& settings, const Needs& needs) {
  const Search search{
      .name = "NVRTC",
      .stem = "libnvrtc",
      .package = "nvidia-cuda-nvrtc",
      .wheel = "cuda_nvrtc",
      .variable = "QUANTJIT_NVRTC",
      .setting = settings.nvrtc,
      .first = settings.cuda_search,
      .if_missing = QJ_NOT_CACHED,
      .needs_12 = needs_cuda_12(needs.architecture != nullptr ? capability_of(*needs.architecture) : 0, needs.driver),
      .condition =
          needs.is_ptx && needs.driver != 0 ? fmt::format(", of version {} at most", version_text(needs.driver)) : ""};
  std::shared_ptr<const Nvrtc> nvrtc;
  open_first(search, [&](const std::string& file) {
    nvrtc = std::make_shared<const Nvrtc>(file);
    nvrtc->require(needs);
  });
  return nvrtc;
}

template <class Function, class... Arguments>
void Nvrtc::call(const char* function, Arguments... arguments) const {
  if (const nvrtcResult result = file_.function<Function>(function)(arguments...); result != NVRTC_SUCCESS)
    throw Error(result == NVRTC_ERROR_OUT_OF_MEMORY ? QJ_OUT_OF_MEMORY : QJ_COMPILE_FAILED,
                fmt::format("{} failed: {}", function,
                            file_.function<decltype(nvrtcGetErrorString)>("nvrtcGetErrorString")(result)));
}

Nvrtc::Nvrtc(const std::string& file) : file_(file) {
  call<decltype(nvrtcVersion)>("nvrtcVersion", &major_, &minor_);
  if (std::pair(major_, minor_) < kOldest)
    throw std::runtime_error(fmt::format("NVRTC {} is older than {}.{}", version(), kOldest.first, kOldest.second));
  load_builtins();
}

std::string Nvrtc::version() const { return fmt::format("{}.{}", major_, minor_); }

/// NVRTC asks the loader for this file by name, which fails outside the loader's path unless it is loaded already.
void Nvrtc::load_builtins() const {
  const std::string name = "libnvrtc-builtins.so." + version();
  const fs::path beside = path().parent_path() / name;
  try {
    const platform::SharedLibrary builtins(fs::exists(beside) ? beside.string() : name);
  } catch (const std::runtime_error&) {
    throw std::runtime_error(fmt::format("it needs {}, which is neither in {} nor on the loader's path", name,
                                         beside.parent_path().string()));
  }
}

void Nvrtc::require(const Needs& needs) const {
  // A driver loads cubins from any NVRTC of its own major version, but no PTX that is newer than itself.
  const std::pair newest{needs.driver / 1000, needs.is_ptx ? needs.driver % 1000 / 10 : minor_};
  if (needs.driver != 0 && std::pair(major_, minor_) > newest)
    throw std::runtime_error(fmt::format("NVRTC {} is newer than the driver, which runs CUDA {} at most", version(),
                                         version_text(needs.driver)));
  if (needs.architecture == nullptr) return;
  int count = 0;
  call<decltype(nvrtcGetNumSupportedArchs)>("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> supported(count);
  call<decltype(nvrtcGetSupportedArchs)>("nvrtcGetSupportedArchs", supported.data());
  if (std::ranges::count(supported, capability_of(*needs.architecture)) == 0)
    throw std::runtime_error(fmt::format("NVRTC {} cannot compile for {}", version(), needs.architecture->name));
}

/// `part` is "CUBIN", "PTX" or "ProgramLog", whose functions all have one shape.
std::string Nvrtc::fetch(nvrtcProgram program, const std::string& part) const {
  std::size_t size = 0;
  call<decltype(nvrtcGetCUBINSize)>(("nvrtcGet" + part + "Size").c_str(), program, &size);
  std::string bytes(size, '\0');
  call<decltype(nvrtcGetCUBIN)>(("nvrtcGet" + part).c_str(), program, bytes.data());
  if (part != "CUBIN") std::erase(bytes, '\0');  // text ends in one, and the assembler's log brings another
  return bytes;
}

Nvrtc::Output Nvrtc::compile(const std::string& name, const std::string& source, std::vector<std::string> options,
                             bool to_ptx) const {
  std::vector<const char*> header_names;
  std::vector<const char*> header_texts;
  for (const EmbeddedHeader& header : embedded_headers()) {
    header_names.push_back(header.name);
    header_texts.push_back(header.text);
  }
  nvrtcProgram program = nullptr;
  call<decltype(nvrtcCreateProgram)>("nvrtcCreateProgram", &program, source.c_str(), (name + ".cu").c_str(),
                                     static_cast<int>(header_names.size()), header_texts.data(), header_names.data());
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(
      &program, file_.function<decltype(nvrtcDestroyProgram)>("nvrtcDestroyProgram"));

  // These leave the code as it is, and the host program's process too.
  options.emplace_back("--modify-stack-limit=false");
  options.emplace_back("--ptxas-options=-v");
  if (std::pair(major_, minor_) >= kFirstWithCache) options.emplace_back("--no-cache");
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), &std::string::c_str);
  try {
    call<decltype(nvrtcCompileProgram)>("nvrtcCompileProgram", program, static_cast<int>(words.size()), words.data());
  } catch (const Error& error) {
    throw Error(error.status(), fmt::format("NVRTC {} could not compile {}: {}\n{}", version(), name, error.what(),
                                            fetch(program, "ProgramLog")));
  }
  return {.code = fetch(program, to_ptx ? "PTX" : "CUBIN"), .log = fetch(program, "ProgramLog")};
}

}  // namespace qj::cuda
