#include "codegen/cuda/source.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace qj::cuda {

std::string constants(std::initializer_list<std::pair<std::string_view, int>> values) {
  std::string text;
  for (const auto& [name, value] : values) text += fmt::format("  static constexpr int {} = {};\n", name, value);
  return text;
}

std::string alias(std::string_view name, std::string_view type) {
  return fmt::format("  using {} = {};\n", name, type);
}

std::string element_alias(std::string_view name, FloatType type) {
  return alias(name, std::array{"float", "Half", "BFloat", "Fp8"}.at(static_cast<std::size_t>(type)));
}

std::string identifier(std::string_view text) {
  std::string name(text);
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string table(std::string_view type, std::string_view name, std::span<const std::uint32_t> values) {
  constexpr std::size_t kPerLine = 8;
  std::string text = fmt::format("QJ_TABLE {} {}[] = {{\n", type, name);
  for (std::size_t i = 0; i < values.size(); i += kPerLine)
    text += fmt::format("    {:#x},\n", fmt::join(values.subspan(i, std::min(kPerLine, values.size() - i)), ", "));
  return text + "};\n\n";
}

std::string plan_struct(const KernelText& text) {
  return fmt::format("struct Plan {{\n{}{}}};\n\n", text.plan,
                     constants({{"kThreads", text.threads}, {"kSharedBytes", text.shared_bytes}}));
}

Program assemble(const KernelText& text) {
  std::string source = fmt::format("#include \"{}\"\n\nnamespace qj::gpu {{\n\n{}", text.header, text.definitions);
  source += plan_struct(text);
  source += fmt::format("QJ_KERNEL({}, {}, {}) {{ {}(arguments); }}\n\n}}  // namespace qj::gpu\n", text.name,
                        text.registers, text.arguments, text.function);
  return {.name = text.name, .source = std::move(source), .threads = text.threads, .shared_bytes = text.shared_bytes};
}

}  // namespace qj::cuda
