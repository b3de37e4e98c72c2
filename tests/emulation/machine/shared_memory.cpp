#include "machine/shared_memory.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "machine/faults.hpp"

namespace qj::emulation {
namespace {

constexpr gpu::u64 kBarrierMark = 0x726569727261626d;  // fills a barrier's own bytes, to show if they are overwritten
constexpr int kMaxCount = (1 << 20) - 1;               // of a barrier's arrivals, and of its bytes
constexpr auto kSpoiled = [] {
  std::array<gpu::u8, SharedMemory::kPiece> piece{};
  piece.fill(kGarbage);
  return piece;
}();

/// Calls visit(offset, bytes, a bit for each of those words in their piece). A range is whole pieces, or one word.
template <class Visit>
void for_each_piece(SharedMemory::Range range, Visit visit) {
  constexpr std::size_t kPiece = SharedMemory::kPiece;
  if (range.bytes < kPiece) return visit(range.offset, range.bytes, 1U << range.offset % kPiece / 4);
  for (std::size_t offset = range.offset; offset < range.offset + range.bytes; offset += kPiece)
    visit(offset, kPiece, 0xfU);
}

void end_phase_if_complete(SharedMemory::Barrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.parity ^= 1;
  barrier.missing_arrivals = barrier.arrivals;
}

}  // namespace

SharedMemory::SharedMemory(std::size_t bytes)
    : memory_("shared memory", bytes, kFirstAddress), staged_(bytes), in_flight_(bytes / kPiece + 1) {}

void SharedMemory::reset() {
  memory_.fill_with_garbage();
  barriers_.clear();
}

void SharedMemory::check_idle() const {
  if (const auto piece = std::ranges::find_if(in_flight_, [](gpu::u8 words) { return words != 0; });
      piece != in_flight_.end())
    fail(fmt::format("the block ended with a copy in flight to offset {}", (piece - in_flight_.begin()) * kPiece));
}

std::string SharedMemory::describe_barriers() const {
  std::string text;
  for (const auto& [offset, barrier] : barriers_)
    text +=
        fmt::format("\n  the barrier at offset {} is in a phase of parity {}, and lacks {} of {} arrivals and {} bytes",
                    offset, barrier.parity, barrier.missing_arrivals, barrier.arrivals, barrier.missing_bytes);
  return text;
}

SharedMemory::Range SharedMemory::range(const char* what, const void* first, std::size_t bytes,
                                        std::size_t alignment) const {
  const std::ptrdiff_t offset = static_cast<const gpu::u8*>(first) - data();
  if (!memory_.holds(first, bytes))
    fail(fmt::format("{}: {} bytes at offset {} are outside the {} bytes of shared memory", what, bytes, offset,
                     memory_.size()));
  if (offset % alignment != 0) fail(fmt::format("{}: offset {} is misaligned for {} bytes", what, offset, alignment));
  return {static_cast<std::size_t>(offset), bytes};
}

gpu::u8* SharedMemory::start_copy(Range to) {
  for_each_piece(to, [&](std::size_t offset, std::size_t bytes, unsigned words) {
    if ((in_flight_[offset / kPiece] & words) != 0)
      fail(fmt::format("a second copy to offset {} began before the first was awaited", offset));
    in_flight_[offset / kPiece] |= words;
    std::memcpy(data() + offset, kSpoiled.data(), bytes);
  });
  return &staged_[to.offset];
}

void SharedMemory::land(Range range) {
  for_each_piece(range, [&](std::size_t offset, std::size_t bytes, unsigned words) {
    if (std::memcmp(data() + offset, kSpoiled.data(), bytes) != 0)
      fail(fmt::format("a thread wrote where a copy to offset {} was in flight", range.offset));
    std::memcpy(data() + offset, &staged_[offset], bytes);
    in_flight_[offset / kPiece] &= ~words;
  });
}

void SharedMemory::land(SmallCopies& copies, std::size_t count) {
  for (; copies.landed < count; ++copies.landed) land(copies.issued[copies.landed]);
}

void SharedMemory::init(gpu::Barrier& place, int arrivals, int thread) {
  if (arrivals < 1 || arrivals > kMaxCount) fail(fmt::format("barrier_init with {} arrivals", arrivals));
  Barrier& barrier = barriers_[range("barrier_init", &place, sizeof place, sizeof place).offset] = {};
  barrier.arrivals = barrier.missing_arrivals = arrivals;
  barrier.unpublished_by = thread;
  place.state = kBarrierMark;
}

void SharedMemory::publish(int thread) {
  for (auto& [offset, barrier] : barriers_)
    if (barrier.unpublished_by == thread) barrier.unpublished_by = -1;
}

SharedMemory::Barrier& SharedMemory::barrier(const gpu::Barrier& place) {
  const std::size_t offset = range("a barrier", &place, sizeof place, sizeof place).offset;
  if (place.state != kBarrierMark)
    fail(fmt::format("the barrier at offset {} is not yet initialised, or was overwritten", offset));
  return barriers_.at(offset);
}

void SharedMemory::arrive(Barrier& barrier) {
  if (barrier.missing_bytes > kMaxCount) fail(fmt::format("a barrier expects {} bytes", barrier.missing_bytes));
  if (barrier.missing_arrivals == 0)
    fail("an arrival at a barrier whose phase has all its arrivals, and was not awaited");
  --barrier.missing_arrivals;
  end_phase_if_complete(barrier);
}

bool SharedMemory::poll(Barrier& barrier, gpu::u32 parity) {
  if (barrier.parity != parity) return true;
  if (barrier.missing_arrivals > static_cast<int>(barrier.arrivals_after_copies.size())) return false;
  for (const Range copy : barrier.copies) {
    land(copy);
    barrier.missing_bytes -= static_cast<gpu::i64>(copy.bytes);
  }
  barrier.copies.clear();
  end_phase_if_complete(barrier);
  for (const auto& [copies, count] : barrier.arrivals_after_copies) {
    land(*copies, count);
    arrive(barrier);
  }
  barrier.arrivals_after_copies.clear();
  return barrier.parity != parity;
}

}  // namespace qj::emulation
