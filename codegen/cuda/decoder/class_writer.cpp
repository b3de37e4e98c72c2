#include "codegen/cuda/decoder/class_writer.hpp"

#include <fmt/format.h>

namespace qj::cuda {

void ClassWriter::begin_method(std::string_view signature) {
  methods_ += fmt::format("    QJ_DEVICE {} {{\n", signature);
}

void ClassWriter::end_method() {
  methods_ += "    }\n\n";
  locals_.clear();
}

std::string ClassWriter::let(std::string_view type, std::string_view hint, const std::string& expression,
                             int instructions) {
  std::string& name = locals_[expression];
  if (name.empty()) {
    name = fresh_name(hint);
    statement(fmt::format("const {} {} = {};", type, name, expression), instructions);
  }
  return name;
}

std::string ClassWriter::keep(std::string_view type, std::string_view hint, const std::string& expression,
                              int instructions) {
  return keep_as(expression, type, hint, instructions, [&] { return expression; });
}

std::string ClassWriter::keep_as(const std::string& key, std::string_view type, std::string_view hint, int instructions,
                                 const std::function<std::string()>& expression) {
  std::string& name = kept_[key];
  if (name.empty()) {
    name = fresh_name(hint) + "_";
    members_ += fmt::format("    {} {};\n", type, name);
    statement(fmt::format("{} = {};", name, expression()), instructions);
  }
  return name;
}

void ClassWriter::statement(std::string_view text, int instructions) {
  methods_ += fmt::format("      {}\n", text);
  instructions_ += instructions;
}

std::string ClassWriter::fresh_name(std::string_view hint) {
  return fmt::format("{}{}", hint, uses_of_hint_[std::string(hint)]++);
}

}  // namespace qj::cuda
