// A matmul on our own kernels: one that the families take whole, one made of parts as composition.hpp says, or one of
// several weights.
#pragma once

#include <quantjit/quantjit.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "codegen/cuda/planner.hpp"
#include "runtime/cuda/gpu.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

class SiblingPlanner;

/// One matrix of n rows, with no bytes yet.
gpu::WeightMatrix weight_matrix(const Problem& problem);

/// All that a class of cards fixes about a product. It has a planner, parts, or siblings.
struct ProductPlan {
  ProductPlan(const Problem& whole, Target target, const Preferences& preferences, std::string_view wanted);

  /// The index of the one that reads the first weight, on the class's typical card.
  [[nodiscard]] std::size_t main_program(std::int64_t tokens) const;

  Problem problem;
  std::unique_ptr<const Planner> planner;
  std::vector<ProductPlan> parts;
  std::shared_ptr<const SiblingPlanner> siblings;
  std::vector<Program> programs;  // those of each part in turn, then its own
};

class Product {
 public:
  /// `functions` are the plan's programs, loaded.
  static std::unique_ptr<const Product> make(const Gpu& gpu, ProductPlan plan, std::span<const Function> functions);
  virtual ~Product() = default;

  // These mean what a Kernel's do.
  [[nodiscard]] virtual std::size_t workspace_bytes(std::int64_t max_tokens) const = 0;
  [[nodiscard]] virtual std::size_t least_workspace_bytes(std::int64_t tokens) const = 0;
  [[nodiscard]] virtual const std::string& plan(std::int64_t tokens) const = 0;
  /// The plan of each part for these arguments, and what follows them.
  [[nodiscard]] virtual std::string explain(const qj_matmul_args& args) const = 0;
  virtual void run(const qj_matmul_args& args, CUstream stream) const = 0;
};

}  // namespace qj::cuda
