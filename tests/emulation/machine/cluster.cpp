#include "machine/cluster.hpp"

#include "machine/faults.hpp"

namespace qj::emulation {

Cluster::Cluster(const Launch& launch, int index, std::deque<SharedMemory>& memories, std::minstd_rand& random)
    : random_(random) {
  for (int rank = 0; rank < launch.cluster_blocks; ++rank)
    blocks_.emplace_back(launch, *this, index * launch.cluster_blocks + rank, memories[rank], random);
}

void Cluster::run_ahead() {
  const std::size_t first = random_() % blocks_.size();
  do {
    for (std::size_t turn = first, stuck = 0; stuck < blocks_.size(); ++turn)
      stuck = blocks_[turn % blocks_.size()].run_ahead() ? 1 : stuck + 1;
  } while (tensor_memory_ && tensor_memory_->advance());
}

void Cluster::finish() {
  previous_kernels_done_ = true;
  run_ahead();
  for (Block& block : blocks_) block.check_ended();
  if (tensor_memory_) tensor_memory_->check_ended();
}

TensorMemory& Cluster::tensor_memory() {
  if (blocks_.size() != 2) fail(fmt::format("an instruction for a pair of blocks, in a cluster of {}", blocks_.size()));
  return tensor_memory_ ? *tensor_memory_ : tensor_memory_.emplace(random_);
}

SharedMemory& Cluster::memory_of(int rank, const char* instruction) const {
  if (rank < 0 || rank >= std::ssize(blocks_))
    fail(fmt::format("{}: a cluster of {} has no block of rank {}", instruction, blocks_.size(), rank));
  if (blocks_[rank].alive() == 0) fail(fmt::format("{}: the cluster's block of rank {} has exited", instruction, rank));
  return blocks_[rank].shared();
}

void Cluster::meet() {
  Block::current().meet("sync_cluster", meeting_, [this] {
    int alive = 0;
    for (const Block& block : blocks_) alive += block.alive();
    return alive;
  });
}

}  // namespace qj::emulation
