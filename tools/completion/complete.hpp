// Completes a command line from the grammar itself.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace CLI {
class App;
}

namespace qj::tools {

/// The scripts run `quantjit __complete WORD...`, with the words up to the cursor. The last may be empty.
inline constexpr std::string_view kCompleteCommand = "__complete";

/// Prints what the last word may become, one to a line, with any help after a tab. Returns the exit status: 0, or 3 if
/// the word is a file's name, which the shell completes better.
int complete(const CLI::App& app, const std::vector<std::string>& words);

}  // namespace qj::tools
