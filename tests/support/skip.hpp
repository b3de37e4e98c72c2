// Reporting a test that cannot run on this machine.
#pragma once

#include <string>

namespace qj::test {

inline constexpr int kSkippedStatus = 4;  // the SKIP_RETURN_CODE in tests/CMakeLists.txt

/// Prints the reason. If the program then checks nothing at all, it exits with kSkippedStatus.
void note_skip(const std::string& reason);

}  // namespace qj::test

/// Leaves the test case.
#define QJ_SKIP(reason) return ::qj::test::note_skip(reason)
