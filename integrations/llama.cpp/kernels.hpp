// The kernels of one device, prepared as graphs ask for them.
#pragma once

#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "session.hpp"

namespace qj::llama {

/// `Source` is a quantjit::Device or quantjit::HostExperts. Any thread may call.
template <class Source>
class Kernels {
 public:
  using Kernel = decltype(std::declval<Source>().prepare(quantjit::Problem{}));

  Kernels(Source source, std::string device) : source_(std::move(source)), device_(std::move(device)) {}

  /// Compiles in parallel those that are new. False if one of those failed, which is then remembered.
  bool prepare(std::span<const quantjit::Problem> problems) {
    const std::scoped_lock lock(mutex_);
    std::vector<quantjit::Problem> fresh;
    for (const quantjit::Problem& problem : problems)
      if (entry_of(problem) == nullptr && std::ranges::count(fresh, problem) == 0) fresh.push_back(problem);
    if (fresh.empty() || !add(fresh)) return true;
    // A call fails as a whole, so ask again for each alone.
    for (const quantjit::Problem& problem : fresh) {
      const std::optional<std::string> fault = add({&problem, 1});
      if (!fault) continue;
      entries_.push_back({problem, std::nullopt});
      warn_once("kernels of " + device_,
                device_ + ": llama.cpp's own kernels run in place of any that fail: " + *fault);
    }
    return false;
  }

  [[nodiscard]] bool has_failed(const quantjit::Problem& problem) const {
    const std::scoped_lock lock(mutex_);
    const Entry* entry = entry_of(problem);
    return entry != nullptr && !entry->kernel;
  }

  /// It must have been prepared.
  [[nodiscard]] const Kernel& operator[](const quantjit::Problem& problem) const {
    const std::scoped_lock lock(mutex_);
    return entry_of(problem)->kernel.value();
  }

 private:
  struct Entry {
    quantjit::Problem problem;
    std::optional<Kernel> kernel;
  };

  [[nodiscard]] const Entry* entry_of(const quantjit::Problem& problem) const {
    const auto found = std::ranges::find(entries_, problem, &Entry::problem);
    return found != entries_.end() ? &*found : nullptr;
  }

  /// Adds all, or gives the reason for adding none.
  std::optional<std::string> add(std::span<const quantjit::Problem> problems) {
    try {
      const std::vector<Kernel> kernels = source_.prepare(problems);
      for (std::size_t i = 0; i < problems.size(); ++i) entries_.push_back({problems[i], kernels[i]});
      return std::nullopt;
    } catch (const quantjit::Error& error) {
      return error.what();
    }
  }

  Source source_;
  std::string device_;
  mutable std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace qj::llama
