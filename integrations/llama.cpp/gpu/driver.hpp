// The few calls of the CUDA driver that the backend makes itself. ggml has loaded it, and building needs no cuda.h.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

/// Each function throws if it fails, unless it gives a status.
namespace qj::llama::cuda {

using Context = struct CUctx_st*;
using Stream = std::shared_ptr<struct CUstream_st>;
using Event = std::shared_ptr<struct CUevent_st>;

/// The one that ggml uses too. It is never released.
Context primary_context(int ordinal);
bool has_virtual_memory(int ordinal);

/// Makes a context current, as all below needs.
class Current {
 public:
  explicit Current(Context context);
  ~Current();
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
};

/// Waits for all streams.
void synchronize_context();

Stream make_stream();
Event make_event();
void record(const Event& event, const Stream& stream);
void wait(const Stream& stream, const Event& event);

class Graph {
 public:
  using Clusters = std::vector<std::array<unsigned, 3>>;  // of each node

  /// Becomes what `queue` puts in the stream. False if that cannot be replayed, as when something synchronized
  /// meanwhile. If `queue` throws, the capture is ended first.
  bool capture(const Stream& stream, const std::function<void()>& queue);
  void launch(const Stream& stream) const;

 private:
  std::shared_ptr<struct CUgraphExec_st> executable_;
  Clusters clusters_;
};

}  // namespace qj::llama::cuda
