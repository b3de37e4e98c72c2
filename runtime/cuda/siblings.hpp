// A prepared GPU matmul of several weights on one input, as codegen/cuda/sibling_planner.hpp plans it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "codegen/cuda/sibling_planner.hpp"
#include "runtime/cuda/product.hpp"

namespace qj::cuda {

/// The decode kernels, then each weight's programs in turn.
std::vector<Program> sibling_programs(const SiblingPlanner& planner);
/// Which of those reads the first weight, on the class's typical card.
std::size_t main_sibling_program(const SiblingPlanner& planner, std::int64_t tokens);

/// `functions` are those programs, loaded.
std::unique_ptr<const Product> make_siblings(const Gpu& gpu, std::shared_ptr<const SiblingPlanner> planner,
                                             std::span<const Function> functions);

}  // namespace qj::cuda
