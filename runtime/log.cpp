#include "runtime/log.hpp"

#include <pthread.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <mutex>
#include <set>
#include <string>

namespace qj {
namespace {

/// Recursive, because a callback may call the library. One for the process, so that a forked child can replace it:
/// the thread that held it may not exist there.
std::recursive_mutex turn;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { std::construct_at(&turn); });

constexpr std::array kSpdlogLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};

}  // namespace

struct Log::State {
  qj_log_level threshold;
  qj_library_options callbacks;
  // Not in spdlog's registry, and free of its global lock, so nothing here is destroyed at exit.
  spdlog::logger standard_error{"quantjit", std::make_shared<spdlog::sinks::stderr_sink_st>()};
  std::set<std::string, std::less<>> warned{};

  void deliver(qj_log_level level, std::string_view message) {
    const std::scoped_lock lock(turn);
    if (callbacks.log != nullptr)
      callbacks.log(callbacks.user, level, std::string(message).c_str());
    else
      standard_error.log(kSpdlogLevels.at(level), spdlog::string_view_t(message.data(), message.size()));
  }
};

Log::Log(qj_log_level threshold, const qj_library_options& callbacks) : state_(new State{threshold, callbacks}) {
  state_->standard_error.set_pattern("%n: %l: %v");
  state_->standard_error.set_level(spdlog::level::debug);
}

Log::~Log() = default;

void Log::write(qj_log_level level, std::string_view message) const {
  if (level >= state_->threshold) state_->deliver(level, message);
}

void Log::warn_once(std::string_view message, std::string_view topic) const {
  const std::scoped_lock lock(turn);
  if (state_->warned.emplace(topic.empty() ? message : topic).second) warn(message);
}

void Log::trace(std::string_view message) const { state_->deliver(QJ_LOG_INFO, message); }

void Log::progress(std::size_t compiled, std::size_t to_compile) const {
  const std::scoped_lock lock(turn);
  if (state_->callbacks.progress != nullptr) state_->callbacks.progress(state_->callbacks.user, compiled, to_compile);
}

void Log::drop_callbacks() const {
  const std::scoped_lock lock(turn);
  state_->callbacks = {};
}

}  // namespace qj
