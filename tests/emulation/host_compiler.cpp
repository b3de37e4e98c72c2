#include "host_compiler.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>
#include <mutex>
#include <sstream>
#include <string_view>
#include <thread>
#include <vector>

#include "machine/sanitizer.hpp"

namespace qj::emulation {
namespace {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

bool run_compiler(const fs::path& folder, const std::string& source, const Image& image) {
  const std::string capability = std::to_string(image.capability);
  std::vector<std::string> words{
      "env", "-u", "LD_PRELOAD", QJ_HOST_COMPILER, "-x", "c++", folder / source, "-o", folder / "kernel.so",
      "-std=c++20",
      // Most kernels run for less time than they take to compile.
      "-Og", QJ_HOST_ARCHITECTURE, "-pipe", "-fPIC", "-fno-plt", "-DQJ_CAPABILITY=" + capability,
      "-DQJ_TARGET=\"sm_" + capability + (image.arch_specific != 0 ? "a\"" : "\""),
      // Like NVRTC, it has no standard headers. The kernels' own come first, and lack only the primitives.
      "-nostdinc", "-I", folder, "-I", QJ_EMULATION_SOURCES,
      // Kernels read memory as whatever type suits them.
      "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-Wno-psabi",
      // The driver supplies these checks' handlers, and the instructions.
      "-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all", "-shared", "-nostdlib", "-x", "none",
      QJ_EMULATION_DRIVER};
  if (sanitizing())
    words.insert(words.end(), {"-fsanitize=address", "-g1"});
  else
    words.emplace_back("-fno-asynchronous-unwind-tables");
#ifndef __clang__
  // Each function that is left takes time of its own to compile, and these passes save less time than they take.
  words.insert(words.end(),
               {"--param=early-inlining-insns=40", "-w", "-fno-cprop-registers", "-fno-combine-stack-adjustments",
                "-fno-dce", "-fno-ipa-modref", "-fno-ipa-profile", "-fno-ipa-pure-const", "-fno-ipa-reference",
                "-fno-lifetime-dse", "-fno-shrink-wrap", "-fno-split-wide-types", "-fno-thread-jumps"});
#endif
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, (folder / "log").c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  int status = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0 && waitpid(child, &status, 0) == child && status == 0;
}

/// With `source` in place of its own.
bool compile_now(Compilation& compilation, const std::string& source) {
  std::string pattern = fs::temp_directory_path() / "quantjit-emulation-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) {
    compilation.log = "cannot make " + pattern;
    return false;
  }
  const fs::path folder = pattern;
  std::ofstream(folder / compilation.file_name) << source;
  for (const auto& [name, text] : compilation.headers) std::ofstream(folder / name) << text;
  if (const char* const changed = std::getenv("QJ_EMULATED_TEMPLATES"))
    fs::copy(changed, folder, fs::copy_options::overwrite_existing | fs::copy_options::recursive);
  const bool compiled = run_compiler(folder, compilation.file_name, compilation.image);
  compilation.image.object = read_file(folder / "kernel.so");
  compilation.log = read_file(folder / "log");
  fs::remove_all(folder);
  return compiled;
}

struct Job {
  Compilation& compilation;
  bool done = false;
  bool compiled = false;

  /// A generated source opens a namespace and defines its decoder, if it has one. Then come its plan and its kernel.
  [[nodiscard]] std::string_view preamble() const {
    return std::string_view(compilation.source).substr(0, compilation.source.find("\nstruct Plan {"));
  }
};

/// Kernels with one preamble. Reading the templates and compiling the decoder are half of a kernel's time, and a batch
/// does them once.
class Batch {
 public:
  explicit Batch(Job& first) : jobs_{&first} {}

  bool try_to_add(Job& job) {
    constexpr std::size_t kMostJobs = 8;  // each keeps a copy of the whole object
    const Compilation& first = jobs_.front()->compilation;
    const Compilation& next = job.compilation;
    const auto is_namesake = [&](const Job* other) { return other->compilation.file_name == next.file_name; };
    if (jobs_.size() == kMostJobs || job.preamble() != jobs_.front()->preamble() || job.preamble() == next.source ||
        next.image.capability != first.image.capability || next.image.arch_specific != first.image.arch_specific ||
        next.headers != first.headers || std::ranges::any_of(jobs_, is_namesake))
      return false;
    jobs_.push_back(&job);
    return true;
  }

  /// If they fail together, each is compiled alone for a log of its own.
  void compile() const {
    Compilation& first = jobs_.front()->compilation;
    const bool together = jobs_.size() > 1 && compile_now(first, joint_source());
    for (Job* job : jobs_) {
      if (together) job->compilation.image.object = first.image.object;
      job->compiled = together || compile_now(job->compilation, job->compilation.source);
    }
  }

  [[nodiscard]] const std::vector<Job*>& jobs() const { return jobs_; }

 private:
  /// Each plan gets a namespace, which its source's last brace closes.
  [[nodiscard]] std::string joint_source() const {
    const std::string_view preamble = jobs_.front()->preamble();
    std::string source(preamble);
    for (std::size_t i = 0; i < jobs_.size(); ++i)
      source += "\nnamespace job" + std::to_string(i) + " {" + jobs_[i]->compilation.source.substr(preamble.size());
    return source + "\n}\n";
  }

  std::vector<Job*> jobs_;
};

}  // namespace

bool compile(Compilation& compilation) {
  static std::mutex mutex;
  static std::condition_variable changed;
  static std::list<Job*> waiting;
  static unsigned idle_processors = std::max(std::thread::hardware_concurrency(), 1U);

  Job job{compilation};
  std::unique_lock lock(mutex);
  waiting.push_back(&job);
  changed.wait(lock, [&] { return job.done || (idle_processors > 0 && !waiting.empty() && waiting.front() == &job); });
  if (job.done) return job.compiled;

  Batch batch(job);
  waiting.pop_front();
  waiting.remove_if([&](Job* other) { return batch.try_to_add(*other); });
  --idle_processors;
  changed.notify_all();
  lock.unlock();
  batch.compile();
  lock.lock();
  ++idle_processors;
  for (Job* each : batch.jobs()) each->done = true;
  changed.notify_all();
  return job.compiled;
}

}  // namespace qj::emulation
