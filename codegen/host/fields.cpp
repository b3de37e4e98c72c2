#include "codegen/host/fields.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "codegen/field_access.hpp"
#include "codegen/host/primitives.hpp"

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
Value shift(const Isa& isa, Value value, const std::function<int(int)>& distance) {
  const auto ever_goes = [&](int direction) {
    return !for_all(value.lanes(), [&](int i) { return direction * distance(i) <= 0; });
  };
  if (isa.is_neon() && value.lanes() * bits_of(value.type().scalar) == 8 * isa.vector_bytes && ever_goes(1) &&
      ever_goes(-1))
    return shift_either_way(value, distance);
  for (const int direction : {1, -1}) {
    if (!ever_goes(direction)) continue;
    const auto part = [&](int i) { return std::max(direction * distance(i), 0); };
    const Value amounts = value.function().constants(value.type(), part);
    value = direction > 0 ? value << amounts : value >> amounts;
  }
  return value;
}

/// Joins the pieces that go on in the next byte, as far as a word of `bits` holds them.
std::vector<Piece> join(std::span<const Piece> pieces, int bits) {
  std::vector<Piece> joined{pieces.front()};
  for (const Piece& piece : pieces.subspan(1)) {
    Piece& last = joined.back();
    const int end = last.shift + last.width;
    if (8 * last.byte + end == 8 * piece.byte + piece.shift && end + piece.width <= bits)
      last.width += piece.width;
    else
      joined.push_back(piece);
  }
  return joined;
}

}  // namespace

/// One piece of each lane's value, which may span bytes. A lane whose value has fewer pieces has one of no width.
struct FieldReader::Lanes : std::vector<Piece> {
  [[nodiscard]] int count() const { return static_cast<int>(size()); }
  [[nodiscard]] int distance(int i) const { return at(i).place - at(i).shift; }
  [[nodiscard]] std::int64_t mask(int i) const { return ((std::int64_t{1} << at(i).width) - 1) << at(i).place; }

  /// The least integer type that holds each piece where it lies.
  [[nodiscard]] Scalar word() const {
    int end = 0;
    for (const Piece& piece : *this) end = std::max(end, piece.shift + piece.width);
    if (end <= 8) return i8;
    return end <= 16 ? i16 : i32;
  }

  /// As the scales of small blocks are. Their words are then loaded one by one, and need no shuffle.
  [[nodiscard]] bool are_far_apart() const {
    return for_all(count() - 1, [&](int i) { return std::abs(at(i + 1).byte - at(i).byte) >= kShuffleWindow; });
  }

