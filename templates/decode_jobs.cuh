// What each block of the decode family works on, one job after another.
#pragma once

#include "block.cuh"
#include "scaled_store.cuh"
#include "token_tile.cuh"

namespace qj::gpu {

/// The blocks that share a matmul, and this one's place among them.
struct Crew {
  int block;
  int blocks;
};

/// A few tiles of the result's rows, for a few tokens.
struct DecodeJob {
  int first_row_tile;
  int row_tiles;
  int expert;  // negative if the slots have none
  int first;   // token or slot
};

/// Rows are dealt out in bands of 2^this tiles, so that a block of MXFP8 is one job's.
template <class Plan>
inline constexpr int kBandShift = kIsScaled<typename Plan::Out> ? 1 : 0;

/// The launcher's even panels of bands, each for a tile of tokens, or for one slot.
template <class Plan, class Arguments>
class EvenJobs {
 public:
  struct Storage {};

  QJ_DEVICE EvenJobs(const Arguments& arguments, Storage& /*storage*/, Crew crew)
      : arguments_(arguments), index_(crew.block), blocks_(crew.blocks) {}

  [[nodiscard]] QJ_DEVICE bool done() const { return index_ >= arguments_.panels.tiles; }

  QJ_DEVICE DecodeJob next() {
    const EvenPanels& panels = arguments_.panels;
    const int panel = panels.token_tiles.quotient(index_);
    DecodeJob job{panels.first_row_tile(panel) << kBandShift<Plan>, panels.row_tiles(panel) << kBandShift<Plan>, 0,
                  panels.token_tiles.remainder(index_) * Plan::kTokens};
    index_ += blocks_;
    if constexpr (Plan::kExperts) {
      await_previous_kernel();
      job.expert = arguments_.routes.expert_of(job.first);
    }
    return job;
  }

  /// Tokens past the last repeat it.
  [[nodiscard]] QJ_DEVICE TokenRows<Plan::kTokens> inputs(const DecodeJob& job) const {
    if constexpr (Plan::kExperts) return {{arguments_.routes.slots_per_input.quotient(job.first)}};
    TokenRows<Plan::kTokens> rows;
    QJ_UNROLL
    for (int i = 0; i < Plan::kTokens; ++i) rows.at[i] = lesser(job.first + i, arguments_.x.tokens - 1);
    return rows;
  }

  /// Of y, or -1 for a token past the last.
  [[nodiscard]] QJ_DEVICE int line(const DecodeJob& job, int token) const {
    return Plan::kExperts || job.first + token < arguments_.x.tokens ? job.first + token : -1;
  }

 private:
  const Arguments& arguments_;
  int index_;
  int blocks_;
};

/// Up to kTokens slots of one expert form a group, and read its weights once between them. Every block forms the same
/// groups for itself, in much less time than a kernel that routes would take. The groups' bands are then laid end to
/// end, and cut into equal shares.
template <class Plan, class Arguments>
class GroupedJobs {
  static constexpr int kWords = kGroupedSlots / kWarpSize;

 public:
  /// Of one batch of slots.
  struct alignas(16) Storage {
    int experts[kGroupedSlots];
    int leads[kWords];            // a bit for each slot that is the first of a group
    u8 leaders[kGroupedSlots];    // those slots
    u8 followers[kGroupedSlots];  // the next slot of the same expert, or else the slot itself
  };

  QJ_DEVICE GroupedJobs(const Arguments& arguments, Storage& storage, Crew crew)
      : arguments_(arguments), storage_(storage), crew_(crew) {}

  /// The whole block calls this.
  QJ_DEVICE bool done() {
    const int slots = arguments_.x.tokens * arguments_.routes.slots_per_input.value();
    while (at_ == end_) {
      first_slot_ += kGroupedSlots;
      if (first_slot_ >= slots) return true;
      const u32 all = form_groups(lesser(slots - first_slot_, int{kGroupedSlots})) * bands();
      const u32 share = all / crew_.blocks;
      const u32 longer = all - share * crew_.blocks;
      at_ = crew_.block * share + lesser<u32>(crew_.block, longer);
      end_ = at_ + share + (crew_.block < static_cast<int>(longer) ? 1 : 0);
    }
    return false;
  }

