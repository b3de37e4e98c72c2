#include "codegen/problem.hpp"

#include <fmt/format.h>

#include <array>

namespace qj {

std::string_view name_of(FloatType type) { return std::array{"f32", "f16", "bf16"}.at(static_cast<std::size_t>(type)); }

std::string_view name_of(Operation operation) {
  return std::array{"matmul", "pack", "unpack", "dequantize"}.at(static_cast<std::size_t>(operation));
}

std::string describe(const Problem& problem) {
  std::string text = fmt::format("{} {} {}x{}", name_of(problem.operation), problem.format->name, problem.k, problem.n);
  const std::string_view layout = problem.packed ? "packed" : "unpacked";
  if (problem.operation == Operation::matmul)
    text += fmt::format(" {} {}->{}", layout, name_of(problem.input), name_of(problem.output));
  if (problem.operation == Operation::dequantize) text += fmt::format(" {} ->{}", layout, name_of(problem.output));
  return text;
}

}  // namespace qj
