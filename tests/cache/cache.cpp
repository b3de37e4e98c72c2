// Bytes by key: damage, trust, the size cap and archives. tests/runtime/builder.cpp has the faults that need compiling.
#include "cache/cache.hpp"

#include <sched.h>
#include <sys/mount.h>

#include <random>

#include "cache/maintenance.hpp"
#include "support/catch.hpp"
#include "support/child.hpp"
#include "support/files.hpp"
#include "support/scratch.hpp"

namespace qj::test {
namespace {

using namespace cache;
using namespace std::chrono_literals;
namespace fs = std::filesystem;

constexpr uid_t kStranger = 54321;

Entry entry(int number, std::string bytes = "code", std::string compiler = "cc 1", std::int64_t created = 0) {
  return {digest({std::to_string(number)}), std::move(compiler), "cpu", "kernel", created, std::move(bytes)};
}

std::string name_of(int number) { return file_name(entry(number).key, "cc 1"); }

std::string found(const Cache& cache, int number) {
  return cache.find(entry(number).key, "cc 1").value_or(entry(0, "a miss")).bytes;
}

void set_age(const fs::path& path, std::chrono::seconds age) {
  fs::last_write_time(path, fs::file_time_type::clock::now() - age);
}

struct Fixture {
  ScratchFolder scratch;
  fs::path folder = scratch / "cache";
  std::string warnings;
  Cache cache{{.folder = folder, .warn = [this](std::string_view message, auto) { warnings += message; }}};
};

TEST_CASE("The entry format is the documented one") {
  // The checksum is from the xxhash PyPI package.
  const std::string body = std::string(32, 'a') + "\ncc 1\ncpu\nkernel\n7\ncode";
  CHECK(encode({std::string(32, 'a'), "cc 1", "cpu", "kernel", 7, "code"}) ==
        "quantjit-entry 1\nf124cd9acad1fac59593623f5485e21d\n" + body);
  CHECK(digest({"ab", "c"}) != digest({"a", "bc"}));
}

TEST_CASE_METHOD(Fixture, "Any bytes come back as they were stored") {
  std::mt19937 random(1);
  for (int number = 0; number < 16; ++number) {
    std::string bytes(random() % (1U << number), '\0');
    for (char& byte : bytes) byte = static_cast<char>(random() % 4 == 0 ? '\n' : random());
    CHECK(found(cache, number) == "a miss");
    cache.store(entry(number, bytes));
    CHECK(found(cache, number) == bytes);
  }
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(Fixture, "Every cut, flipped bit, addition or swap is noticed") {
  cache.store(entry(1));
  cache.store(entry(2));
  const std::string good = read_text(folder / name_of(1));
  std::vector<std::string> spoiled{good + '\0', read_text(folder / name_of(2))};
  for (std::size_t at = 0; at < good.size(); ++at) {
    spoiled.push_back(good.substr(0, at));
    spoiled.emplace_back(good)[at] ^= static_cast<char>(1 << at % 8);
  }
  for (const std::string& text : spoiled) {
    write_text(folder / name_of(1), text);
    CHECK(found(cache, 1) == "a miss");
    CHECK(cache.find_all({entry(1).key}).empty());
  }
  CHECK_THAT(warnings, says(name_of(1) + ", which is damaged"));
}

TEST_CASE_METHOD(Fixture, "An entry that is listed but cannot be read is a quiet miss") {
  cache.require_writable();
  fs::create_symlink("gone", folder / name_of(1));      // ENOENT, as a network file system may give
  fs::create_symlink(name_of(2), folder / name_of(2));  // another error, in place of ESTALE
  REQUIRE(mkfifo((folder / name_of(3)).c_str(), 0600) == 0);
  for (const int number : {1, 2, 3}) {
    CHECK(found(cache, number) == "a miss");
    CHECK(cache.find_all({entry(number).key}).empty());
    cache.store(entry(number));
    CHECK(found(cache, number) == "code");
  }
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(Fixture, "Search folders come first, and are never changed") {
  const fs::path image = scratch / "image";
  Cache({.folder = image}).store(entry(1, "from the image"));
  write_text(image / name_of(2), "damaged");
  set_age(image / name_of(1), 1h);
  const auto before = fs::last_write_time(image / name_of(1));

  Cache both({.folder = folder, .search = {scratch / "absent", image}, .warn = cache.options().warn});
  both.store(entry(1, "our own"));
  both.store(entry(2, "our own"));
  CHECK(found(both, 1) == "from the image");
  CHECK(found(both, 2) == "our own");
  CHECK_THAT(warnings, says("absent, which cannot be read: No such file"));
  CHECK(prune(both, 0).removed.entries == 2);
  CHECK(names_in(image).size() == 2);
  CHECK((fs::last_write_time(image / name_of(1)) == before));
}

TEST_CASE_METHOD(Fixture, "What other users can write needs an opt-in") {
  cache.store(entry(1));
  const fs::path path = GENERATE(true, false) ? folder : folder / name_of(1);
  SECTION("anyone may write it") { fs::permissions(path, fs::perms::others_write, fs::perm_options::add); }
  SECTION("another group may write it") {
    if (geteuid() != 0) QJ_SKIP("only root can give files away");
    REQUIRE(chown(path.c_str(), 0, kStranger) == 0);
    fs::permissions(path, fs::perms::group_write, fs::perm_options::add);
  }
  SECTION("its owner could make it writable") {
    if (geteuid() != 0) QJ_SKIP("only root can give files away");
    REQUIRE(chown(path.c_str(), kStranger, kStranger) == 0);
    REQUIRE(chmod(path.c_str(), 0555) == 0);
  }
  CHECK(found(cache, 1) == "a miss");
  CHECK(cache.find_all({entry(1).key}).empty());
  CHECK_THAT(warnings, says(path.string() + ", which") && says("QUANTJIT_CACHE_TRUST"));
  CHECK_THAT(list(cache).at(0).reading.reason, says("QUANTJIT_CACHE_TRUST"));
  CHECK(export_archive(cache, scratch / "archive").entries == 0);
  if (path == folder) CHECK_THROWS_WITH(cache.store(entry(2)), says("QUANTJIT_CACHE_TRUST"));
  CHECK(found(Cache({.folder = folder, .trust_anyone = true}), 1) == "code");
}

TEST_CASE_METHOD(Fixture, "A read-only mount is trusted, whoever owns it") {
  const auto mount_read_only = [&] {
    return unshare(CLONE_NEWNS) == 0 && mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
           mount(folder.c_str(), folder.c_str(), nullptr, MS_BIND, nullptr) == 0 &&
           mount(nullptr, folder.c_str(), nullptr, MS_BIND | MS_REMOUNT | MS_RDONLY, nullptr) == 0;
  };
  cache.store(entry(1));
  if (!Child(mount_read_only).succeeds()) QJ_SKIP("this user cannot mount");
  for (const fs::path& path : {folder, folder / name_of(1)}) REQUIRE(chown(path.c_str(), kStranger, kStranger) == 0);
  CHECK(found(cache, 1) == "a miss");
  CHECK(Child([&] { return mount_read_only() && found(cache, 1) == "code"; }).succeeds());
}

TEST_CASE_METHOD(Fixture, "A cache made under any umask trusts itself") {
  CHECK(Child([&] {
          umask(0);
          cache.store(entry(1));
          return found(cache, 1) == "code";
        }).succeeds());
}

TEST_CASE_METHOD(Fixture, "The cap evicts the least recently used, and only our own files") {
  const std::string bytes(1000, 'x');
  const std::uint64_t size = encode(entry(0, bytes)).size();
  const std::set<std::string> foreign{"notes.qjk", name_of(50) + ".bak", name_of(50) + ".partial-x", "x" + name_of(50)};
  const std::set<std::string> abandoned{name_of(51) + ".lock", name_of(51) + ".partial-12"};
  cache.require_writable();
  for (const auto& names : {foreign, abandoned}) {
    for (const std::string& name : names) {
      write_text(folder / name, bytes);
      set_age(folder / name, 48h);
    }
  }
  write_text(folder / (name_of(52) + ".partial-12"), "being written");

  Cache capped({.folder = folder, .max_bytes = 4 * size + size / 2});
  for (int number = 0; number < 4; ++number) {
    capped.store(entry(number, bytes));
    set_age(folder / name_of(number), 100s - 1s * number);
  }
  CHECK(found(capped, 0) == bytes);
  capped.store(entry(4, bytes));
  CHECK_THROWS_WITH(capped.store(entry(5, std::string(5 * size, 'x'))), says("QUANTJIT_CACHE_SIZE"));

  std::set<std::string> expected = foreign;
  expected.insert({name_of(0), name_of(2), name_of(3), name_of(4), name_of(52) + ".partial-12"});
  CHECK(names_in(folder) == expected);
}

TEST_CASE_METHOD(Fixture, "The cap holds after every store, and most stores do not scan") {
  constexpr std::uint64_t kCap = 40'000;
  Cache capped({.folder = folder, .max_bytes = kCap});
  const fs::path bait = folder / (name_of(-1) + ".lock");  // a scan removes it
  std::mt19937 random(2);
  int scans = 0;
  for (int number = 0; number < 200; ++number) {
    capped.store(entry(number, std::string(random() % 400, 'x')));
    scans += fs::exists(bait) ? 0 : 1;
    write_text(bait, "");
    set_age(bait, 48h);
    std::uint64_t total = 0;
    for (const auto& file : fs::directory_iterator(folder)) total += file.file_size();
    REQUIRE(total <= kCap);
  }
  CHECK(scans < 40);
}

TEST_CASE_METHOD(Fixture, "Listing changes nothing, and pruning removes damage first") {
  CHECK(list(cache).empty());
  CHECK(prune(cache, 0).removed.entries == 0);
  CHECK_FALSE(fs::exists(folder));
  for (const int number : {1, 2, 3}) cache.store(entry(number));
  write_text(folder / name_of(3), "damaged");
  set_age(folder / name_of(2), 1h);
  for (const Listed& file : list(cache))
    CHECK((file.reading.fault == Reading::Fault::damaged) == (file.path == folder / name_of(3)));

  const Eviction eviction = prune(cache, fs::file_size(folder / name_of(1)));
  CHECK(eviction.removed.entries == 2);
  CHECK(eviction.kept.entries == 1);
  CHECK(names_in(folder) == std::set{name_of(1)});
}

TEST_CASE_METHOD(Fixture, "An archive carries a cache whole, or is refused before anything is stored") {
  cache.store(entry(1, "end 1\n", "cc 1", 5));
  cache.store(entry(1, "newer", "cc 2", 6));
  const fs::path archive = scratch / "archive";
  CHECK(export_archive(cache, archive).entries == 2);
  const std::string good = read_text(archive);

  Cache other({.folder = scratch / "other"});
  const auto refuse = [&](const std::string& text, const std::string& cause) {
    write_text(archive, text);
    CHECK_THROWS_WITH(import_archive(other, archive), says(archive.string()) && says(cause));
  };
  for (std::size_t at = 0; at < good.size(); ++at) {
    std::string flipped = good;
    flipped[at] ^= static_cast<char>(1 << at % 8);
    refuse(flipped, "");
    refuse(good.substr(0, at), at < 17 ? "not a quantjit cache archive" : "cut off");
  }
  refuse("quantjit-archive 2\nend 0\n", "another version");
  const std::string escaping = encode({"../" + std::string(29, 'a'), "cc 1", "cpu", "kernel", 0, "code"});
  refuse("quantjit-archive 1\n" + std::to_string(escaping.size()) + "\n" + escaping + "end 1\n", "damaged in entry 1");
  write_text(archive, good);
  Cache small({.folder = scratch / "other", .max_bytes = 200});
  CHECK_THROWS_WITH(import_archive(small, archive), says("QUANTJIT_CACHE_SIZE"));
  CHECK(names_in(scratch.path()) == std::set<std::string>{"archive", "cache"});

  CHECK(import_archive(other, archive).entries == 2);
  const std::vector<Entry> entries = other.find_all({entry(1).key});
  REQUIRE(entries.size() == 2);
  CHECK(entries[0].bytes == "newer");
  CHECK(entries[1].bytes == "end 1\n");
}

}  // namespace
}  // namespace qj::test
