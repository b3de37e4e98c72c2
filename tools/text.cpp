#include "tools/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace qj::tools {

std::string quote(std::string_view text) { return fmt::format("{:?}", text); }

std::string printable(std::string_view text) {
  const std::string quoted = quote(text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string size_text(std::uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string count_text(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string csv_field(std::string_view text) {
  std::string field = printable(text);
  const std::size_t first = field.find_first_not_of(' ');
  if (first != std::string::npos && std::string_view("=+-@").find(field[first]) != std::string_view::npos)
    field.insert(field.begin(), '\'');
  if (field.find_first_of(",;\"") == std::string::npos) return field;
  std::string enclosed = "\"";
  for (const char c : field) enclosed.append(c == '"' ? 2 : 1, c);
  return enclosed + '"';
}

Table::Table(std::vector<Column> columns, bool csv) : columns_(std::move(columns)), csv_(csv) {
  std::vector<std::string> names;
  names.reserve(columns_.size());
  for (const Column& column : columns_) names.push_back(column.name);
  print(names);
}

void Table::print(const std::vector<std::string>& cells) const {
  std::string line;
  for (std::size_t i = 0; i < columns_.size(); ++i) {
    if (i > 0) line += csv_ ? "," : "  ";
    const Column& column = columns_[i];
    const std::size_t width = std::max<std::size_t>(std::abs(column.width), column.name.size());
    if (csv_)
      line += csv_field(cells.at(i));
    else if (column.width < 0)
      line += fmt::format("{:<{}}", printable(cells.at(i)), width);
    else
      line += fmt::format("{:>{}}", printable(cells.at(i)), width);
  }
  line.erase(line.find_last_not_of(' ') + 1);
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

}  // namespace qj::tools
