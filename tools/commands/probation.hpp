// The part of `quantjit check` that tries the tcgen05 family, which no device uses until it has passed.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "tools/session.hpp"
#include "tools/workload/cases.hpp"

namespace qj::tools {

inline constexpr const char* kOnProbation = "tcgen05";

/// Cases for all of the family's kernels on a card of this size, then those of `asked`, whose plans name it. Of these,
/// only the ones that the family serves in `ranking`.
std::vector<Group> probation_groups(const std::vector<Group>& asked, int processors, const Ranking& ranking);

struct Probation {
  qj_verdict verdict;  // QJ_UNCHECKED if no kernel was at fault, but they could not all be tried
  std::string text;    // what happened
};

/// Runs them in a child process, so this one must not have used CUDA yet. Empty if the device lacks the family.
std::optional<Probation> try_family(const DeviceOptions& options, const std::vector<Group>& asked,
                                    std::chrono::seconds time_limit);

/// Records the verdict and tells the user. Returns whether the family passed, and is now in use.
bool conclude(const Probation& probation, const quantjit::Device& device);

}  // namespace qj::tools
