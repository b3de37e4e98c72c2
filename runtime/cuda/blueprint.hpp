// What a request becomes before anything is compiled: its plans and programs, from the families that a GPU may use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/cuda/product_plan.hpp"
#include "runtime/cuda/routing.hpp"

namespace qj::cuda {

class Cublas;

/// All that a class of cards fixes about a request: its programs and, for a matmul, the plans that run them.
struct Blueprint {
  Blueprint(const Request& request, Target target);

  /// The one that does the most for `tokens` tokens, on the class's typical card.
  [[nodiscard]] const Program& main_program(std::int64_t tokens) const;

  [[nodiscard]] bool uses_tcgen05() const;

  Problem problem;
  std::optional<ProductPlan> product;  // none either if the request names the cuBLAS route
  std::optional<Routing> routing;
  /// For a matmul, the product's, and then the cuBLAS route's if any token count takes it.
  std::vector<Program> programs;
};

/// The request on a card where every family has passed `quantjit check`.
Request as_checked(Request request);

/// Makes blueprints with only the families that a GPU may use. It reads their verdict once, and only if that matters.
class Gate {
 public:
  explicit Gate(const Gpu& gpu) : gpu_(gpu) {}

  Blueprint blueprint(const Request& request);

 private:
  const Gpu& gpu_;
  std::optional<qj_verdict> verdict_;
};

/// Null if there is none, and the user did not ask for it.
const Cublas* open_cublas(const Gpu& gpu, const Routing& routing);

/// Best first: on `gpu`, or if that is null on the class's typical card, with cuBLAS at hand.
std::vector<std::string> plans(Target target, const Gpu* gpu, const Request& request, std::int64_t tokens);

}  // namespace qj::cuda
