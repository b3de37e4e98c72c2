#include "codegen/host/grid.hpp"

#include <algorithm>
#include <set>

#include "codegen/host/primitives.hpp"

namespace qj::host {

using enum Scalar;

GridLookup::GridLookup(const Grid& grid, const Isa& isa) : isa_(isa), entry_size_(grid.entry_size) {
  for (const std::int8_t value : grid.entries) entries_.push_back(static_cast<std::int8_t>(grid.times * value));
  const std::set<int> levels(entries_.begin(), entries_.end());
  levels_.assign(levels.begin(), levels.end());
}

bool GridLookup::is_in_registers() const {
  // Measured: every 64 entries cost a permutation and a blend, and with more than this many, loads are as cheap.
  constexpr int kMostEntries = 1024;
  const bool fits = std::ssize(levels_) <= 1 << 16 / entry_size_ && std::ssize(entries_) / entry_size_ <= kMostEntries;
  return isa_.permutes_words() && fits;
}

// An entry shrinks to 16 bits when each value is replaced by its rank, so a whole grid fits a few vectors. The even
// ranks share the low byte and the odd ones the high byte, so that one shift of a copy brings a pair to its bytes.
std::vector<Value> GridLookup::from_registers(Value indices) const {
  const int rank_bits = 16 / entry_size_;
  const int pairs = entry_size_ / 2;
  std::vector<std::uint16_t> packed(entries_.size() / entry_size_);
  for (int i = 0; i < std::ssize(entries_); ++i) {
    const auto rank = std::ranges::find(levels_, entries_[i]) - levels_.begin();
    packed[i / entry_size_] |= rank << (i / 2 % pairs * rank_bits + i % 2 * 8);
  }
  std::array<int, 16> table{};
  std::ranges::copy(levels_, table.begin());

  std::vector<Value> vectors;
  const int words = isa_.vector_bytes / 2;
  const Value shifts = indices.function().constants({i16, words}, [&](int i) { return i % pairs * rank_bits; });
  for (int first = 0; first < indices.lanes(); first += words) {
    const Value found = look_up_words(packed, indices.slice(first, words));
    for (int part = 0; part < pairs; ++part) {
      const Value copies = found.shuffle(words, [&](int i) { return (part * words + i) / pairs; });
      vectors.push_back(look_up(isa_, table, (copies >> shifts).as(i8) & ((1 << rank_bits) - 1)));
    }
  }
  return vectors;
}

Value GridLookup::from_memory(Value indices) const {
  const Value grid = indices.function().table(entries_);
  std::vector<Value> addresses(isa_.vector_bytes / entry_size_);
  for (int i = 0; i < std::ssize(addresses); ++i)
    addresses[i] = grid + (indices + 2 * i).load({i16}).widen(i64) * entry_size_;
  return load_lanes(isa_, addresses, entry_size_ == 4 ? i32 : i64).as(i8);
}

}  // namespace qj::host
