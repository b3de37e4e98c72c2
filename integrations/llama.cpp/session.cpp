#include "session.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>

namespace qj::llama {
namespace {

/// A terminal gets a line that counts up, and a log gets only the total.
void show_progress(void* /*user*/, std::size_t compiled, std::size_t to_compile) {
  if (to_compile == 0) return;
  if (isatty(STDERR_FILENO) != 0)
    std::fprintf(stderr, "\rquantjit: compiling kernels: %zu/%zu%s", compiled, to_compile,
                 compiled == to_compile ? "\n" : "");
  else if (compiled == 0)
    std::fprintf(stderr, "quantjit: compiling %zu kernels\n", to_compile);
}

/// Makes `message` the latest on its topic, and gives the one that was.
std::string exchange_latest(const std::string& topic, std::string_view message) {
  static std::mutex mutex;
  static auto& latest = *new std::map<std::string, std::string>;
  const std::scoped_lock lock(mutex);
  return std::exchange(latest[topic], message);
}

bool is_of_a_model(const ggml_tensor* weight) {
  return is_constant(weight) && weight->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS && weight->data != nullptr &&
         ggml_is_quantized(weight->type);
}

bool is_counted(const ggml_tensor* node) { return is_matmul(node) && is_work(node) && is_of_a_model(node->src[0]); }

}  // namespace

const quantjit::Library& library() {
  static const auto& only = *[] {
    qj_library_options options{};
    options.progress = show_progress;
    return new quantjit::Library({}, options);
  }();
  return only;
}

void tell(std::string_view message) {
  std::fprintf(stderr, "quantjit: %.*s\n", static_cast<int>(message.size()), message.data());
}

void warn_once(const std::string& topic, std::string_view message) {
  if (exchange_latest(topic, message).empty()) tell("warning: " + std::string(message));
}

bool Census::knows(const ggml_cgraph& graph) const {
  return std::ranges::all_of(nodes_of(graph),
                             [&](const ggml_tensor* node) { return !is_counted(node) || all_.contains(node->src[0]); });
}

void Census::add(const ggml_cgraph& graph, std::span<const Unit> units) {
  for (const Unit& unit : units)
    for (const Projection& projection : unit.projections())
      if (is_of_a_model(projection.weight)) has_news_ |= ours_.insert(projection.weight).second;
  for (const ggml_tensor* node : nodes_of(graph)) {
    const ggml_tensor* weight = node->src[0];
    if (!is_counted(node) || !all_.insert(weight).second) continue;
    has_news_ = true;
    if (!unit_of(node))
      warn_once("unsupported", std::string("there is no kernel for the matmul of ") + weight->name + " (" +
                                   ggml_type_name(weight->type) + "), so llama.cpp runs it and any like it");
  }
}

void Census::report() {
  if (!std::exchange(has_news_, false)) return;
  const std::string line = device_ + ": " + std::to_string(ours_.size()) + " of " + std::to_string(all_.size()) +
                           " quantized weights are accelerated";
  if (exchange_latest("census of " + device_, line) != line) tell(line);
}

}  // namespace qj::llama
