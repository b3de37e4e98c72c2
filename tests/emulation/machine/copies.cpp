// The instructions for barriers in shared memory and asynchronous copies.
#include "machine/copies.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "machine/cluster.hpp"
#include "machine/faults.hpp"

namespace qj::emulation {
namespace {

using namespace gpu;

constexpr int kPiece = SharedMemory::kPiece;

SharedMemory& shared() { return Block::current().shared(); }

void check_source(const char* what, const void* from, int alignment = kPiece) {
  if (reinterpret_cast<std::uintptr_t>(from) % alignment != 0)
    fail(fmt::format("{}: the source {} is misaligned", what, from));
}

u8* start_counted_copy(SharedMemory& memory, SharedMemory::Range to, const Barrier& place) {
  published_barrier(memory, place, "a copy counts into").copies.push_back(to);
  return memory.start_copy(to);
}

void copy_box_to(SharedMemory& memory, void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  published_barrier(memory, barrier, "a copy counts into").copies.push_back(start_box(memory, to, map, column, row));
}

/// Of `size` bytes, the first `taken` of which are read.
void start_small_copy(const char* what, void* to, const void* from, int size, int taken) {
  check_source(what, from, size);
  const SharedMemory::Range piece = shared().range(what, to, size, size);
  Block::current().thread().small_copies.issued.push_back(piece);
  u8* const staged = shared().start_copy(piece);
  std::fill(std::copy_n(static_cast<const u8*>(from), taken, staged), staged + size, 0);
}

}  // namespace

SharedMemory::Barrier& published_barrier(SharedMemory& memory, const Barrier& own, const char* use) {
  const std::size_t offset = shared().range("a barrier", &own, sizeof own, sizeof own).offset;
  SharedMemory::Barrier& barrier = memory.barrier(*reinterpret_cast<const Barrier*>(memory.data() + offset));
  if (barrier.unpublished_by >= 0) fail(fmt::format("{} a barrier before publish_barriers", use));
  return barrier;
}

SharedMemory::Range start_box(SharedMemory& memory, void* to, const TensorMap& map, int column, int row) {
  constexpr int kAlignment = 128;
  const auto& argument = Block::current().launch().argument;
  const auto* const place = reinterpret_cast<const u8*>(&map);
  if (place < argument.data() || place >= argument.data() + argument.size())
    fail("copy_box: the tensor map is a copy, and not the kernel's argument itself");
  const auto& tensor = *reinterpret_cast<const TensorLayout*>(place);
  if (tensor.mark != TensorLayout::kMark) fail("copy_box: the tensor map was never encoded");
  if ((tensor.flags & TensorLayout::kBit85) != 0)
    fail("copy_box: bit 85 is set in the map of a small tensor with gaps");
  const i64 first = i64{column} * tensor.element_bytes;
  const i64 end = tensor.columns * tensor.element_bytes;
  const i64 width = i64{tensor.box_columns} * tensor.element_bytes;
  if (first % kPiece != 0) fail(fmt::format("copy_box: column {} is misaligned", column));

  const auto box = shared().range("copy_box", to, tensor.box_rows * width, kAlignment);
  u8* const staged = memory.start_copy(box);
  std::memset(staged, 0, box.bytes);
  for (i64 y = std::max(row, 0); y < std::min(i64{row} + tensor.box_rows, tensor.rows); ++y)
    for (i64 x = std::max<i64>(first, 0); x < std::min(first + width, end); x += kPiece) {
      const std::size_t at = box.offset + (y - row) * width + x - first;
      std::memcpy(staged + ((tensor.swizzled ? swizzle(at) : at) - box.offset), tensor.first + y * tensor.row_bytes + x,
                  std::min<i64>(kPiece, end - x));
    }
  return box;
}

void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  if (bytes <= 0 || bytes % kPiece != 0) fail(fmt::format("copy_bulk of {} bytes", bytes));
  check_source("copy_bulk", from);
  std::memcpy(start_counted_copy(shared(), shared().range("copy_bulk", to, bytes, kPiece), barrier), from, bytes);
}

void barrier_init(Barrier& barrier, int arrivals) { shared().init(barrier, arrivals, position.thread); }
void publish_barriers() { shared().publish(position.thread); }

void barrier_arrive(Barrier& barrier, int expected_bytes) {
  SharedMemory::Barrier& state = shared().barrier(barrier);
  state.missing_bytes += expected_bytes;
  SharedMemory::arrive(state);
}

void barrier_arrive_in(Barrier& barrier, int rank) {
  SharedMemory& memory = Block::current().cluster().memory_of(rank, "barrier_arrive_in");
  SharedMemory::arrive(published_barrier(memory, barrier, "an arrival through the cluster reaches"));
}

void barrier_wait(Barrier& barrier, u32 parity) {
  if (parity > 1) fail(fmt::format("barrier_wait for parity {}", parity));
  SharedMemory& memory = shared();
  SharedMemory::Barrier& state = memory.barrier(barrier);
  Block::current().wait("barrier_wait", [&] { return memory.poll(state, parity); }, &barrier);
}

void copy_box(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  copy_box_to(shared(), to, map, column, row, barrier);
}

void copy_box_to_pair(void* to, const TensorMap& map, int column, int row, Barrier& barrier) {
  for (const int rank : {0, 1})
    copy_box_to(Block::current().cluster().memory_of(rank, "copy_box_to_pair"), to, map, column, row, barrier);
}

void copy_16(void* to, const void* from, int bytes) {
  if (bytes < 0 || bytes > kPiece) fail(fmt::format("copy_16 of {} bytes", bytes));
  start_small_copy("copy_16", to, from, kPiece, bytes);
}

void copy_4(void* to, const void* from, bool wanted) { start_small_copy("copy_4", to, from, 4, wanted ? 4 : 0); }

void barrier_arrive_after_copies(Barrier& barrier) {
  SharedMemory::SmallCopies& copies = Block::current().thread().small_copies;
  shared().barrier(barrier).arrivals_after_copies.emplace_back(&copies, copies.issued.size());
}

void commit_copies() {
  SharedMemory::SmallCopies& copies = Block::current().thread().small_copies;
  copies.group_ends.push_back(copies.issued.size());
}

void await_copies(int pending) {
  SharedMemory::SmallCopies& copies = Block::current().thread().small_copies;
  if (std::ssize(copies.group_ends) > pending) shared().land(copies, copies.group_ends.rbegin()[pending]);
}

}  // namespace qj::emulation

qj::gpu::u32 qj::gpu::shared_address(const void* pointer) {
  return emulation::SharedMemory::kFirstAddress + emulation::shared().range("shared_address", pointer, 0, 1).offset;
}
