// A block's shared memory, with its barriers and the copies on their way into it.
//
// A copy reads its source as early as it could, when it is issued, and fills its destination with garbage. It lands as
// late as it could: when its thread awaits its group, or when a thread waits for its barrier and nothing else keeps
// the phase from ending.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "machine/memory.hpp"

namespace qj::emulation {

class SharedMemory {
 public:
  static constexpr gpu::u32 kFirstAddress = 1024;  // the system keeps what is below
  static constexpr int kPiece = 16;                // the unit of copies and of the swizzle

  struct Range {
    std::size_t offset;
    std::size_t bytes;
  };

  /// One thread's copy_16 calls, which land in order.
  struct SmallCopies {
    std::vector<Range> issued;
    std::vector<std::size_t> group_ends;
    std::size_t landed = 0;
  };

  struct Barrier {
    int arrivals = 0;
    int missing_arrivals = 0;
    gpu::i64 missing_bytes = 0;
    gpu::u32 parity = 0;
    int unpublished_by = -1;  // the thread that initialised it, until that calls publish_barriers
    std::vector<Range> copies;
    std::vector<std::pair<SmallCopies*, std::size_t>> arrivals_after_copies;  // and how many must land first
  };

  explicit SharedMemory(std::size_t bytes);

  /// Readies it for a new block.
  void reset();
  /// Fails if a copy is still in flight.
  void check_idle() const;
  /// The barriers' states, for a deadlock's message.
  [[nodiscard]] std::string describe_barriers() const;

  [[nodiscard]] gpu::u8* data() const { return memory_.data(); }
  /// Fails, naming `what`, unless the bytes are inside and aligned.
  [[nodiscard]] Range range(const char* what, const void* first, std::size_t bytes, std::size_t alignment) const;
  [[nodiscard]] bool in_flight(std::size_t offset) const { return in_flight_[offset / kPiece] != 0; }

  /// Returns where to put the bytes that will land there.
  [[nodiscard]] gpu::u8* start_copy(Range to);
  void land(Range range);
  /// Sees that the first `count` have landed.
  void land(SmallCopies& copies, std::size_t count);

  void init(gpu::Barrier& place, int arrivals, int thread);
  void publish(int thread);
  [[nodiscard]] Barrier& barrier(const gpu::Barrier& place);
  static void arrive(Barrier& barrier);
  /// Whether the phase of that parity has ended, after landing its copies if they are all that it lacks.
  [[nodiscard]] bool poll(Barrier& barrier, gpu::u32 parity);

 private:
  GuardedMemory memory_;
  std::vector<gpu::u8> staged_;
  std::vector<gpu::u8> in_flight_;           // for each piece
  std::map<std::size_t, Barrier> barriers_;  // by offset
};

/// The 128-byte swizzle: bits 7 to 9 of an address flip bits 4 to 6.
constexpr std::size_t swizzle(std::size_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace qj::emulation
