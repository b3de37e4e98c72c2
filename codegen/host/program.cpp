#include "codegen/host/program.hpp"

#include <fmt/format.h>

#include "codegen/host/writer.hpp"

namespace qj::host {
namespace {

Program program(const std::string& name, const Problem& problem, const Isa& isa, Rounding rounding,
                std::function<void(Writer&)> body) {
  return {name, [name, problem, &isa, rounding, body = std::move(body)] {
            Writer writer(name, problem, isa, rounding);
            body(writer);
            return writer.finish();
          }};
}

}  // namespace

// Formats whose records are alike share this kernel.
Program activations_program(const Problem& problem, const Isa& isa, Rounding rounding) {
  const Steps steps(*problem.format, problem.k, isa, rounding);
  const std::string records = steps.int8 ? fmt::format("int8_group{}_bias{}", steps.group, steps.bias)
                                         : fmt::format("{}x{}", name_of(rounding), steps.weights);
  const std::string name = fmt::format("activations_{}_{}_to_{}", problem.k, name_of(problem.input), records);
  return program(name, problem, isa, rounding, write_activations);
}

Program multiply_program(const Problem& problem, const Isa& isa, const Plan& plan) {
  const auto write = std::array{write_stream, write_panel, write_tiles}.at(static_cast<std::size_t>(plan.family));
  const std::string name =
      fmt::format("{}_{}x{}_{}_{}_{}{}", name_of(plan.family), plan.rows, plan.tokens, name_of(plan.rounding),
                  problem.format->name, problem.k, problem.experts > 0 ? "_routed" : "");
  return program(name, problem, isa, plan.rounding, [=](Writer& writer) { write(writer, plan); });
}

// This kernel and the next two serve every format and K.
Program epilogue_program(const Problem& problem, const Isa& isa) {
  Problem stored = problem;
  if (problem.combine) stored.output = FloatType::f32;
  const std::string name = fmt::format("{}epilogue_to_{}", problem.gated() ? "gated_" : "", name_of(stored.output));
  return program(name, stored, isa, Rounding::none, write_epilogue);
}

Program combine_program(const Problem& problem, const Isa& isa) {
  return program(fmt::format("combine_to_{}", name_of(problem.output)), problem, isa, Rounding::none, write_combine);
}

Program quantize_program(const Problem& problem, const Isa& isa) {
  Problem any = problem;
  any.format = find_format("F32");  // a Writer has the steps of some format, though this kernel takes none
  return program(fmt::format("quantize_{}", name_of(problem.input)), any, isa, Rounding::none, write_quantize);
}

Program dequantize_program(const Problem& problem, const Isa& isa) {
  const std::string name =
      fmt::format("dequantize_{}_{}_to_{}", problem.format->name, problem.k, name_of(problem.output));
  return program(name, problem, isa, Rounding::none, write_dequantize);
}

}  // namespace qj::host
