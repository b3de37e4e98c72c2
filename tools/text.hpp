// Text for people and scripts. Names from files are untrusted, so all of them pass through here on their way out.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace qj::tools {

/// In double quotes, with control characters and invalid UTF-8 escaped.
std::string quote(std::string_view text);
/// As `quote`, without the quotes.
std::string printable(std::string_view text);
/// "1.5 MiB"
std::string size_text(std::uint64_t bytes);
/// "1 kernel", "2 kernels"
std::string count_text(std::uint64_t count, std::string_view noun);

/// Prints rows to stdout as they come, aligned or as CSV.
class Table {
 public:
  struct Column {
    std::string name;
    int width = 0;  // negative for text, which is aligned left
  };

  /// Prints the heading.
  Table(std::vector<Column> columns, bool csv);
  void print(const std::vector<std::string>& cells) const;

 private:
  std::vector<Column> columns_;
  bool csv_;
};

/// One CSV field, which no spreadsheet takes for a formula.
std::string csv_field(std::string_view text);

}  // namespace qj::tools
