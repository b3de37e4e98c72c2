// The pieces of text that generated CUDA programs share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "codegen/cuda/program.hpp"
#include "codegen/format.hpp"

namespace qj::cuda {

/// Members of a struct, one to a line.
std::string constants(std::initializer_list<std::pair<std::string_view, int>> values);
std::string alias(std::string_view name, std::string_view type);
std::string element_alias(std::string_view name, FloatType type);
/// An array in the device's memory.
std::string table(std::string_view type, std::string_view name, std::span<const std::uint32_t> values);
/// With underscores for hyphens.
std::string identifier(std::string_view text);

/// A kernel that is one call of a template.
struct KernelText {
  std::string name;
  std::string_view header;
  std::string definitions;  // whatever comes before the plan, such as `Weights`
  std::string plan;         // the members of `Plan`, less kThreads and kSharedBytes
  std::string function;
  std::string_view arguments;
  int threads;
  int registers;
  int shared_bytes;
};

/// `struct Plan`, whole.
std::string plan_struct(const KernelText& text);
Program assemble(const KernelText& text);

}  // namespace qj::cuda