  QJ_DEVICE DecodeJob next() {
    constexpr u32 kMostBands = Plan::kPanelTiles >> Plan::kGated >> kBandShift<Plan>;
    const u32 group = at_ / bands();
    const u32 first = at_ - group * bands();
    const u32 count = lesser(lesser(end_ - at_, bands() - first), kMostBands);
    at_ += count;
    const int leader = storage_.leaders[group];
    return {static_cast<int>(first << kBandShift<Plan>), static_cast<int>(count << kBandShift<Plan>),
            storage_.experts[leader], leader};
  }

  [[nodiscard]] QJ_DEVICE TokenRows<Plan::kTokens> inputs(const DecodeJob& job) const {
    TokenRows<Plan::kTokens> rows;
    QJ_UNROLL
    for (int i = 0, slot = job.first; i < Plan::kTokens; ++i, slot = storage_.followers[slot])
      rows.at[i] = arguments_.routes.slots_per_input.quotient(first_slot_ + slot);
    return rows;
  }

  [[nodiscard]] QJ_DEVICE int line(const DecodeJob& job, int token) const {
    int slot = job.first;
    for (int i = 0; i < token; ++i) {
      if (storage_.followers[slot] == slot) return -1;
      slot = storage_.followers[slot];
    }
    return first_slot_ + slot;
  }

 private:
  [[nodiscard]] QJ_DEVICE u32 bands() const { return arguments_.weights.row_tiles >> kBandShift<Plan>; }

  /// Of a word of bits, one to a slot: those of the slots before this one.
  QJ_DEVICE static u32 before(int slot, int word) {
    return word < slot / kWarpSize ? ~0U : word > slot / kWarpSize ? 0 : (1U << slot % kWarpSize) - 1;
  }

  /// Returns how many there are.
  QJ_DEVICE int form_groups(int slots) {
    const int words = divide_up(slots, kWarpSize);
    if (thread_index() < kWords) storage_.leads[thread_index()] = 0;
    await_previous_kernel();
    for (int slot = thread_index(); slot < words * kWarpSize; slot += Plan::kThreads)
      storage_.experts[slot] = slot < slots ? arguments_.routes.expert_of(first_slot_ + slot) : -2;
    sync_block();
    for (int slot = thread_index(); slot < slots; slot += Plan::kThreads)
      if (link(slot, words) % Plan::kTokens == 0)
        atomic_add(storage_.leads[slot / kWarpSize], static_cast<int>(1U << slot % kWarpSize));
    sync_block();
    for (int slot = thread_index(); slot < slots; slot += Plan::kThreads)
      if ((storage_.leads[slot / kWarpSize] >> slot % kWarpSize & 1) != 0)
        storage_.leaders[groups_before(slot)] = static_cast<u8>(slot);
    const int groups = groups_before(kGroupedSlots);
    sync_block();
    return groups;
  }

  /// Finds a slot's follower, and returns how many slots before it have its expert.
  QJ_DEVICE int link(int slot, int words) {
    const int expert = storage_.experts[slot];
    int rank = 0;
    int follower = slot;
    QJ_NO_UNROLL
    for (int word = words - 1; word >= 0; --word) {
      u32 same = 0;
      QJ_UNROLL
      for (int i = 0; i < kWarpSize; ++i) same |= storage_.experts[word * kWarpSize + i] == expert ? 1U << i : 0;
      rank += count_bits(same & before(slot, word));
      if (const u32 later = same & ~before(slot + 1, word); later != 0)
        follower = word * kWarpSize + count_bits(~later & (later - 1));
    }
    storage_.followers[slot] = static_cast<u8>(follower);
    return rank;
  }

  [[nodiscard]] QJ_DEVICE int groups_before(int slot) const {
    int count = 0;
    QJ_UNROLL
    for (int word = 0; word < kWords; ++word) count += count_bits(storage_.leads[word] & before(slot, word));
    return count;
  }

  const Arguments& arguments_;
  Storage& storage_;
  Crew crew_;
  int first_slot_ = -kGroupedSlots;
  u32 at_ = 0;
  u32 end_ = 0;
};

}  // namespace qj::gpu
