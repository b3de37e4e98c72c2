// `quantjit cache`: the library's cache maintenance, reported in words.
#include <fmt/chrono.h>
#include <fmt/format.h>

#include <ctime>
#include <stdexcept>

#include "tools/commands/commands.hpp"
#include "tools/json.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

std::string usage_text(const Json& count, const Json& bytes) {
  return fmt::format("{} ({})", count_text(count, "kernel"), size_text(bytes));
}

void print_entries(const Json& entries) {
  if (entries.empty()) return;
  const Table table({{"target", -10}, {"compiler", -12}, {"size", 10}, {"last_used", -16}, {"kernel", -1}}, false);
  for (const Json& entry : entries) {
    const std::string used = fmt::format("{:%Y-%m-%d %H:%M}", fmt::localtime(entry.at("used").get<std::time_t>()));
    table.print({entry.at("target"), entry.at("compiler"), size_text(entry.at("bytes")), used, entry.at("name")});
  }
}

void print_report(const CacheOptions& options, const Json& report, const Json& faults) {
  print_entries(report.value("entries", Json::array()));
  for (const Json& fault : faults) fmt::print("{}: {}\n", text_at(fault, "path"), text_at(fault, "reason"));
  const std::string usage = usage_text(report.at("count"), report.at("bytes"));
  std::string folder = text_at(report, "folder");
  if (folder.empty()) folder = "No cache folder (set QUANTJIT_CACHE_DIR)";
  switch (options.action) {
    case QJ_CACHE_LIST: fmt::print("{}: {}\n", folder, usage); break;
    case QJ_CACHE_VERIFY: fmt::print("{}: {} verified\n", folder, usage); break;
    case QJ_CACHE_PRUNE:
      fmt::print("{}: removed {}, kept {}\n", folder, usage_text(report.at("removed"), report.at("removed_bytes")),
                 usage);
      break;
    case QJ_CACHE_EXPORT: fmt::print("Exported {} to {}\n", usage, printable(options.archive)); break;
    case QJ_CACHE_IMPORT: fmt::print("Imported {} into {}\n", usage, folder); break;
  }
}

}  // namespace

void cache(const CacheOptions& options) {
  const Json report = Json::parse(open_library().manage_cache(options.action, options.archive, options.keep_bytes));
  const Json faults = report.value("faults", Json::array());
  options.json ? print_json(report) : print_report(options, report, faults);
  if (options.action == QJ_CACHE_VERIFY && !faults.empty())
    throw std::runtime_error(fmt::format("the cache has {}; `quantjit cache prune` removes damaged kernels",
                                         count_text(faults.size(), "fault")));
}

}  // namespace qj::tools
