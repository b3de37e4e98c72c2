// A prepared GPU matmul: a table from token counts to plans, and the one to three launches that each call makes.
#pragma once

#include <quantjit/quantjit.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "codegen/cuda/planner.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/cuda/workspace.hpp"
#include "templates/arguments.cuh"

namespace qj::cuda {

/// Of `rows` rows.
gpu::Activations input_of(const Problem& problem, const qj_matmul_args& args, int rows);
gpu::Output output_of(const Problem& problem, const qj_matmul_args& args);

class Matmul {
 public:
  /// The planner's kernels in order, then those that stage for them and the one that reduces, or with experts, routes.
  static std::vector<Program> programs(const Planner& planner);
  /// `functions` are those programs, loaded.
  Matmul(const Gpu& gpu, std::shared_ptr<const Planner> planner, std::span<const Function> functions);

  [[nodiscard]] std::size_t workspace_bytes(std::int64_t max_tokens) const;
  /// Without partial sums, where the plans' kernels can do without.
  [[nodiscard]] std::size_t least_workspace_bytes(std::int64_t max_tokens) const;
  [[nodiscard]] const std::string& plan(std::int64_t tokens) const;
  [[nodiscard]] const std::string& plan(const qj_matmul_args& args) const { return route_for(args).text; }
  /// The kernel that stages this many tokens. Matmuls with the same one can read each other's staged activations.
  [[nodiscard]] CUfunction stager(std::int64_t tokens) const { return routes_[bucket(tokens).route].stage.handle; }
  /// With `is_staged`, such a matmul has just left this input in this workspace.
  void run(const gpu::WeightMatrix& weights, const qj_matmul_args& args, CUstream stream, bool is_staged = false) const;

 private:
  struct Route {
    const Plan* plan;
    int kernel;
    Function function;
    Function stage;
    Needs needs;
    Scratch scratch;
    std::string text;
    const Route* unsplit = nullptr;  // the same kernel with no partial sums, or else this
  };
  struct Bucket {
    int route;
    // Over this bucket and all before it:
    Scratch most;
    std::size_t unsplit_partial_bytes = 0;
  };

  [[nodiscard]] const Bucket& bucket(std::int64_t tokens) const;
  [[nodiscard]] const Route& route_for(const qj_matmul_args& args) const;
  /// All but what depends on the plan.
  [[nodiscard]] gpu::MatmulArguments arguments_of(const gpu::WeightMatrix& weights, const qj_matmul_args& args) const;
  /// Returns where each slot is then staged.
  gpu::Scatter sort_slots(gpu::MatmulArguments& arguments, const Route& route, const Workspace& workspace,
                          const qj_matmul_args& args, CUstream stream) const;
  /// Gives the kernel its activations, and its places in the workspace.
  void stage(gpu::MatmulArguments& arguments, const Route& route, const qj_matmul_args& args, CUstream stream,
             bool is_staged) const;
  void reduce(const gpu::MatmulArguments& arguments, int max_blocks, CUstream stream) const;

  const Gpu& gpu_;
  std::shared_ptr<const Planner> planner_;
  const Problem& problem_;
  int processors_;
  std::int64_t expert_bytes_;
  bool flat_;        // the order of tiles, with experts or while the weights fit half of L2
  Function helper_;  // reduces or routes
  std::vector<Route> routes_;
  std::vector<Bucket> buckets_;
};

}  // namespace qj::cuda
