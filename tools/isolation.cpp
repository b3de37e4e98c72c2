#include "tools/isolation.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <utility>

namespace qj::tools {
namespace {

// A message is one of these, its text and a NUL.
constexpr char kStep = 's';
constexpr char kReturned = 'r';
constexpr char kThrew = 't';

template <class Result>
Result checked(Result result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

[[noreturn]] void be_child(const std::function<std::string(const Announce&)>& work, int pipe) {
  const auto send = [pipe](char kind, const std::string& text) { dprintf(pipe, "%c%s%c", kind, text.c_str(), '\0'); };
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // or a hung kernel would keep the card after the command is stopped
  constexpr rlimit kNoCore{};
  setrlimit(RLIMIT_CORE, &kNoCore);
  try {
    send(kReturned, work([&](const std::string& step) { send(kStep, step); }));
  } catch (const std::exception& error) {
    send(kThrew, error.what());
  }
  _exit(0);
}

/// Until the child has said how it ended, closed the pipe, or overrun a step.
Outcome listen(int pipe, std::chrono::seconds step_limit) {
  Outcome outcome;
  for (std::string message;;) {
    pollfd wanted{.fd = pipe, .events = POLLIN, .revents = 0};
    const int wait = outcome.step.empty() ? -1 : static_cast<int>(std::chrono::milliseconds(step_limit).count());
    if (checked(poll(&wanted, 1, wait), "poll") == 0) return {Outcome::End::hung, "", outcome.step};
    char letter = 0;
    if (checked(read(pipe, &letter, 1), "read") == 0) return outcome;
    if (letter != '\0') {
      message += letter;
    } else if (message.front() == kStep) {
      outcome.step = std::exchange(message, "").substr(1);
    } else {
      return {message.front() == kThrew ? Outcome::End::threw : Outcome::End::returned, message.substr(1),
              outcome.step};
    }
  }
}

}  // namespace

Outcome run_isolated(const std::function<std::string(const Announce&)>& work, std::chrono::seconds step_limit) {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "pipe");
  std::fflush(nullptr);
  const pid_t child = checked(fork(), "fork");
  if (child == 0) be_child(work, ends[1]);
  close(ends[1]);
  Outcome outcome = listen(ends[0], step_limit);
  close(ends[0]);

  if (outcome.end == Outcome::End::hung) kill(child, SIGKILL);
  int status = 0;
  waitpid(child, &status, 0);
  if (outcome.end == Outcome::End::died)
    outcome.text = WIFSIGNALED(status) ? fmt::format("signal {}, {}", WTERMSIG(status), strsignal(WTERMSIG(status)))
                                       : fmt::format("exit status {}", WEXITSTATUS(status));
  return outcome;
}

}  // namespace qj::tools
