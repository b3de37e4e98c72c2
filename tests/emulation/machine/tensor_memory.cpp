#include "machine/tensor_memory.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "machine/faults.hpp"

namespace qj::emulation {

TensorMemory::TensorMemory(std::minstd_rand& random) : random_(random), lanes_(2 * kLanes) {
  for (Lane& each : lanes_) each.fill(kGarbage * 0x01010101U);
}

bool TensorMemory::advance() {
  if (!copies_.empty() && (steps_.empty() || random_() % 8 != 0)) {
    std::swap(copies_[random_() % copies_.size()], copies_.back());
    copies_.back()();
    copies_.pop_back();
    return true;
  }
  if (steps_.empty()) {
    ++load_rounds_;
    return std::exchange(loads_wait_, false);
  }
  for (bool seen = false; !seen && !steps_.empty(); steps_.pop_front(), ++steps_done_) {
    steps_.front().work();
    seen = steps_.front().is_commit;
  }
  return true;
}

void TensorMemory::check_ended() const {
  if (allocated_.count > 0 && !freed_) fail("the blocks ended without freeing their tensor memory");
}

void TensorMemory::meet_warps(const char* instruction) {
  Block& block = Block::current();
  block.meet_warp(instruction, nullptr, [](const Lanes&) {});
  block.meet(instruction, meeting_, [] { return 2 * gpu::kWarpSize; });
}

gpu::u32 TensorMemory::allocate(int columns) {
  if (columns < 32 || columns > kColumns || !std::has_single_bit(static_cast<unsigned>(columns)))
    fail(fmt::format("tcgen05.alloc of {} columns", columns));
  if (meeting_.times_held > 0) fail("tcgen05.alloc after its permit was given up");
  meet_warps("allocate_tensor_memory");
  allocated_ = {kColumns - columns, columns};
  return allocated_.first;
}

void TensorMemory::free(gpu::u32 address, int columns) {
  if (freed_ || std::cmp_not_equal(address, allocated_.first) || columns != allocated_.count)
    fail(fmt::format("tcgen05.dealloc of {} columns at {:#x}, which is no allocation", columns, address));
  if (!steps_.empty() || loads_wait_) fail("tcgen05.dealloc while tensor memory is in use");
  meet_warps("free_tensor_memory");
  freed_ = true;
}

TensorMemory::Columns TensorMemory::columns(const char* what, gpu::u32 address, int lane, int count) const {
  const int first = static_cast<int>(address & 0xffff);
  if (std::cmp_not_equal(address >> 16, lane))
    fail(fmt::format("{}: the address is of lane {}, and must be of lane {}", what, address >> 16, lane));
  if (freed_ || first < allocated_.first || first + count > allocated_.first + allocated_.count)
    fail(fmt::format("{}: columns {} to {} of tensor memory are not allocated", what, first, first + count - 1));
  return {first, count};
}

/// Nothing orders the work of two threads, and a commit covers only its own thread's.
void TensorMemory::require_one_issuer() {
  if (steps_.empty()) issuer_ = position;
  if (issuer_.block != position.block || issuer_.thread != position.thread)
    fail("two threads have work in flight in the tensor cores");
}

void TensorMemory::start_writing(Columns to, Work work) {
  require_one_issuer();
  steps_.push_back({std::move(work), false});
  std::fill_n(&settled_after_[to.first], to.count, steps_done_ + std::ssize(steps_));
}

void TensorMemory::commit(Work arrive) {
  require_one_issuer();
  steps_.push_back({std::move(arrive), true});
}

void TensorMemory::await_load(Columns from) {
  const long done_before = steps_done_;
  const long round = load_rounds_;
  loads_wait_ = true;
  Block::current().wait("load_columns", [&] { return load_rounds_ != round; });
  for (int column = from.first; column < from.first + from.count; ++column)
    if (settled_after_[column] > done_before)
      fail(fmt::format("column {} of tensor memory was read while an MMA or a copy could write it", column));
}

}  // namespace qj::emulation
