// A function run in a process of its own.
#pragma once

#include <grp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <exception>
#include <functional>
#include <iostream>

namespace qj::test {

/// Catch2's checks do not reach across a fork, so `body` returns whether all went well. Killed if it is not waited for.
class Child {
 public:
  explicit Child(const std::function<bool()>& body) : id_(fork()) {
    if (id_ != 0) return;
    constexpr unsigned kHungSeconds = 100;
    alarm(kHungSeconds);
    try {
      _exit(body() ? 0 : 1);
    } catch (const std::exception& error) {
      std::cerr << "in a child process: " << error.what() << '\n';
      _exit(1);
    }
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (id_ > 0 && kill(id_, SIGKILL) == 0) succeeds();
  }

  void signal(int number) const {
    if (id_ > 0) kill(id_, number);
  }

  /// Waits until it ends, or until it stops itself.
  bool succeeds() {
    int status = -1;
    if (id_ > 0) waitpid(id_, &status, WUNTRACED);
    if (!WIFSTOPPED(status)) id_ = -1;
    return status == 0;
  }

 private:
  pid_t id_;
};

/// For a child of root. The id need not have an account.
inline bool become_user(uid_t id) { return setgroups(0, nullptr) == 0 && setgid(id) == 0 && setuid(id) == 0; }

}  // namespace qj::test
