// Library options whose callbacks record what they are told.
#pragma once

#include <quantjit/quantjit.h>

#include <string>
#include <utility>
#include <vector>

namespace qj::test {

struct Watcher {
  std::vector<std::string> messages;
  std::vector<std::pair<std::size_t, std::size_t>> progress;

  /// Valid for as long as `settings` is.
  qj_library_options options(const std::vector<qj_setting>& settings = {}) {
    return {.size = sizeof(qj_library_options),
            .settings = settings.data(),
            .setting_count = settings.size(),
            .log = [](void* self, qj_log_level, const char* text) { of(self).messages.emplace_back(text); },
            .progress = [](void* self, size_t done, size_t all) { of(self).progress.emplace_back(done, all); },
            .user = this};
  }

 private:
  static Watcher& of(void* self) { return *static_cast<Watcher*>(self); }
};

}  // namespace qj::test
