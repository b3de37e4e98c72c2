// The groups of cases that bench times side by side: fused work, and the separate calls that it replaces.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/workload/cases.hpp"

namespace qj::tools {

/// The groups of a feed-forward block, whose cases correspond one to one. The last two are plain matmuls by the gated
/// one's matrices, so a fused weight has only the first of them.
enum BlockPart : std::uint8_t { kGated, kDown, kPlainGate, kPlainUp };

/// `hidden` is the type between the two matmuls, if it is not the input's.
std::vector<Group> block_groups(const Projection& gated, const Selection& selection, std::optional<qj_type> hidden);
/// "bf16:mxfp8:bf16" if the values between the matmuls have another type than the input.
std::string block_types_text(const quantjit::Problem& gated, const Case& down);

/// The siblings' group, then one for each weight alone, with the planner's plans. Those correspond case by case.
std::vector<Group> sibling_groups(Group together, const Selection& selection);

}  // namespace qj::tools
