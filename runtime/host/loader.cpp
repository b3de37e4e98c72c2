#include "runtime/host/loader.hpp"

#include <llvm/ExecutionEngine/Orc/Core.h>
#include <llvm/ExecutionEngine/Orc/ExecutorProcessControl.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>

#include <utility>

#include "runtime/error.hpp"

namespace qj::host {
namespace {

[[noreturn]] void fail(const std::string& cause) { throw Error(QJ_DEVICE_ERROR, "cannot load a CPU kernel: " + cause); }

std::unique_ptr<llvm::orc::ExecutorProcessControl> this_process() {
  auto process =
      llvm::orc::SelfExecutorProcessControl::Create(nullptr, std::make_unique<llvm::orc::InPlaceTaskDispatcher>());
  if (!process) fail(llvm::toString(process.takeError()));
  return std::move(*process);
}

}  // namespace

// Kernels call nothing, so they see none of the process's symbols.
struct Loader::Linker {
  std::string causes;  // ORC reports them aside from the failure that they lead to
  llvm::orc::ExecutionSession session{this_process()};
  llvm::orc::ObjectLinkingLayer layer{session};
  llvm::orc::JITDylib& kernels = session.createBareJITDylib("kernels");
};

Loader::Loader() : linker_(std::make_unique<Linker>()) {
  linker_->session.setErrorReporter(
      [this](llvm::Error error) { linker_->causes += llvm::toString(std::move(error)) + "; "; });
}

Loader::~Loader() { llvm::consumeError(linker_->session.endSession()); }

Entry Loader::load(const std::string& name, const std::string& object) {
  if (llvm::Error error = linker_->layer.add(linker_->kernels, llvm::MemoryBuffer::getMemBufferCopy(object, name)))
    fail(llvm::toString(std::move(error)));
  auto symbol = linker_->session.lookup({&linker_->kernels}, name);
  if (!symbol) fail(std::exchange(linker_->causes, {}) + llvm::toString(symbol.takeError()));
  return symbol->getAddress().toPtr<Entry>();
}

}  // namespace qj::host
