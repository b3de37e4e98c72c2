// The tensor memories of a pair of blocks, and the work on its way through their tensor cores.
//
// Work claims what it touches as early as it could, when it starts. It happens as late as it could: a piece at a time,
// whenever no thread of the pair can go on. A load from tensor memory ends only once nothing else is left to happen.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <random>
#include <vector>

#include "machine/block.hpp"

namespace qj::emulation {

class TensorMemory {
 public:
  static constexpr int kLanes = 128;
  static constexpr int kColumns = 512;

  using Lane = std::array<gpu::u32, kColumns>;
  using Work = std::function<void()>;

  struct Columns {
    int first;
    int count;
  };

  explicit TensorMemory(std::minstd_rand& random);

  /// Does one piece of what is in flight. Returns whether there was any.
  bool advance();
  void check_ended() const;

  /// A warp of each block calls these. The first returns the address.
  gpu::u32 allocate(int columns);
  void free(gpu::u32 address, int columns);
  /// Fails, naming `what`, unless the address is of that lane, and its columns are allocated.
  [[nodiscard]] Columns columns(const char* what, gpu::u32 address, int lane, int count) const;
  [[nodiscard]] Lane& lane(int rank, int lane) { return lanes_[rank * kLanes + lane]; }

  /// Copies land in any order.
  void start_copy(Work land) { copies_.push_back(std::move(land)); }
  /// The tensor cores keep to theirs.
  void start_writing(Columns to, Work work);
  void commit(Work arrive);
  /// Waits as long as a load could, and fails if any write to the columns was in flight meanwhile.
  void await_load(Columns from);

 private:
  struct Step {
    Work work;
    bool is_commit;
  };

  void meet_warps(const char* instruction);
  void require_one_issuer();

  std::minstd_rand& random_;
  std::vector<Lane> lanes_;
  Columns allocated_{};
  bool freed_ = false;
  Meeting meeting_;

  std::vector<Work> copies_;
  std::deque<Step> steps_;
  Position issuer_{};
  long steps_done_ = 0;
  std::array<long, kColumns> settled_after_{};  // this many steps
  bool loads_wait_ = false;
  long load_rounds_ = 0;
};

}  // namespace qj::emulation
