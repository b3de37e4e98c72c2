#include "runtime/settings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <strings.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <variant>

#include "platform/processors.hpp"
#include "runtime/cuda/backend.hpp"
#include "runtime/host/backend.hpp"

namespace qj {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxThreads = 1024;
constexpr std::string_view kNone = "none";

/// A set-user-ID program must not let its caller choose the code that it loads.
const char* variable(const char* name) { return secure_getenv(name); }

std::string default_cache_folder() {
  // The XDG specification says to ignore a relative path.
  for (const auto& [name, below] : {std::pair{"XDG_CACHE_HOME", "quantjit"}, {"HOME", ".cache/quantjit"}})
    if (const char* base = variable(name); base != nullptr && base[0] == '/') return fs::path(base) / below;
  return {};
}

std::string default_threads() { return std::to_string(std::min(platform::usable_processors(), kMaxThreads)); }

// In the order of each enumeration.
constexpr auto words_for(qj_log_level /*kind*/) { return std::array{"debug", "info", "warn", "error"}; }
constexpr auto words_for(Accumulate /*kind*/) { return std::array{"auto", "f32", "f16"}; }
constexpr auto words_for(PrefillMode /*kind*/) { return std::array{"auto", "mmq", "cublas"}; }

template <class T>
concept Word = std::is_enum_v<T>;

/// An integer from `least` to `most`, in steps.
struct Count {
  int Settings::* member;
  int least;
  int most;
  int step = 1;
};

/// A field's type says how it is read and shown.
using Member = std::variant<bool Settings::*, Count, std::uint64_t Settings::*, qj_log_level Settings::*,
                            Accumulate Settings::*, PrefillMode Settings::*, CpuShare Settings::*,
                            std::string Settings::*, fs::path Settings::*, std::vector<fs::path> Settings::*>;

struct Setting {
  const char* name;
  Member member;
  std::string_view range;
  std::string_view fallback;  // a value, kNone, or words for what `detect` gives
  std::string_view help;
  std::string (*detect)() = nullptr;
  std::vector<std::string> (*choices)() = nullptr;
};

// docs/settings.md repeats this table, and a test keeps the two equal.
constexpr std::array kSettings{
    Setting{"QUANTJIT_CACHE_DIR", &Settings::cache_dir, "a folder", "$XDG_CACHE_HOME/quantjit or ~/.cache/quantjit",
            "Where compiled kernels are kept", default_cache_folder},
    Setting{"QUANTJIT_CACHE_SEARCH", &Settings::cache_search, "folders separated by colons", kNone,
            "Read-only caches, searched ahead of the writable one"},
    Setting{"QUANTJIT_CACHE_SIZE", &Settings::cache_max_bytes, "bytes above 0, with an optional K, M, G or T", "1G",
            "The cap on the writable cache; the least recently used kernels go first"},
    Setting{"QUANTJIT_CACHE_TRUST", &Settings::cache_trust, "0 or 1", "0",
            "Run kernels from caches that other users can write"},
    Setting{"QUANTJIT_NO_COMPILE", &Settings::no_compile, "0 or 1", "0",
            "Fail on a kernel that is not cached, in place of compiling it"},
    Setting{"QUANTJIT_NVRTC", &Settings::nvrtc, "a file or folder", kNone,
            "The NVRTC library to use, in place of searching for one"},
    Setting{"QUANTJIT_CUBLAS", &Settings::cublas, "a file or folder", kNone,
            "The cuBLAS library to use, in place of searching for one"},
    Setting{"QUANTJIT_CUDA_SEARCH", &Settings::cuda_search, "folders separated by colons", kNone,
            "Where the search for NVRTC and cuBLAS begins"},
    Setting{"QUANTJIT_THREADS", Count{&Settings::threads, 1, kMaxThreads}, "1 to 1024",
            "the processors that affinity and cgroups allow", "Threads for compiling and for CPU kernels",
            default_threads},
    Setting{"QUANTJIT_TARGET", &Settings::target, "a target's name", kNone,
            "What devices of that kind (CPU or GPU) compile for, in place of the detected target", nullptr,
            target_names},
    Setting{"QUANTJIT_CARD", &Settings::card, "a card's name, such as GeForce GTX 1660", kNone,
            "GPUs are planned as that card's class of their target, in place of their own"},
    Setting{"QUANTJIT_PLAN", &Settings::plan, "a plan as the trace shows it, or some of its words", kNone,
            "Matmuls use only plans that have all of these words"},
    Setting{"QUANTJIT_ACCUMULATE", &Settings::accumulate, "auto, f32 or f16", "auto",
            "The type in which tensor cores sum f16 products; f16 sums are promoted to f32 every few steps"},
    Setting{"QUANTJIT_INT8", &Settings::int8, "0 or 1", "1",
            "Allow plans that round activations to 8 bits, or both operands to bf16 on [AMX](host-kernels.md#amx)"},
    Setting{"QUANTJIT_MAX_TOKEN_TILE", Count{&Settings::max_token_tile, 0, 128, 32}, "0, 32, 64, 96 or 128", "0",
            "The most tokens in a GPU plan's tile; 0, or a cap that no plan fits, is no cap"},
    Setting{"QUANTJIT_PREFILL_MODE", &Settings::prefill_mode, "auto, mmq or cublas", "auto",
            "How a GPU multiplies many tokens: as the cost model says, by fused kernels only, or through cuBLAS"},
    Setting{"QUANTJIT_PREFILL_MIN_BATCH", Count{&Settings::min_batch, 512, 1048576}, "512 to 1048576", "1024",
            "The fewest tokens for the cuBLAS route"},
    Setting{"QUANTJIT_PREFILL_MAX_SCRATCH_MIB", Count{&Settings::max_scratch_mib, 1, 65536}, "1 to 65536", "512",
            "The cap on that route's workspace, in MiB; it works in panels that fit"},
    Setting{"QUANTJIT_CPU_SHARE", &Settings::cpu_share, "off, auto or a fraction from 0 to 1", "off",
            "How many of the routed experts the CPU multiplies, where a GPU's experts are in host memory"},
    Setting{"QUANTJIT_LOG", &Settings::log_level, "debug, info, warn or error", "warn",
            "The least severe messages that are logged"},
    Setting{"QUANTJIT_TRACE", &Settings::trace, "0 or 1", "0",
            "Log every launch, with its problem, token count and plan"},
    Setting{"QUANTJIT_DUMP_DIR", &Settings::dump_dir, "a folder", kNone,
            "Where to write the source of each kernel that is prepared or prewarmed"},
};

// ---- Each parse() leaves its field as it was if the text, which is not empty, is invalid.

std::optional<std::size_t> index_among(const std::string& text, std::span<const char* const> words) {
  const auto found = std::ranges::find_if(words, [&](const char* word) { return strcasecmp(word, text.c_str()) == 0; });
  return found == words.end() ? std::nullopt : std::optional<std::size_t>(found - words.begin());
}

bool parse(const std::string& text, bool& flag) {
  const auto index = index_among(text, std::array{"0", "1", "false", "true", "off", "on", "no", "yes"});
  if (index) flag = *index % 2 == 1;
  return index.has_value();
}

template <Word Kind>
bool parse(const std::string& text, Kind& word) {
  const auto index = index_among(text, words_for(word));
  if (index) word = static_cast<Kind>(*index);
  return index.has_value();
}

bool parse(const std::string& text, std::uint64_t& bytes) {
  constexpr std::array kUnits{"", "B", "B", "K", "KB", "KiB", "M", "MB", "MiB", "G", "GB", "GiB", "T", "TB", "TiB"};
  double count = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  const auto unit = index_among(end, kUnits);
  if (!unit) return false;
  count = std::ldexp(count, 10 * static_cast<int>(*unit / 3));
  if (std::isnan(count) || count < 1 || count >= 0x1p63) return false;
  bytes = static_cast<std::uint64_t>(count);
  return true;
}

bool parse(const std::string& text, CpuShare& share) {
  if (const auto index = index_among(text, std::array{"off", "auto"})) {
    share = {.automatic = *index == 1};
    return true;
  }
  double fraction = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), fraction).ptr;
  if (*end != '\0' || std::isnan(fraction) || fraction < 0 || fraction > 1) return false;
  share = {.fraction = fraction};
  return true;
}

