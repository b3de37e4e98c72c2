#include "runtime/host/listing.hpp"

#include <llvm/AsmParser/Parser.h>
#include <llvm/IR/Module.h>
#include <llvm/Linker/Linker.h>
#include <llvm/Support/SourceMgr.h>

#include <memory>
#include <utility>
#include <vector>

#include "codegen/host/program.hpp"
#include "codegen/siblings.hpp"
#include "runtime/error.hpp"

namespace qj::host {
namespace {

/// In the order of the stages. Weights that are alike repeat theirs.
std::vector<Program> programs_called(const Request& request, const Isa& isa, std::int64_t tokens) {
  const Problem& problem = request.problem;
  const Preferences& preferences = request.preferences;
  choose_plan(problem, isa, tokens, preferences, request.plan);  // refuses words that no plan has
  std::vector<Program> all;
  for (Problem& own : each_alone(problem)) {
    const Family family = plan_of_output(own, problem, isa, tokens, preferences, request.plan).family;
    for (const Format* format : {own.format, own.gated() ? own.up_format : own.format}) {
      own.format = format;
      const Plan plan = plan_of(family, *format, isa, preferences);
      all.push_back(activations_program(own, isa, plan.rounding));
      all.push_back(multiply_program(own, isa, plan));
    }
  }
  all.push_back(epilogue_program(problem, isa));
  if (problem.combine) all.push_back(combine_program(problem, isa));
  return all;
}

}  // namespace

std::string matmul_listing(const Request& request, const Isa& isa, std::int64_t tokens) {
  llvm::LLVMContext context;
  llvm::Module whole("matmul", context);
  for (const Program& program : programs_called(request, isa, tokens_per_matrix(request.problem, tokens))) {
    if (whole.getFunction(program.name) != nullptr) continue;
    llvm::SMDiagnostic diagnostic;
    std::unique_ptr<llvm::Module> part = llvm::parseAssemblyString(program.write(), diagnostic, context);
    if (!part || llvm::Linker::linkModules(whole, std::move(part)))
      throw Error(QJ_COMPILE_FAILED, "LLVM rejects a kernel: " + diagnostic.getMessage().str());
  }
  std::string text;
  llvm::raw_string_ostream(text) << whole;
  return text;
}

}  // namespace qj::host
