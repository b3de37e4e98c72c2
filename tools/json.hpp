// JSON output, shared by the commands that offer --json.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace qj::tools {

using Json = nlohmann::ordered_json;

/// All ASCII, so no name reaches a terminal as a control code. Invalid UTF-8 becomes U+FFFD.
inline void print_json(const Json& json) {
  fmt::print("{}\n", json.dump(2, ' ', true, Json::error_handler_t::replace));
}

}  // namespace qj::tools
