// JSON: the library's answers, and the output of --json.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <string>

#include "tools/text.hpp"

namespace qj::tools {

using Json = nlohmann::ordered_json;

/// A string member, made safe to print.
inline std::string text_at(const Json& object, const char* key) { return printable(object.at(key).get<std::string>()); }

/// All ASCII, so no name reaches a terminal as a control code. Invalid UTF-8 becomes U+FFFD.
inline void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', true, Json::error_handler_t::replace));
}

}  // namespace qj::tools
