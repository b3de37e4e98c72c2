// Turns a selection into the cases that bench times and check verifies, with all their kernels prepared.
#pragma once

#include <cstdint>
#include <quantjit/quantjit.hpp>
#include <string>
#include <vector>

#include "tools/workload/selection.hpp"

namespace qj::tools {

struct Case {
  quantjit::Problem problem;
  std::int64_t tokens = 0;  // 0 unless it is a matmul
  quantjit::Kernel kernel{};

  /// Whether it reads packed weights, or writes them.
  [[nodiscard]] bool needs_packing() const;
  [[nodiscard]] std::string layout_text() const;
  [[nodiscard]] std::string types_text() const;
  [[nodiscard]] std::string plan_text() const;
};

struct MatrixCases {
  Matrix matrix;
  std::vector<Case> cases{};
  quantjit::Kernel pack{};  // prepared if a case needs packing

  [[nodiscard]] std::int64_t max_tokens() const;
};

/// The cases of one operation, over the selection's layouts, types, token counts and plans.
void add_cases(MatrixCases& group, qj_operation operation, const Selection& selection, const quantjit::Device& device);

/// Prepares every kernel in one call, so that they compile in parallel. Throws if there is no case, or one cannot fit
/// in memory.
void prepare_cases(std::vector<MatrixCases>& groups, const quantjit::Device& device);

}  // namespace qj::tools
