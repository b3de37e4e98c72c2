#include "runtime/host/compiler.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <llvm/AsmParser/Parser.h>
#include <llvm/Config/llvm-config.h>
#include <llvm/IR/LegacyPassManager.h>
#include <llvm/IR/Module.h>
#include <llvm/IR/Verifier.h>
#include <llvm/MC/TargetRegistry.h>
#include <llvm/Support/CommandLine.h>
#include <llvm/Support/SourceMgr.h>
#include <llvm/Support/TargetSelect.h>
#include <llvm/Target/TargetMachine.h>
#include <llvm/TargetParser/Host.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <mutex>
#include <set>

#include "runtime/error.hpp"
#include "runtime/host/backend.hpp"

namespace qj::host {
namespace {

#ifdef __aarch64__
constexpr std::array kOptions{"quantjit", kArmOption};

// LLVM's own detection knows nothing of dot products. What a model implies is overruled where a kernel might use it,
// since Linux or a hypervisor may have turned it off.
llvm::StringMap<bool> detect_features() {
  const auto has = [](unsigned long capability) { return (getauxval(AT_HWCAP) & capability) != 0; };
  return {{"neon", has(HWCAP_ASIMD)},
          {"fullfp16", has(HWCAP_ASIMDHP)},
          {"dotprod", has(HWCAP_ASIMDDP)},
          {"sha3", has(HWCAP_SHA3)},
          {"sve", false},
          {"sme", false}};
}
#else
constexpr std::array kOptions{"quantjit"};

llvm::StringMap<bool> detect_features() { return llvm::sys::getHostCPUFeatures(); }
#endif

/// "+name" or "-name". Never destroyed, since kernels may be prepared while the process exits.
const std::set<std::string>& host_features() {
  static const auto* const features = [] {
    auto* all = new std::set<std::string>;
    for (const auto& feature : detect_features()) all->insert((feature.second ? "+" : "-") + feature.first().str());
    return all;
  }();
  return *features;
}

std::vector<std::string> features_of(const Isa& isa) {
  llvm::SmallVector<llvm::StringRef> names;
  llvm::StringRef(isa.features).split(names, ',', -1, false);
  std::vector<std::string> features;
  for (const llvm::StringRef name : names) features.push_back("+" + name.str());
  return features;
}

/// Linux ends a process that uses tiles without asking. It refuses if a thread has a signal stack too small for them.
bool may_use_tiles() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which headers before Linux 5.16 lack
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  static const bool is_granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_granted;
#else
  return false;
#endif
}

Target this_machine() {
  const Isa* highest = &isa_levels().front();
  for (const Isa& isa : isa_levels())
    if (!missing_feature(isa)) highest = &isa;
  // LLVM calls a model that is newer than itself "generic", and would tune for an old one.
  const std::string model = llvm::sys::getHostCPUName().str();
  return {std::string(kThisMachine), highest, model == "generic" ? std::string(highest->cpu) : model,
          fmt::to_string(fmt::join(host_features(), ","))};
}

std::unique_ptr<llvm::TargetMachine> target_machine(const Target& target) {
  static std::once_flag registered;
  std::call_once(registered, [] {
    // This copy of LLVM is ours alone.
    if (kOptions.size() > 1) llvm::cl::ParseCommandLineOptions(kOptions.size(), kOptions.data());
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  });
  std::string problem;
  const std::string triple = llvm::sys::getProcessTriple();
  const llvm::Target* architecture = llvm::TargetRegistry::lookupTarget(triple, problem);
  if (!architecture) throw Error(QJ_COMPILE_FAILED, problem);
  return std::unique_ptr<llvm::TargetMachine>(architecture->createTargetMachine(
      triple, target.cpu, target.features, llvm::TargetOptions(), llvm::Reloc::PIC_, llvm::CodeModel::Small));
}

// The IR is written in its final form, so it goes straight to the code generator.
std::string compile(const Target& target, const std::string& source) {
  llvm::LLVMContext context;
  llvm::SMDiagnostic diagnostic;
  const std::unique_ptr<llvm::Module> module = llvm::parseAssemblyString(source, diagnostic, context);
  std::string problem = diagnostic.getMessage().str();
  llvm::raw_string_ostream problems(problem);
  if (!module || llvm::verifyModule(*module, &problems))
    throw Error(QJ_COMPILE_FAILED, "LLVM rejects a kernel: " + problem);

  const std::unique_ptr<llvm::TargetMachine> machine = target_machine(target);
  module->setTargetTriple(machine->getTargetTriple().str());
  module->setDataLayout(machine->createDataLayout());
  llvm::SmallString<0> object;
  llvm::raw_svector_ostream stream(object);
  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr, llvm::CodeGenFileType::ObjectFile))
    throw Error(QJ_COMPILE_FAILED, "LLVM cannot write object files for this machine");
  passes.run(*module);
  return std::string(object);
}

}  // namespace

std::optional<std::string> missing_feature(const Isa& isa) {
  for (const std::string& feature : features_of(isa))
    if (!host_features().contains(feature)) return feature.substr(1);
  if (isa.has_tiles && !may_use_tiles()) return "Linux's permission to use tiles";
  return std::nullopt;
}

std::optional<Target> find_target(std::string_view name) {
  if (name == kThisMachine) return this_machine();
  for (const Isa& isa : isa_levels())
    if (isa.name == name)
      return Target{std::string(name), &isa, std::string(isa.cpu), fmt::to_string(fmt::join(features_of(isa), ","))};
  return std::nullopt;
}

Target device_target(const std::optional<Target>& wanted, const Log& log) {
  if (!wanted) return this_machine();
  const std::optional<std::string> feature = missing_feature(*wanted->isa);
  if (!feature) return *wanted;
  Target detected = this_machine();
  log.warn_once(
      fmt::format(R"(QUANTJIT_TARGET is "{}", and must be a level that this CPU runs, such as {}: it lacks {}; )"
                  "using the default ({})",
                  wanted->name, detected.isa->name, *feature, detected.name));
  return detected;
}

Recipe make_recipe(const Target& target, const Program& program) {
  return {.name = program.name,
          .target = target.name,
          .source = program.write(),
          .extension = "ll",
          .context = fmt::format("{} {} {} {}", llvm::sys::getProcessTriple(), target.cpu, target.features,
                                 fmt::join(kOptions, " ")),
          .compiler = compiler_name(),
          .compile = [target](const std::string& source) { return compile(target, source); }};
}

std::vector<std::string> target_names() {
  std::vector<std::string> names{std::string(kThisMachine)};
  for (const Isa& isa : isa_levels()) names.emplace_back(isa.name);
  return names;
}

std::string compiler_name() { return "LLVM " LLVM_VERSION_STRING; }

}  // namespace qj::host