bool parse(const std::string& text, std::string& line) {
  line = text;
  return true;
}

/// Made absolute now, so that a later change of working folder does not move it.
bool parse(const std::string& text, fs::path& path) {
  std::error_code error;
  fs::path absolute = fs::absolute(text, error);
  if (!error) path = std::move(absolute);
  return !error;
}

/// An empty item is skipped, and never means the working folder.
bool parse(const std::string& text, std::vector<fs::path>& paths) {
  std::vector<fs::path> parsed;
  std::istringstream items(text);
  for (std::string item; std::getline(items, item, ':');)
    if (!item.empty() && !parse(item, parsed.emplace_back())) return false;
  if (parsed.empty()) return false;
  paths = std::move(parsed);
  return true;
}

bool parse(const std::string& text, Settings& settings, auto member) { return parse(text, settings.*member); }

bool parse(const std::string& text, Settings& settings, Count count) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || *end != '\0' || value < count.least || value > count.most || value % count.step != 0)
    return false;
  settings.*count.member = value;
  return true;
}

std::string show(std::integral auto number) { return std::to_string(+number); }
std::string show(Word auto word) { return words_for(word).at(static_cast<std::size_t>(word)); }
std::string show(CpuShare share) {
  return share.automatic ? "auto" : share.is_off() ? "off" : fmt::to_string(share.fraction);
}
std::string show(const std::string& line) { return line; }
std::string show(const fs::path& path) { return path; }
std::string show(const std::vector<fs::path>& paths) {
  std::string text;
  for (const fs::path& path : paths) text += (text.empty() ? "" : ":") + path.string();
  return text;
}

