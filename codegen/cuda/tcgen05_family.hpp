// What the tcgen05 family has beyond its plans. It has run on no card, so it is weighed only where it has passed
// `quantjit check`, or is asked for by name.
#pragma once

#include <string_view>
#include <vector>

#include "codegen/cuda/plan.hpp"

namespace qj::cuda {

inline constexpr std::string_view kTcgen05Name = "tcgen05";
/// What its cost has for the launch that tiles linear scales.
inline constexpr double kRealignClocks = 1900;
extern const Family kTcgen05Family;
/// What it supports, in words.
inline constexpr std::string_view kTcgen05Needs =
    "sm_100a, sm_103a or sm_110a; MXFP8 input; MXFP8 weights that are packed or have 128x4 scales; no experts; "
    "N a multiple of 256 and K of 128; and sums in f32";

/// It takes the place of staging, for an x that is misaligned or has linear scales.
Program realign_program();
/// Every kernel of the family, whatever the shape: the code that a verdict is about.
std::vector<Program> tcgen05_programs(const Architecture& architecture);

}  // namespace qj::cuda
