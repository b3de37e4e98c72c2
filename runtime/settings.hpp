// What the user may set, and the one table that declares it.
#pragma once

#include <quantjit/quantjit.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/problem.hpp"

namespace qj {

enum class PrefillMode : std::uint8_t { automatic, mmq, cublas };

/// When a GPU matmul dequantizes its weights and calls cuBLAS.
struct PrefillRules {
  PrefillMode prefill_mode = PrefillMode::mmq;
  int min_batch = 0;
  int max_scratch_mib = 0;

  bool operator==(const PrefillRules&) const = default;
};

/// How many of the routed experts the CPU takes, where their weights are in host memory.
struct CpuShare {
  bool automatic = false;
  double fraction = 0;  // otherwise

  [[nodiscard]] bool is_off() const { return !automatic && fraction == 0; }
};

/// Paths are absolute, and an empty path or string is not set.
struct Settings : Preferences, PrefillRules {
  std::filesystem::path cache_dir;
  std::vector<std::filesystem::path> cache_search;
  bool cache_trust = false;
  std::uint64_t cache_max_bytes = 0;
  bool no_compile = false;
  std::filesystem::path nvrtc;   // the library, or a folder that holds it
  std::filesystem::path cublas;  // likewise
  std::vector<std::filesystem::path> cuda_search;
  int threads = 1;
  std::string target;  // a backend compiles for it if it is one of that backend's target names
  std::string card;    // a GPU's model name
  std::string plan;    // the API puts it in each Request that it applies to
  CpuShare cpu_share;
  qj_log_level log_level = QJ_LOG_WARN;
  bool trace = false;
  std::filesystem::path dump_dir;
};

/// Of every backend.
std::vector<std::string> target_names();

/// The defaults, overridden by the environment, overridden by `overrides`. An invalid variable adds one of the
/// `warnings`; an invalid override throws std::invalid_argument.
Settings read_settings(std::span<const qj_setting> overrides, std::vector<std::string>& warnings);

struct SettingText {
  std::string name;
  std::string range;
  std::string fallback;
  std::string help;
  std::string value;
};

/// Every setting, with the value that it has in `settings`.
std::vector<SettingText> describe(const Settings& settings);

}  // namespace qj
