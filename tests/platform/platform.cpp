// Files, locks, shared libraries and the processor count.
#include <sched.h>
#include <sys/stat.h>

#include "platform/file.hpp"
#include "platform/file_lock.hpp"
#include "platform/processors.hpp"
#include "platform/shared_library.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/files.hpp"
#include "support/scratch.hpp"

namespace qj::test {
namespace {

using namespace platform;
namespace fs = std::filesystem;

TEST_CASE("A file appears whole or not at all") {
  const ScratchFolder folder;
  write_text(folder / "y", "old");
  AtomicFile(folder / "y").write("abandoned");
  CHECK(names_in(folder.path()) == std::set<std::string>{"y"});

  AtomicFile file(folder / "y");
  file.write("one ");
  file.write("two");
  CHECK(read_text(folder / "y") == "old");
  file.publish();
  CHECK(MappedFile(folder / "y").bytes() == "one two");
  CHECK(names_in(folder.path()) == std::set<std::string>{"y"});
}

TEST_CASE("An output follows a link, and executable code replaces it") {
  const ScratchFolder folder;
  write_text(folder / "target", "old");
  fs::create_symlink("target", folder / "link");
  write_file(folder / "link", "output");
  write_file(folder / "link", "code", AtomicFile::Role::executable);
  CHECK(read_text(folder / "target") == "output");
  CHECK(read_text(folder / "link") == "code");
}

TEST_CASE("What is not a regular file is refused by name, without blocking") {
  const ScratchFolder folder;
  REQUIRE(mkfifo((folder / "pipe").c_str(), 0600) == 0);
  CHECK_THROWS_WITH(MappedFile(folder / "pipe"), says("pipe, which is not a regular file"));
  CHECK_THROWS_WITH(AtomicFile(folder / "pipe"), says("pipe, which is not a regular file"));
  CHECK_THROWS_WITH(MappedFile(folder.path()), says("Is a directory"));
  CHECK_THROWS_WITH(MappedFile(folder / "absent"), says("absent: No such file"));
  CHECK_THROWS_WITH(AtomicFile(folder / "absent/y"), says("absent/y: No such file"));
  write_text(folder / "empty", "");
  CHECK(MappedFile(folder / "empty").bytes().empty());
}

TEST_CASE("A lock excludes threads and processes, and leaves no file") {
  const ScratchFolder folder;
  {
    const auto held = FileLock::try_lock(folder / "lock");
    REQUIRE(held);
    CHECK_FALSE(FileLock::try_lock(folder / "lock"));
    CHECK(Child([&] { return !FileLock::try_lock(folder / "lock"); }).succeeds());
  }
  CHECK(names_in(folder.path()).empty());
  CHECK(FileLock::try_lock(folder / "lock"));
}

TEST_CASE("A shared library gives its functions, or says what is missing") {
  const SharedLibrary maths("libm.so.6");
  CHECK(maths.function<double(double)>("sqrt")(9) == 3);
  CHECK(fs::exists(maths.path()));
  CHECK(maths.find("no_such_function") == nullptr);
  CHECK_THROWS_WITH(maths.function<void()>("no_such_function"), says("no_such_function"));
  CHECK_THROWS_WITH(SharedLibrary("libno-such-library.so"), says("libno-such-library.so"));
}

TEST_CASE("The processor count respects affinity and control groups") {
  const ScratchFolder root;
  CHECK(Child([&] {
          cpu_set_t one{};
          CPU_SET(sched_getcpu(), &one);
          return sched_setaffinity(0, sizeof one, &one) == 0 && usable_processors(root.path()) == 1;
        }).succeeds());

  const int all = usable_processors(root.path());
  if (all < 2) QJ_SKIP("a quota cannot be told from one processor");
  const fs::path groups = root / "sys/fs/cgroup";
  SECTION("version 2") {
    write_text(root / "proc/self/cgroup", "0::/pod/box\n");
    write_text(groups / "pod/box/cpu.max", "max 100000\n");
    CHECK(usable_processors(root.path()) == all);
    write_text(groups / "pod/cpu.max", "150000 100000\n");
    CHECK(usable_processors(root.path()) == 2);
    write_text(groups / "cpu.max", "20000 100000\n");
  }
  SECTION("version 1") {
    write_text(root / "proc/self/cgroup", "5:memory:/box\n4:cpu,cpuacct:/box\n");
    write_text(groups / "cpu,cpuacct/box/cpu.cfs_period_us", "100000\n");
    write_text(groups / "cpu,cpuacct/box/cpu.cfs_quota_us", "-1\n");
    CHECK(usable_processors(root.path()) == all);
    write_text(groups / "cpu,cpuacct/box/cpu.cfs_quota_us", "100000\n");
  }
  CHECK(usable_processors(root.path()) == 1);
}

}  // namespace
}  // namespace qj::test
