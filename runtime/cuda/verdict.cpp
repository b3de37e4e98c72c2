#include "runtime/cuda/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <filesystem>

#include "cache/cache.hpp"
#include "codegen/cuda/tcgen05_family.hpp"
#include "runtime/library.hpp"

namespace qj::cuda {
namespace {

// These are stored, so they never change.
constexpr std::string_view kPassed = "passed\n";
constexpr std::string_view kFailed = "failed\n";

/// The driver reports only its CUDA version. Its own is in the name of its file, such as libcuda.so.580.65.06.
std::string driver_text() {
  return fmt::format("CUDA {}, {}", version_text(driver_version()),
                     std::filesystem::weakly_canonical(driver().file.path()).filename().string());
}

/// The model is the driver's word for it, whatever the settings say.
std::string key_of(const Gpu& gpu) {
  std::string code;
  for (const Program& program : tcgen05_programs(gpu.architecture())) {
    const Recipe recipe = gpu.recipe(program);
    code += cache::digest({recipe.compiler, recipe.target, recipe.context, recipe.source});
  }
  return cache::digest({"verdict", gpu.info().model, driver_text(), code});
}

}  // namespace

qj_verdict read_verdict(const Gpu& gpu, std::string_view family) {
  if (family != kTcgen05Name || !gpu.architecture().tcgen05) return QJ_NO_CHECK;
  const std::vector<cache::Entry> entries = gpu.library().cache().find_all({key_of(gpu)});
  return entries.empty() ? QJ_UNCHECKED : entries.front().bytes == kPassed ? QJ_PASSED : QJ_FAILED;
}

// Each has a file of its own, so that importing an old pass cannot replace a later failure.
void record_verdict(const Gpu& gpu, std::string_view family, bool passed) {
  cache::Cache& cache = gpu.library().cache();
  const std::string key = key_of(gpu);
  std::int64_t created = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  for (const cache::Entry& earlier : cache.find_all({key}))
    created = std::max(created, earlier.created + 1);  // another machine's clock may be ahead
  cache.store({.key = key,
               .compiler = fmt::format("check {}", created),
               .target = gpu.info().target,
               .name = fmt::format("verdict_{}", family),
               .created = created,
               .bytes = std::string(passed ? kPassed : kFailed)});
}

void warn_of_withheld_family(const Gpu& gpu, std::string_view family, qj_verdict verdict) {
  const std::string& device = gpu.info().name;
  gpu.library().log().warn_once(
      verdict == QJ_FAILED
          ? fmt::format("the {} family failed `quantjit check` on this kind of card, so {} uses slower kernels", family,
                        device)
          : fmt::format("a faster family of kernels, {}, awaits `quantjit check --device {}`", family, device),
      fmt::format("{} on {}", family, gpu.info().model));
}

void warn_of_named_family(const Gpu& gpu, std::string_view family, qj_verdict verdict) {
  gpu.library().log().warn_once(
      fmt::format("a plan names {}, so {} runs it, though it {} `quantjit check` on this kind of card", family,
                  gpu.info().name, verdict == QJ_FAILED ? "failed" : "has not passed"),
      fmt::format("{} by name on {}", family, gpu.info().model));
}

}  // namespace qj::cuda
