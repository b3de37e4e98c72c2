#include "runtime/cuda/compiler.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <vector>

#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"
#include "templates/embedded.hpp"

namespace qj::cuda {
namespace {

/// NVRTC's defaults keep subnormals and round as IEEE 754 does, and the kernels rely on both.
std::vector<std::string> options_for(const CodeTarget& target) {
  return {fmt::format("--gpu-architecture={}", target.name()), "--std=c++20", "--device-as-default-execution-space"};
}

std::string digest_of_headers() {
  std::string all;
  for (const EmbeddedHeader& header : embedded_headers()) all += fmt::format("{}\n{}\n", header.name, header.text);
  return digest(all);
}

}  // namespace

Compiler::Compiler(Library& library, CodeTarget target, int required_driver)
    : library_(library),
      target_(target),
      context_(fmt::format("{} headers={}", fmt::join(options_for(target), " "), digest_of_headers())) {
  // Prewarming prefers the NVRTC that this machine's own GPU would use, so that preparing finds its entries.
  for (const int driver : {driver_version(), required_driver}) try {
      nvrtc_ = Nvrtc::find(library.settings(), target.needs(driver));
      library.log().debug(
          fmt::format("using NVRTC {} from {} for {}", nvrtc_->version(), nvrtc_->path().string(), target.name()));
      return;
    } catch (const Error& error) {
      why_no_nvrtc_ = error.what();
    }
  library.log().debug(why_no_nvrtc_);
}

Recipe Compiler::recipe(const Program& program) const {
  return {.name = program.name,
          .target = target_.name(),
          .source = program.source,
          .extension = "cu",
          .context = context_,
          .compiler = nvrtc_ ? "NVRTC " + nvrtc_->version() : "",
          .compile = [*this, name = program.name](const std::string& source) {
            return compile(name, source, target_.is_ptx);
          }};
}

std::string Compiler::ptx(const Program& program) const { return compile(program.name, program.source, true); }

std::string Compiler::cubin(const Program& program) const {
  if (target_.is_ptx)
    throw std::invalid_argument(
        fmt::format("{} is PTX, and has no cubin; {} has one", target_.name(), target_.architecture->name));
  return compile(program.name, program.source, false);
}

std::string Compiler::compile(const std::string& name, const std::string& source, bool to_ptx) const {
  if (!nvrtc_)
    throw Error(QJ_NOT_CACHED,
                fmt::format("{} must be compiled for {}, but there is {}", name, target_.name(), why_no_nvrtc_));
  Nvrtc::Output output = nvrtc_->compile(name, source, options_for(target_), to_ptx);
  if (!output.log.empty()) library_.log().debug(fmt::format("{}:\n{}", name, output.log));
  return std::move(output.code);
}

}  // namespace qj::cuda
