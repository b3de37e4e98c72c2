#include "codegen/problem.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <set>
#include <sstream>

namespace qj {
namespace {

std::set<std::string> words(std::string_view text) {
  std::istringstream in{std::string(text)};
  return {std::istream_iterator<std::string>(in), {}};
}

}  // namespace

std::string_view name_of(FloatType type) {
  return std::array{"f32", "f16", "bf16", "mxfp8", "e8m0", "ue4m3"}.at(static_cast<std::size_t>(type));
}

std::string_view name_of(Operation operation) {
  return std::array{"matmul", "pack", "unpack", "dequantize", "quantize"}.at(static_cast<std::size_t>(operation));
}

std::string_view name_of(Activation activation) {
  return std::array{"none", "swiglu", "geglu", "swiglu-clamped"}.at(static_cast<std::size_t>(activation));
}

std::string describe(const Problem& problem) {
  const auto order = [](bool tiled) { return tiled ? "/128x4" : ""; };
  const std::string types = fmt::format("{}{}->{}{}", name_of(problem.input), order(problem.tiled_input_scales),
                                        name_of(problem.output), order(problem.tiled_output_scales));
  if (problem.operation == Operation::quantize) return fmt::format("quantize {} {}", problem.k, types);

  std::string text = fmt::format("{} {}", name_of(problem.operation), problem.format->name);
  if (problem.mixed()) text += fmt::format("+{}", problem.up_format->name);
  text += fmt::format("{} {}x{}", order(problem.tiled_weight_scales), problem.k, problem.n);
  if (problem.experts > 0) text += fmt::format("x{}", problem.experts);
  if (problem.top_k > 0) text += fmt::format("x{}", problem.top_k);
  for (const auto& [format, n] : problem.siblings) text += fmt::format(" +{}:{}", format->name, n);
  const std::string_view layout = problem.packed ? "packed" : "unpacked";
  if (problem.operation == Operation::matmul) text += fmt::format(" {} {}", layout, types);
  if (problem.operation == Operation::dequantize) text += fmt::format(" {} ->{}", layout, name_of(problem.output));
  if (problem.gated()) text += fmt::format(" {}", name_of(problem.activation));
  if (problem.fused_weight) text += " fused-weight";
  if (problem.combine) text += " combine";
  return text;
}

bool plan_matches(std::string_view line, std::string_view wanted) {
  return std::ranges::includes(words(line), words(wanted));
}

}  // namespace qj
