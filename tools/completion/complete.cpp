#include "tools/completion/complete.hpp"

#include <strings.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <set>
#include <span>

#include "tools/completion/placeholders.hpp"

namespace qj::tools {
namespace {

constexpr int kWantsFile = 3;

/// What the finished words of a line have settled.
struct Line {
  const CLI::App* command;
  std::set<const CLI::Option*> given{};
  const CLI::Option* awaiting_value = nullptr;
  std::string model{};

  /// Null if there is no such option. `word` may go on with "=VALUE".
  [[nodiscard]] const CLI::Option* option(const std::string& word) const {
    return command->get_option_no_throw(word.substr(0, word.find('=')));
  }

  /// Null if all are filled.
  [[nodiscard]] const CLI::Option* next_positional() const {
    for (const CLI::Option* option : command->get_options())
      if (option->get_positional() && (!given.contains(option) || option->get_expected_max() > 1)) return option;
    return nullptr;
  }

  [[nodiscard]] bool allows(const CLI::Option& option) const {
    if (given.contains(&option) && option.get_expected_max() <= 1) return false;
    return std::ranges::none_of(option.get_excludes(), [&](const CLI::Option* other) { return given.contains(other); });
  }

  void take(const std::string& word) {
    if (awaiting_value != nullptr) {
      awaiting_value = nullptr;
    } else if (word.starts_with('-')) {
      const CLI::Option* const named = option(word);
      if (named == nullptr) return;
      given.insert(named);
      if (named->get_expected_min() > 0 && word.find('=') == std::string::npos) awaiting_value = named;
    } else if (const CLI::Option* const positional = next_positional()) {
      given.insert(positional);
      if (positional->get_name() == "model") model = word;
    } else {
      for (const CLI::App* below : command->get_subcommands({}))
        if (below->check_name(word)) command = below;
    }
  }
};

void offer(const std::string& typed, const std::string& candidate, const std::string& help = "") {
  if (strncasecmp(typed.c_str(), candidate.c_str(), typed.size()) == 0)
    std::printf("%s%s%s\n", candidate.c_str(), help.empty() ? "" : "\t", help.c_str());
}

/// The value begins at `start` of the word. Only its last item is completed, and what is before that stays.
int offer_values(const Line& line, const CLI::Option& option, const std::string& typed, std::size_t start = 0) {
  std::string kind = option.get_type_name();
  if (kind == placeholder::kFile) return kWantsFile;
  std::string separators = kind.find("[:") == std::string::npos ? "" : ":";
  if (kind.ends_with(placeholder::kListEnd)) {
    kind.resize(kind.size() - placeholder::kListEnd.size());
    separators += ',';
  }
  const std::string kept = typed.substr(0, std::max(start, typed.find_last_of(separators) + 1));
  for (const std::string& value : placeholder::values(kind, line.model)) offer(typed, kept + value);
  return 0;
}

}  // namespace

int complete(const CLI::App& app, const std::vector<std::string>& words) {
  Line line{&app};
  for (const std::string& word : std::span(words).first(words.size() - 1)) line.take(word);
  const std::string& typed = words.back();

  if (line.awaiting_value != nullptr) return offer_values(line, *line.awaiting_value, typed);
  if (!typed.starts_with('-')) {
    if (const CLI::Option* const positional = line.next_positional(); positional != nullptr && line.allows(*positional))
      return offer_values(line, *positional, typed);
    const std::vector<const CLI::App*> commands = line.command->get_subcommands({});
    for (const CLI::App* command : commands) offer(typed, command->get_name(), command->get_description());
    if (!commands.empty()) return 0;
  } else if (const std::size_t equals = typed.find('='); equals != std::string::npos) {
    const CLI::Option* const option = line.option(typed);
    return option == nullptr ? 0 : offer_values(line, *option, typed, equals + 1);
  }
  for (const CLI::Option* option : line.command->get_options())
    if (line.allows(*option))
      for (const std::string& name : option->get_lnames()) offer(typed, "--" + name, option->get_description());
  return 0;
}

}  // namespace qj::tools
