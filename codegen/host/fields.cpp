#include "codegen/host/fields.hpp"

#include <algorithm>
#include <bit>

#include "codegen/field_access.hpp"

namespace qj::host {
namespace {

using enum Scalar;

/// Byte shuffles are cheap within 16 bytes on every CPU, and dear beyond.
constexpr int kShuffleWindow = 16;

template <class Predicate>
bool for_all(int count, Predicate holds) {
  for (int i = 0; i < count; ++i)
    if (!holds(i)) return false;
  return true;
}

/// Shifts each lane left by `distance(lane)`, or right if that is negative.
Value shift(Value value, const std::function<int(int)>& distance) {
  for (const int direction : {1, -1}) {
    const auto part = [&](int i) { return std::max(direction * distance(i), 0); };
    if (for_all(value.lanes(), [&](int i) { return part(i) == 0; })) continue;
    const Value amounts = value.function().constants(value.type(), part);
    value = direction > 0 ? value << amounts : value >> amounts;
  }
  return value;
}

}  // namespace

/// One piece of each lane's value. A lane whose value has fewer pieces has one of no width.
struct FieldReader::Lanes : std::vector<Piece> {
  [[nodiscard]] int count() const { return static_cast<int>(size()); }

  [[nodiscard]] std::vector<int> bytes(int every = 1) const {
    std::vector<int> all;
    for (int i = 0; i < count(); i += every) all.push_back(at(i).byte);
    return all;
  }

  /// Whether every eight lanes take the eight bits of one byte, in order, to one place.
  [[nodiscard]] bool are_flags() const {
    return count() % 8 == 0 && for_all(count(), [&](int i) {
             const Piece& piece = at(i);
             return piece.width == 1 && piece.shift == i % 8 && piece.byte == at(i - i % 8).byte &&
                    piece.place == front().place;
           });
  }
};

Value FieldReader::gather(const std::vector<int>& bytes) const {
  const int count = static_cast<int>(bytes.size());
  if (for_all(count, [&](int i) { return bytes[i] == bytes[0] + i; })) return (blocks_ + bytes[0]).load({i8, count});

  const auto [low, high] = std::ranges::minmax(bytes);
  if (high - low < kShuffleWindow) {
    const int window = std::min(static_cast<int>(std::bit_ceil(high - low + 1U)), bytes_);
    const int start = std::min(low, bytes_ - window);
    return (blocks_ + start).load({i8, window}).shuffle(count, [&](int i) { return bytes[i] - start; });
  }
  const auto middle = bytes.begin() + count / 2;
  return concatenate({gather({bytes.begin(), middle}), gather({middle, bytes.end()})});
}

Value FieldReader::extract(const Lanes& lanes, Scalar lane) const {
  Function& function = blocks_.function();
  const Type type{lane, lanes.count()};
  if (lanes.are_flags()) return gather(lanes.bytes(8)).as(i1).select(function.constant(type, 1 << lanes[0].place), 0);

  Value value = gather(lanes.bytes()).widen(lane);
  const auto distance = [&](int i) { return lanes[i].place - lanes[i].shift; };
  // x86 cannot shift single bytes. Where four move together, the mask removes what spills between them.
  if (lane == i8 && type.lanes % 4 == 0 &&
      for_all(type.lanes, [&](int i) { return distance(i) == distance(i - i % 4); }))
    value = shift(value.as(i32), [&](int i) { return distance(4 * i); }).as(i8);
  else
    value = shift(value, distance);
  if (for_all(type.lanes, [&](int i) { return lanes[i].width == 8; })) return value;
  return value & function.constants(type, [&](int i) { return lanes[i].mask() << lanes[i].place; });
}

Value FieldReader::values(const std::string& field, const std::vector<int>& indices, Scalar lane) const {
  const FieldAccess access(format_.field(field));
  std::size_t most_pieces = 0;
  for (const int index : indices) most_pieces = std::max(most_pieces, access.pieces(index % access.count()).size());

  std::vector<Lanes> layers(most_pieces);
  for (const int index : indices) {
    const std::span<const Piece> pieces = access.pieces(index % access.count());
    for (std::size_t layer = 0; layer < most_pieces; ++layer) {
      Piece piece = layer < pieces.size() ? pieces[layer] : Piece{pieces.back().byte, 0, 0, 0};
      piece.byte += index / access.count() * format_.block_bytes;
      layers[layer].push_back(piece);
    }
  }

  // Values that fill their lanes, and lie in memory as such, are simply loaded.
  const int count = layers[0].count();
  const int size = blocks_.function().constant({lane}, 0).as(i8).lanes();
  const auto is_plain = [&](int i) {
    return for_all(size, [&](int j) { return layers[j][i].width == 8 && layers[j][i].byte == layers[0][i].byte + j; });
  };
  if (size > 1 && std::ssize(layers) == size && for_all(count, is_plain)) {
    const std::vector<int> starts = layers[0].bytes();
    std::vector<Value> scalars(count);
    std::ranges::transform(starts, scalars.begin(), [&](int start) { return (blocks_ + start).load({lane}); });
    return concatenate(scalars);
  }

  Value value = extract(layers[0], lane);
  for (std::size_t layer = 1; layer < most_pieces; ++layer) value = value | extract(layers[layer], lane);
  return value;
}

Value FieldReader::flags(const std::string& field, const std::vector<int>& indices) const {
  return values(field, indices, i8).as(i1);
}

}  // namespace qj::host
