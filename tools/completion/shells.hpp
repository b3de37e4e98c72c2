// The shells' completion scripts. They know no option: each asks the command, through complete.hpp.
#pragma once

#include <string>
#include <vector>

namespace qj::tools {

std::vector<std::string> shell_names();
void print_completion_script(const std::string& shell);

}  // namespace qj::tools
