// The blocks that run together and can reach one another's shared memory. Without clusters, each block is one.
// A block runs as far ahead of the others as it can.
#pragma once

#include <deque>
#include <optional>
#include <random>

#include "machine/block.hpp"
#include "machine/tensor_memory.hpp"

namespace qj::emulation {

class Cluster {
 public:
  /// `memories` has one for each block.
  Cluster(const Launch& launch, int index, std::deque<SharedMemory>& memories, std::minstd_rand& random);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster() = default;

  /// Runs until every thread has ended or is held up by the previous kernel.
  void run_ahead();
  /// Runs to the end, now that the previous kernels are done.
  void finish();

  // The rest is for the instructions.
  [[nodiscard]] bool previous_kernels_done() const { return previous_kernels_done_; }
  /// Fails, naming `instruction`, unless there is a block of that rank and it has not exited.
  [[nodiscard]] SharedMemory& memory_of(int rank, const char* instruction) const;
  /// Of the threads that have not ended.
  void meet();
  /// Fails unless the cluster is a pair.
  [[nodiscard]] TensorMemory& tensor_memory();

 private:
  std::minstd_rand& random_;
  std::deque<Block> blocks_;
  Meeting meeting_;
  std::optional<TensorMemory> tensor_memory_;  // once it is used
  bool previous_kernels_done_ = false;
};

}  // namespace qj::emulation
