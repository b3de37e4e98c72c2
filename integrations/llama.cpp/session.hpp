// The process's one quantjit library, and all that the backend tells the user.
#pragma once

#include <exception>
#include <quantjit/quantjit.hpp>
#include <set>
#include <string>
#include <string_view>

#include "unit.hpp"

namespace qj::llama {

/// It is never destroyed, since ggml frees backends from exit handlers too.
const quantjit::Library& library();

/// Like the library's own messages, these go to stderr: llama.cpp's programs hide ggml's log by default.
void tell(std::string_view message);
/// Says nothing if there has been a warning on that topic.
void warn_once(const std::string& topic, std::string_view message);

/// Runs `work` for ggml, which is C, and so can take no exception.
template <class Work>
ggml_status guarded(const Work& work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    tell(std::string("error: ") + error.what());
    return GGML_STATUS_FAILED;
  }
}

/// Counts the quantized weights of a model that one device multiplies by, and those of them that our kernels take.
class Census {
 public:
  explicit Census(std::string device) : device_(std::move(device)) {}

  /// Whether it has counted every weight that the graph multiplies by.
  [[nodiscard]] bool knows(const ggml_cgraph& graph) const;
  void add(const ggml_cgraph& graph, std::span<const Unit> units);
  /// Tells the counts, unless they were the last to be told of that device.
  void report();

 private:
  std::string device_;
  std::set<const ggml_tensor*> all_, ours_;
  bool has_news_ = false;
};

}  // namespace qj::llama
