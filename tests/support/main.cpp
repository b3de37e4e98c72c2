// The entry point of every test program.
#define CATCH_CONFIG_RUNNER
#define CATCH_CONFIG_CONSOLE_WIDTH 120  // NOLINT(modernize-macro-to-enum): keeps a plan on one line
#include "support/catch.hpp"
#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
using Listener = Catch::EventListenerBase;
#else
using Listener = Catch::TestEventListenerBase;
#endif

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "support/scratch.hpp"

namespace {

bool skipped = false;
bool checked = false;

struct NoteChecks : Listener {
  using Listener::Listener;
  void testRunEnded(const Catch::TestRunStats& stats) override { checked = stats.totals.assertions.total() > 0; }
};

}  // namespace

CATCH_REGISTER_LISTENER(NoteChecks)

void qj::test::note_skip(const std::string& reason) {
  skipped = true;
  std::cout << "SKIPPED: " << Catch::getResultCapture().getCurrentTestName() << ": " << reason << '\n';
}

int main(int argc, char** argv) {
  // A program run by hand obeys the settings that it is given, but the default cache is never the user's.
  static const qj::test::ScratchFolder cache;
  setenv("XDG_CACHE_HOME", cache.path().c_str(), 1);
  const int failures = std::min(Catch::Session().run(argc, argv), 1);
  return failures == 0 && skipped && !checked ? qj::test::kSkippedStatus : failures;
}
