// GPU code for a target that is named, not present: for prewarming and for `emit`.
#include <algorithm>
#include <exception>
#include <set>
#include <stdexcept>

#include "codegen/cuda/composition.hpp"
#include "codegen/cuda/offload.hpp"
#include "runtime/cuda/backend.hpp"
#include "runtime/cuda/blueprint.hpp"
#include "runtime/cuda/compiler.hpp"
#include "runtime/cuda/measure.hpp"
#include "runtime/library.hpp"

namespace qj::cuda {
namespace {

/// Each class of card, with the usual one first, or the one that the settings name.
std::vector<Target> classes_of(const Architecture& architecture, const Settings& settings) {
  std::vector<Target> classes{{architecture, architecture.card_for(settings.card)}};
  for (const Card& card : architecture.cards)
    if (&card != &classes.front().card) classes.emplace_back(architecture, card);
  return classes;
}

class GpuToolchain final : public Toolchain {
 public:
  GpuToolchain(std::shared_ptr<Library> library, CodeTarget code)
      : library_(std::move(library)),
        classes_(classes_of(*code.architecture, library_->settings())),
        compiler_(*library_, code) {}

  [[nodiscard]] std::vector<Recipe> recipes(const Request& request) override {
    std::vector<Recipe> all;
    for (const Blueprint& blueprint : blueprints(request))
      for (const Program& program : blueprint.programs) all.push_back(compiler_.recipe(program));
    // The yardstick that a matmul is timed against.
    if (request.problem.operation == Operation::matmul) all.push_back(compiler_.recipe(sweep_program()));
    if (why_not_offloaded(request.problem).empty())
      for (const Program& program : offload_programs(request.problem)) all.push_back(compiler_.recipe(program));
    return all;
  }

  [[nodiscard]] std::vector<std::string> plans(const Request& request, std::int64_t tokens) const override {
    std::vector<std::string> all;
    std::set<std::string> seen;
    for (const Target& target : classes_)
      for (const std::string& plan : cuda::plans(target, nullptr, request, tokens))
        if (seen.insert(plan).second) all.push_back(plan);
    return all;
  }

  [[nodiscard]] std::string emit(const Request& request, std::int64_t tokens, qj_code_form form) override {
    const Program program = blueprints(request).front().main_program(tokens);
    switch (form) {
      case QJ_SOURCE: return program.source;
      case QJ_PTX: return compiler_.ptx(program);
      case QJ_CUBIN: return compiler_.cubin(program);
      default: throw std::invalid_argument("a GPU target gives source, PTX or a cubin; LLVM IR is for CPU targets");
    }
  }

  [[nodiscard]] std::string why_not_fused(const Problem& problem) const override {
    require_aligned_experts(problem);
    return cuda::why_not_fused(problem);
  }

 private:
  /// One for each class that has the plan which the request names, and after it, if they differ, what the class takes
  /// until it has passed `quantjit check`. Throws if none has.
  [[nodiscard]] std::vector<Blueprint> blueprints(const Request& request) const {
    std::vector<Blueprint> all;
    std::exception_ptr refusal;
    for (const Target& target : classes_) try {
        if (all.emplace_back(as_checked(request), target).uses_tcgen05()) all.emplace_back(request, target);
      } catch (const std::invalid_argument&) {
        if (request.plan.empty()) throw;
        if (!refusal) refusal = std::current_exception();
      }
    if (all.empty()) std::rethrow_exception(refusal);
    return all;
  }

  std::shared_ptr<Library> library_;
  std::vector<Target> classes_;
  Compiler compiler_;
};

}  // namespace

std::unique_ptr<Toolchain> open_toolchain(std::shared_ptr<Library> library, std::string_view target) {
  const std::optional<CodeTarget> code = find_code_target(target);
  return code ? std::make_unique<GpuToolchain>(std::move(library), *code) : nullptr;
}

}  // namespace qj::cuda
