// `quantjit emit`: prints the code of one kernel.
#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <stdexcept>

#include "tools/commands/commands.hpp"

namespace qj::tools {

void emit(const EmitOptions& options) {
  if (options.code == QJ_CUBIN && isatty(STDOUT_FILENO) != 0)
    throw std::runtime_error("a cubin is binary: redirect it to a file");
  if (!options.format && options.operation != QJ_QUANTIZE)
    throw std::runtime_error("give --format, unless the operation is quantize");
  const quantjit::Library library = open_library();
  const std::string target = options.target.empty() ? detect_targets(library).front() : options.target;
  require_experts_for(options.form, {options.shape});
  require_room_for(options.siblings, {options.shape});
  Projection projection = make_projection(options.format.value_or(QJ_FORMAT_MXFP8), options.shape, options.form);
  projection.siblings = options.siblings;
  projection.scale_layout = options.scale_layout;
  // That is what hardware with block-scaled MMA multiplies such weights by.
  const bool scaled = options.format == QJ_FORMAT_MXFP8 && options.operation == QJ_MATMUL;
  const Types types{options.input.value_or(scaled ? QJ_MXFP8 : QJ_F32), options.output};
  quantjit::Problem problem = projection.problem(options.operation, options.layout, types);
  problem.plan = options.plan;
  const std::string code = library.emit(target, problem, options.tokens, options.code);
  if (problem.activation != QJ_NOT_GATED)
    if (const auto [fuses, reason] = library.will_fuse(target, problem); !fuses)
      fmt::print(stderr, "Not fused, so this is only the first of several kernels: {}\n", reason);
  std::fwrite(code.data(), 1, code.size(), stdout);
}

}  // namespace qj::tools