std::string show(const Settings& settings, auto member) { return show(settings.*member); }
std::string show(const Settings& settings, Count count) { return show(settings.*count.member); }

bool assign(Settings& settings, const Setting& setting, const std::string& text) {
  if (text.empty() || (setting.choices != nullptr && std::ranges::count(setting.choices(), text) == 0)) return false;
  return std::visit([&](auto member) { return parse(text, settings, member); }, setting.member);
}

std::string complaint(const Setting& setting, std::string_view text) {
  const std::string choices =
      setting.choices != nullptr ? fmt::format(" ({})", fmt::join(setting.choices(), ", ")) : "";
  return fmt::format("{} is \"{}\", and must be {}{}", setting.name, text, setting.range, choices);
}

}  // namespace

std::vector<std::string> target_names() {
  std::vector<std::string> names = host::target_names();
  std::ranges::move(cuda::target_names(), std::back_inserter(names));
  return names;
}

Settings read_settings(std::span<const qj_setting> overrides, std::vector<std::string>& warnings) {
  Settings settings;
  std::vector<const Setting*> overridden;
  for (const auto& [name, text] : overrides) {
    if (name == nullptr || text == nullptr) throw std::invalid_argument("a setting's name or value is NULL");
    const auto* setting = std::ranges::find(kSettings, std::string_view(name), &Setting::name);
    if (setting == kSettings.end()) throw std::invalid_argument(fmt::format("there is no setting {}", name));
    if (!assign(settings, *setting, text)) throw std::invalid_argument(complaint(*setting, text));
    overridden.push_back(setting);
  }
  for (const Setting& setting : kSettings) {
    if (std::ranges::count(overridden, &setting) > 0) continue;
    if (const char* text = variable(setting.name)) {
      if (assign(settings, setting, text)) continue;
      warnings.push_back(fmt::format("{}; using the default ({})", complaint(setting, text), setting.fallback));
    }
    if (setting.fallback != kNone)
      assign(settings, setting, setting.detect != nullptr ? setting.detect() : std::string(setting.fallback));
  }
  return settings;
}

std::vector<SettingText> describe(const Settings& settings) {
  std::vector<SettingText> rows;
  rows.reserve(kSettings.size());
  for (const Setting& setting : kSettings)
    rows.push_back({setting.name, std::string(setting.range), std::string(setting.fallback), std::string(setting.help),
                    std::visit([&](auto member) { return show(settings, member); }, setting.member)});
  return rows;
}

}  // namespace qj
