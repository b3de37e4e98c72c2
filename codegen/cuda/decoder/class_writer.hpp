// Writes a generated class as straight-line methods, naming each distinct value once and counting its instructions.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace qj::cuda {

class ClassWriter {
 public:
  void begin_method(std::string_view signature);
  void end_method();

  /// A constant of the current method. Asking again for the same expression gives the same name, at no cost.
  std::string let(std::string_view type, std::string_view hint, const std::string& expression, int instructions = 1);
  /// Likewise, but a member: set here, and used by the methods that are called later.
  std::string keep(std::string_view type, std::string_view hint, const std::string& expression, int instructions = 1);
  /// For a value that `key` identifies. Its expression, and all that it is made of, is written only the first time.
  std::string keep_as(const std::string& key, std::string_view type, std::string_view hint, int instructions,
                      const std::function<std::string()>& expression);
  void count(int instructions) { instructions_ += instructions; }
  void statement(std::string_view text, int instructions = 0);

  [[nodiscard]] const std::string& methods() const { return methods_; }
  [[nodiscard]] const std::string& members() const { return members_; }
  [[nodiscard]] int instructions() const { return instructions_; }

 private:
  std::string fresh_name(std::string_view hint);

  std::string methods_;
  std::string members_;
  std::map<std::string, std::string> locals_;  // by expression
  std::map<std::string, std::string> kept_;
  std::map<std::string, int, std::less<>> uses_of_hint_;
  int instructions_ = 0;
};

}  // namespace qj::cuda
