// How a matmul is made of those that the families take. Combining is one part and a kernel that adds up its slots. A
// gated matmul that cannot fuse is one part for each weight, and a kernel that applies the activation.
#pragma once

#include <stdexcept>
#include <string_view>
#include <vector>

#include "codegen/cuda/program.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

/// Throws std::invalid_argument if no kernel could read the weights of some expert.
void require_aligned_experts(const Problem& problem);

/// Each writes f32, and may have parts itself. There are none if the families take the whole problem.
std::vector<Problem> parts_of(const Problem& problem);
/// The one that reads the first weight and has no parts, which may be the whole.
Problem first_part_of(const Problem& problem);
/// The kernel that follows the parts.
Program elementwise_program(const Problem& problem);

/// Plans are listed for the first weight's format, and another's may not have the same. It takes the nearest: a plan's
/// words go from its family to its details. `plan(words)` throws std::invalid_argument if none has them all.
template <class MakePlan>
auto nearest_plan(std::string_view wanted, MakePlan plan) {
  for (;;) try {
      return plan(wanted);
    } catch (const std::invalid_argument&) {
      if (wanted.empty()) throw;
      const std::size_t last_word = wanted.rfind(' ');
      wanted = wanted.substr(0, last_word != std::string_view::npos ? last_word : 0);
    }
}

}  // namespace qj::cuda