  /// Whether every two lanes take the low and high half of a nibble to their lowest bits.
  [[nodiscard]] bool are_halves_of_nibbles() const {
    return for_all(count(),
                   [&](int i) { return mask(i) == 3 && at(i).shift == (at(i - i % 2).shift & 4) + i % 2 * 2; });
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

Value FieldReader::words(const Lanes& lanes, Scalar word, int every) const {
  const int size = bits_of(word) / 8;
  std::vector<int> bytes;
  for (int i = 0; i < lanes.count(); i += every)
    for (int j = 0; j < size; ++j) bytes.push_back(std::min(lanes[i].byte + j, bytes_ - 1));
  if (size == 1 || !lanes.are_far_apart()) return gather(bytes).as(word);
  std::vector<Value> all;
  for (auto at = bytes.begin(); at != bytes.end(); at += size) all.push_back(gather({at, at + size}).as(word));
  return concatenate(all);
}

// LLVM takes a vector of a few bytes apart on NEON, so there each whole vector is made at once, with its zeros.
Value FieldReader::widened_words(const Lanes& lanes, Scalar word, Scalar lane) const {
  if (!isa_.is_neon()) return words(lanes, word).widen(lane);
  if (lanes.count() == 1 && lanes[0].byte + bits_of(word) / 8 <= bytes_)
    return (blocks_ + lanes[0].byte).load({word}).widen(lane);
  const int count = std::min(lanes.count(), 8 * isa_.vector_bytes / bits_of(lane));
  std::vector<Value> vectors;
  for (auto at = lanes.begin(); at != lanes.end(); at += count)
    vectors.push_back(pick_vector({{at, at + count}}, word, lane).as(lane).slice(0, count));
  return concatenate(vectors);
}

Value FieldReader::pick_vector(const Lanes& lanes, Scalar word, Scalar lane) const {
  const int size = bits_of(word) / 8;
  const int spacing = bits_of(lane) / 8;
  Value vector = blocks_.function().constant({word, kShuffleWindow / size}, 0);
  if (lanes.are_far_apart() && for_all(lanes.count(), [&](int i) { return lanes[i].byte + size <= bytes_; })) {
    for (int i = 0; i < lanes.count(); ++i)
      vector = vector.with(i * spacing / size, (blocks_ + lanes[i].byte).load({word}));
    return vector;
  }

  constexpr int kNone = std::numeric_limits<int>::max();
  std::vector<int> bytes(kShuffleWindow, kNone);  // that are yet to be read
  for (int i = 0; i < lanes.count(); ++i)
    for (int j = 0; j < size; ++j) bytes[i * spacing + j] = std::min(lanes[i].byte + j, bytes_ - 1);
  vector = vector.as(i8);
  while (std::ranges::min(bytes) != kNone) {
    const int start = std::min(std::ranges::min(bytes), bytes_ - kShuffleWindow);
    const Value window = (blocks_ + start).load(vector.type());
    if (for_all(kShuffleWindow, [&](int i) { return bytes[i] == start + i; })) return window;
    vector = vector | pick_bytes(window, [&](int i) { return bytes[i] - start; });
    std::ranges::replace_if(bytes, [&](int byte) { return byte < start + kShuffleWindow; }, kNone);
  }
  return vector;
}

// x86 cannot shift single bytes. Words move instead, and the mask removes what spills between their bytes.
Value FieldReader::extract_bytes(const Lanes& lanes) const {
  const Value bytes = words(lanes, i8);
  const auto moved = [&](Scalar word, int leader, const auto& keeps) {
    const int size = bits_of(word) / 8;
    return shift(isa_, bytes.as(word), [&](int i) { return lanes.distance(size * i + leader); }).as(i8) &
           blocks_.function().constants(bytes.type(), [&](int i) { return keeps(i) ? lanes.mask(i) : 0; });
  };
  if (for_all(lanes.count(), [&](int i) { return lanes.distance(i) == lanes.distance(i - i % 4); }))
    return moved(i32, 0, [](int) { return true; });
  if (isa_.vector_bytes <= 32 && isa_.shuffles_bytes && lanes.are_halves_of_nibbles()) {
    const Value nibbles = shift(isa_, bytes.as(i16), [&](int i) { return lanes.distance(2 * i); }).as(i8);
    const Value halves =
        nibbles & blocks_.function().constants(bytes.type(), [](int i) { return i % 2 == 0 ? 3 : 12; });
    return look_up(isa_, {0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3}, halves);
  }
  return moved(i16, 0, [](int i) { return i % 2 == 0; }) | moved(i16, 1, [](int i) { return i % 2 == 1; });
}

Value FieldReader::extract(const Lanes& lanes, Scalar lane) const {
  Function& function = blocks_.function();
  const Type type{lane, lanes.count()};
  if (lanes.are_flags() && !isa_.is_neon())
    return flags_of(isa_, words(lanes, i8, 8), lane).select(function.constant(type, lanes.mask(0)), 0);

  const Scalar word = lanes.word();
  if (for_all(type.lanes, [&](int i) { return lanes[i].width == bits_of(word) && lanes[i].place == 0; }))
    return widened_words(lanes, word, lane);
  if (lane == i8 && type.lanes % 4 == 0 && !isa_.is_neon()) return extract_bytes(lanes);
  return shift(isa_, widened_words(lanes, word, lane), [&](int i) { return lanes.distance(i); }) &
         function.constants(type, [&](int i) { return lanes.mask(i); });
}

Value FieldReader::values(const std::string& field, const std::vector<int>& indices, Scalar lane) const {
  const FieldAccess access(format_.field(field));
  std::vector<std::vector<Piece>> values;
  std::size_t most_pieces = 0;
  for (const int index : indices) {
    for (Piece& piece : values.emplace_back(join(access.pieces(index % access.count()), bits_of(lane))))
      piece.byte += index / access.count() * format_.block_bytes;
    most_pieces = std::max(most_pieces, values.back().size());
  }

  const auto layer = [&](std::size_t i) {
    Lanes lanes;
    for (const std::vector<Piece>& pieces : values)
      lanes.push_back(i < pieces.size() ? pieces[i] : Piece{pieces.back().byte, 0, 0, 0});
    return extract(lanes, lane);
  };
  Value value = layer(0);
  for (std::size_t i = 1; i < most_pieces; ++i) value = value | layer(i);
  return value;
}

}  // namespace qj::host
