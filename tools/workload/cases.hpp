// Turns a selection into the cases that bench times and check verifies, with all their kernels prepared.
#pragma once

#include <cstdint>
#include <functional>
#include <quantjit/quantjit.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "tools/workload/selection.hpp"

namespace qj::tools {

struct Case {
  quantjit::Problem problem;
  std::int64_t tokens = 0;  // 0 unless it is a matmul or quantize
  quantjit::Kernel kernel{};
  // How check launches a matmul with one output.
  bool twice = false;  // back to back, and the second time with beta = 1 unless the output is MXFP8
  bool odd_strides = false;

  /// Whether it reads packed weights, or writes them.
  [[nodiscard]] bool needs_packing() const;
  [[nodiscard]] std::string layout_text() const;
  [[nodiscard]] std::string types_text() const;
  [[nodiscard]] std::string plan_text() const;
};

struct Group {
  Projection projection;
  std::vector<Case> cases{};
  std::vector<quantjit::Kernel> packs{};  // one for each matrix, if a case needs packing

  /// The operation's name, or for a matmul its form.
  [[nodiscard]] std::string operation_text(const Case& one) const;
  [[nodiscard]] std::int64_t max_tokens() const;
};

/// The A of a plan's word "with=A". Empty if it has none.
std::string_view arithmetic_of(std::string_view plan);

/// A matmul's plans for a token count, best first.
using Ranking = std::function<std::vector<std::string>(const quantjit::Problem& problem, std::int64_t tokens)>;

/// The cases of one operation, over the selection's layouts, types, token counts and plans.
void add_cases(Group& group, qj_operation operation, const Selection& selection, const Ranking& ranking);

/// Prepares every kernel in one call, so that they compile in parallel. Throws if there is no case, or one cannot fit
/// in memory.
void prepare_cases(std::vector<Group>& groups, const quantjit::Device& device);

/// In place of running a command's cases, leaves their kernels in the cache for each target.
void prewarm_cases(const quantjit::Library& library, const std::vector<std::string>& targets,
                   const std::function<std::vector<Group>(const Ranking&)>& make_groups);

}  // namespace qj::tools
