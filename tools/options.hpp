// Reads the values of the command's options.
#pragma once

#include <array>
#include <cstdint>
#include <quantjit/quantjit.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "tools/workload/projection.hpp"

namespace qj::tools {

inline constexpr std::array<std::string_view, 4> kCodeFormNames{"source", "ptx", "cubin", "llvm-ir"};
std::vector<std::string_view> format_names();

/// Each throws std::invalid_argument with the accepted forms. Case is ignored.
qj_format parse_format(const std::string& text);
Shape parse_shape(const std::string& text);      // "4096x12288" or "2048x768x128x8"
Types parse_types(const std::string& text);      // "f16", or "f16:f32" for input and output
Sibling parse_sibling(const std::string& text);  // "Q6_K:1024"
qj_type parse_type(const std::string& text);
qj_layout parse_layout(const std::string& text);
qj_scale_layout parse_scale_layout(const std::string& text);
ScaleLayouts parse_scale_layouts(const std::string& text);  // "128x4", or "linear:128x4" for input and output
qj_operation parse_operation(const std::string& text);
qj_activation parse_activation(const std::string& text);
qj_code_form parse_code_form(const std::string& text);
std::int64_t parse_tokens(const std::string& text);
qj_clamp parse_clamp(const std::string& text);  // "7,1.702,1"

}  // namespace qj::tools
