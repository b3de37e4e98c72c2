// Copies a call's experts to the GPU in batches, which take turns in the two halves of the staging buffer.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "runtime/offload/crew.hpp"
#include "runtime/offload/station.hpp"
#include "runtime/offload/step.hpp"

namespace qj::offload {

struct Batch {
  std::size_t step;
  int first;  // among the experts that are fed
  int count;
  std::array<std::byte*, 2> weights;  // of each source
};

/// Pinned weights are sent as they lie, one copy for each run of neighbouring experts. The driver would copy others at
/// a seventh of that speed, so several feeders take them through a pinned ring, piece by piece.
class Feed {
 public:
  /// `experts` are in rising order. `multiply` queues a batch's kernels, and is called for one batch at a time.
  Feed(Station& station, Steps steps, bool pinned, std::span<const int> experts,
       std::function<void(const Batch&)> multiply);

  /// Queues the first few copies, if that takes no time, so that the link works while threads wake.
  void prime();
  /// Returns once every piece is some feeder's.
  void work(Crew& crew, int feeder);

 private:
  struct Piece {
    const std::byte* from;
    std::byte* to;
    std::size_t bytes;
    std::size_t batch;
  };

  void add_pieces(const Source& source, std::span<const int> experts, std::byte* to);
  void send(std::size_t index, const std::byte* from);

  Station& station_;
  std::function<void(const Batch&)> multiply_;
  std::byte* ring_ = nullptr;  // unless the weights are pinned
  std::vector<Batch> batches_;
  std::vector<Piece> pieces_;
  std::atomic<std::size_t> claimed_ = 0;
  std::atomic<std::size_t> sent_ = 0;  // in order
};

}  // namespace qj::offload
