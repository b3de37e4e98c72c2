#include "platform/processors.hpp"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <string>
#include <thread>

namespace qj::platform {
namespace {

namespace fs = std::filesystem;

/// In processors. Version 2 writes "quota period" or "max period" in one file; version 1 has two, and -1 for no limit.
double quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : std::numeric_limits<double>::infinity();
}

}  // namespace

int usable_processors(const fs::path& root) {
  cpu_set_t mask;
  const bool has_mask = sched_getaffinity(0, sizeof mask, &mask) == 0;
  double count = has_mask ? CPU_COUNT(&mask) : static_cast<int>(std::thread::hardware_concurrency());

  // Lines are "id:controllers:/path", and every ancestor's quota binds too.
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    fs::path group = root / "sys/fs/cgroup" / controllers;
    count = std::min(count, quota_of(group));
    for (const fs::path& part : fs::path(path).relative_path()) count = std::min(count, quota_of(group /= part));
  }
  return std::max(1, static_cast<int>(std::ceil(count)));
}

}  // namespace qj::platform
