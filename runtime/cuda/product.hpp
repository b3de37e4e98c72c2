// A matmul on our own kernels: one that the families take whole, one made of parts as composition.hpp says, or one of
// several weights.
#pragma once

#include <quantjit/quantjit.h>

#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "runtime/cuda/gpu.hpp"
#include "runtime/cuda/product_plan.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

/// One matrix of n rows, with no bytes yet.
gpu::WeightMatrix weight_matrix(const Problem& problem);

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

/// Keeps the texts that a product puts together for plan(), since they must live as long as it does. No launch asks.
class PlanTexts {
 public:
  const std::string& keep(std::string text) {
    const std::scoped_lock lock(mutex_);
    return *texts_.insert(std::move(text)).first;
  }

 private:
  std::mutex mutex_;
  std::set<std::string> texts_;
};

}  // namespace qj::cuda
