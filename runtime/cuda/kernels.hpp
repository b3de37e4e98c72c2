// From requests to loaded, launchable kernels.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/cuda/gpu.hpp"
#include "runtime/cuda/product.hpp"
#include "runtime/cuda/routing.hpp"

namespace qj::cuda {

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

std::vector<std::unique_ptr<Kernel>> prepare(const Gpu& gpu, std::span<const Request> requests);
/// With no functions loaded: it tells its sizes, as if cuBLAS were at hand, and cannot be launched.
std::unique_ptr<const Kernel> outline(const Gpu& gpu, const Request& request);
/// Best first: on `gpu`, or if that is null on the class's typical card, with cuBLAS at hand.
std::vector<std::string> plans(Target target, const Gpu* gpu, const Request& request, std::int64_t tokens);

}  // namespace qj::cuda
