#include "tools/completion/shells.hpp"

#include <algorithm>
#include <array>
#include <cstdio>

namespace qj::tools {
namespace {

struct Script {
  const char* shell;
  const char* text;
};

constexpr std::array kScripts{
#include "scripts.inc"
};

}  // namespace

std::vector<std::string> shell_names() {
  std::vector<std::string> names(kScripts.size());
  std::ranges::transform(kScripts, names.begin(), &Script::shell);
  return names;
}

void print_completion_script(const std::string& shell) {
  for (const Script& script : kScripts)
    if (script.shell == shell) std::fputs(script.text, stdout);
}

}  // namespace qj::tools
