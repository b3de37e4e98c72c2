#include "tools/options.hpp"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <span>
#include <stdexcept>

#include "tools/floats.hpp"
#include "tools/text.hpp"
#include "tools/workload/selection.hpp"

namespace qj::tools {
namespace {

template <class Enum>
Enum parse_name(const std::string& text, std::span<const std::string_view> names) {
  const auto found = std::ranges::find_if(
      names, [&](std::string_view name) { return strcasecmp(std::string(name).c_str(), text.c_str()) == 0; });
  if (found == names.end())
    throw std::invalid_argument(fmt::format("{} is not one of {}", quote(text), fmt::join(names, ", ")));
  return static_cast<Enum>(found - names.begin());
}

/// 0 unless `text` is a number from 1 to the library's limit.
std::int64_t parse_extent(std::string_view text) {
  std::int64_t value = 0;
  const char* const end = std::from_chars(text.begin(), text.end(), value).ptr;
  return end == text.end() && value > 0 && value <= kMaxExtent ? value : 0;
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0; start <= text.size(); start += parts.back().size() + 1)
    parts.push_back(text.substr(start, text.find_first_of(separators, start) - start));
  return parts;
}

/// NaN unless `text` is a number, which may be "inf".
float parse_float(std::string_view text) {
  float value = NAN;
  return std::from_chars(text.begin(), text.end(), value).ptr == text.end() ? value : NAN;
}

/// "A" is short for "A:A".
template <class Pair>
Pair parse_sides(const std::string& text, auto parse) {
  const std::size_t colon = text.find(':');
  const auto input = parse(text.substr(0, colon));
  return {input, colon == std::string::npos ? input : parse(text.substr(colon + 1))};
}

}  // namespace

std::vector<std::string_view> format_names() {
  std::vector<std::string_view> names;
  for (const qj_format_info& format : quantjit::formats()) names.emplace_back(format.name);
  return names;
}

qj_format parse_format(const std::string& text) {
  return quantjit::formats()[parse_name<std::size_t>(text, format_names())].id;
}

Shape parse_shape(const std::string& text) {
  std::vector<std::int64_t> sides;
  for (const std::string_view side : split(text, "xX")) sides.push_back(parse_extent(side));
  if ((sides.size() != 2 && sides.size() != 4) || std::ranges::min(sides) == 0)
    throw std::invalid_argument(fmt::format(
        "{} is not a shape KxN or KxNxEXPERTSxTOPK, such as 4096x12288 or 2048x768x128x8, with sides from 1 to {}",
        quote(text), kMaxExtent));
  sides.resize(4);
  if (sides[2] > QJ_MAX_EXPERTS || sides[3] > std::min<std::int64_t>(sides[2], QJ_MAX_TOP_K))
    throw std::invalid_argument(fmt::format("in {}, EXPERTS must be at most {}, and TOPK at most EXPERTS and {}",
                                            quote(text), int{QJ_MAX_EXPERTS}, int{QJ_MAX_TOP_K}));
  if (sides[0] * sides[1] * sides[2] > kMaxExtent * kMaxExtent)  // so that a case's bytes fit 64 bits
    throw std::invalid_argument(fmt::format("{} has more weights than any memory holds", quote(text)));
  return {sides[0], sides[1], static_cast<std::int32_t>(sides[2]), static_cast<std::int32_t>(sides[3])};
}

Sibling parse_sibling(const std::string& text) {
  const std::size_t colon = text.find(':');
  const std::int64_t n = colon == std::string::npos ? 0 : parse_extent(std::string_view(text).substr(colon + 1));
  if (n == 0)
    throw std::invalid_argument(
        fmt::format("{} is not FORMAT:N, such as Q6_K:1024, with N from 1 to {}", quote(text), kMaxExtent));
  return {parse_format(text.substr(0, colon)), n};
}

qj_type parse_type(const std::string& text) { return parse_name<qj_type>(text, kTypeNames); }
qj_layout parse_layout(const std::string& text) { return parse_name<qj_layout>(text, kLayoutNames); }
qj_scale_layout parse_scale_layout(const std::string& text) {
  return parse_name<qj_scale_layout>(text, kScaleLayoutNames);
}
qj_operation parse_operation(const std::string& text) { return parse_name<qj_operation>(text, kOperationNames); }
qj_activation parse_activation(const std::string& text) { return parse_name<qj_activation>(text, kActivationNames); }

qj_code_form parse_code_form(const std::string& text) { return parse_name<qj_code_form>(text, kCodeFormNames); }

std::int64_t parse_tokens(const std::string& text) {
  if (const std::int64_t tokens = parse_extent(text)) return tokens;
  throw std::invalid_argument(fmt::format("{} is not a token count from 1 to {}", quote(text), kMaxExtent));
}

Types parse_types(const std::string& text) { return parse_sides<Types>(text, parse_type); }
ScaleLayouts parse_scale_layouts(const std::string& text) {
  return parse_sides<ScaleLayouts>(text, parse_scale_layout);
}

qj_clamp parse_clamp(const std::string& text) {
  if (const std::vector<std::string_view> parts = split(text, ","); parts.size() == 3) {
    const qj_clamp clamp{
        .limit = parse_float(parts[0]), .alpha = parse_float(parts[1]), .offset = parse_float(parts[2])};
    if (clamp.limit >= 0 && std::isfinite(clamp.alpha) && std::isfinite(clamp.offset)) return clamp;
  }
  throw std::invalid_argument(
      fmt::format("{} is not LIMIT,ALPHA,OFFSET, such as 7,1.702,1, with a limit from 0 to inf", quote(text)));
}

}  // namespace qj::tools
