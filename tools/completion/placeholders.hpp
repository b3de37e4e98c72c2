// The words that stand for an option's value in --help, and the values that completion offers for each.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace qj::tools::placeholder {

inline constexpr const char* kActivation = "ACTIVATION";
inline constexpr const char* kCode = "CODE";
inline constexpr const char* kDevice = "DEVICE";
inline constexpr const char* kFile = "FILE";
inline constexpr const char* kFormat = "FORMAT";
inline constexpr const char* kLayout = "LAYOUT";
inline constexpr const char* kOperation = "OPERATION";
inline constexpr const char* kScales = "SCALES";
inline constexpr const char* kScalesBySide = "SCALES[:SCALES]";
inline constexpr const char* kShell = "SHELL";
inline constexpr const char* kTarget = "TARGET";
inline constexpr const char* kTensor = "TENSOR";
inline constexpr const char* kType = "TYPE";
inline constexpr const char* kTypes = "TYPE[:TYPE]";

inline constexpr std::string_view kListEnd = ",...";
inline std::string list_of(std::string item) { return item.append(kListEnd); }

/// None for numbers, files and free text. Tensors are those of `model`, and this throws if it cannot be read.
std::vector<std::string> values(std::string_view placeholder, const std::string& model);

}  // namespace qj::tools::placeholder
