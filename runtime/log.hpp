// Messages and progress, for the host program's callbacks or else for stderr.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>
#include <memory>
#include <string_view>

namespace qj {

/// Safe from any thread. The callbacks run one at a time.
class Log {
 public:
  Log(qj_log_level threshold, const qj_library_options& callbacks);
  Log(const Log&) = delete;
  Log& operator=(const Log&) = delete;
  ~Log();

  void debug(std::string_view message) const { write(QJ_LOG_DEBUG, message); }
  void info(std::string_view message) const { write(QJ_LOG_INFO, message); }
  void warn(std::string_view message) const { write(QJ_LOG_WARN, message); }
  void error(std::string_view message) const { write(QJ_LOG_ERROR, message); }
  /// Gives only the first warning on a topic. Without a topic, drops repeats of the same message.
  void warn_once(std::string_view message, std::string_view topic = {}) const;
  /// At the info level, whatever the threshold: the user asked for the trace by name.
  void trace(std::string_view message) const;
  void progress(std::size_t compiled, std::size_t to_compile) const;
  /// Once this returns the callbacks are never called again, and messages go to stderr.
  void drop_callbacks() const;

 private:
  void write(qj_log_level level, std::string_view message) const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace qj
