// The CPU that code is compiled for, and LLVM's way from IR to an object file for it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "codegen/host/isa.hpp"
#include "codegen/host/program.hpp"
#include "runtime/log.hpp"
#include "runtime/recipe.hpp"

namespace qj::host {

inline constexpr std::string_view kThisMachine = "cpu";

/// LLVM's scheduler for Arm moves loads so far ahead that tiles spill. Kernels are written in an order that fits the
/// registers, and the cores reorder the rest.
inline constexpr const char* kArmOption = "-enable-misched=false";

struct Target {
  std::string name;
  const Isa* isa;
  std::string cpu;       // as LLVM names it
  std::string features;  // "+avx2,-avx512f"
};

/// kThisMachine is its highest level, with all its other features and tuned for its model.
std::optional<Target> find_target(std::string_view name);
/// A feature of the level that this CPU lacks, or nothing if it can run it.
std::optional<std::string> missing_feature(const Isa& isa);
/// The level that the target setting names, if this CPU can run it, or else kThisMachine.
Target device_target(const std::optional<Target>& wanted, const Log& log);

Recipe make_recipe(const Target& target, const Program& program);

}  // namespace qj::host
