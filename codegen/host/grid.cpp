#include "codegen/host/grid.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "codegen/host/primitives.hpp"

namespace qj::host {

using enum Scalar;

GridLookup::GridLookup(const Grid& grid, const Isa& isa) : grid_(grid), isa_(isa) {
  const std::set<int> levels(grid.entries.begin(), grid.entries.end());
  levels_.assign(levels.begin(), levels.end());
}

std::vector<Value> GridLookup::magnitudes(Value indices) const {
  const bool fits = isa_.permutes_words() && grid_.entry_size == 4 && levels_.size() <= 16;
  return fits ? from_registers(indices) : from_memory(indices);
}

// An entry shrinks to 16 bits when each magnitude is replaced by its rank, so a whole grid fits a few vectors.
std::vector<Value> GridLookup::from_registers(Value indices) const {
  constexpr std::array kPlaces{0, 8, 4, 12};  // of each rank, such that one shift brings all four to their bytes
  std::vector<std::uint16_t> packed(grid_.entries.size() / 4);
  for (std::size_t i = 0; i < grid_.entries.size(); ++i)
    packed[i / 4] |= (std::ranges::find(levels_, grid_.entries[i]) - levels_.begin()) << kPlaces[i % 4];
  std::array<int, 16> table{};
  std::ranges::copy(levels_, table.begin());

  std::vector<Value> vectors;
  const int lanes = isa_.lanes();
  for (int first = 0; first < indices.lanes(); first += 2 * lanes) {
    const Value entries = look_up_words(packed, indices.slice(first, 2 * lanes));
    for (const int half : {0, lanes}) {
      const Value ranks = entries.slice(half, lanes).widen(i32);
      vectors.push_back(look_up(isa_, table, ((ranks | ranks << 12) & 0x0F0F0F0F).as(i8)));
    }
  }
  return vectors;
}

// The indices pass through memory, since a load is cheaper than taking a lane out of a vector.
std::vector<Value> GridLookup::from_memory(Value indices) const {
  Function& function = indices.function();
  const Value grid = function.table({grid_.entries.begin(), grid_.entries.end()});
  const Value list = function.stack("indices", 2 * indices.lanes());
  list.store(indices);
  std::vector<Value> vectors;
  std::vector<Value> entries;
  for (int i = 0; i < indices.lanes(); ++i) {
    const Value index = (list + 2 * i).load({i16}).widen(i64);
    entries.push_back((grid + index * grid_.entry_size).load({grid_.entry_size == 4 ? i32 : i64}));
    if (std::ssize(entries) * grid_.entry_size == isa_.vector_bytes)
      vectors.push_back(concatenate(std::exchange(entries, {})).as(i8));
  }
  return vectors;
}

}  // namespace qj::host
