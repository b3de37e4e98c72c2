#include "codegen/cuda/tile.hpp"

#include <algorithm>
#include <stdexcept>

#include "codegen/problem.hpp"
#include "templates/types.cuh"

namespace qj::cuda {
namespace {

/// Long tiles spread the cost of a copy and its barrier; short ones pad less, and let a ring hold more of them.
int choose_tile_k(const Format& format, std::int64_t k) {
  constexpr int kLongest = 256;
  constexpr int kMostBytes = 4608;
  constexpr int kPaddingShare = 14;  // padding is read like weights, so it may add at most one part in this many
  int tile_k = kLongest;
  while (tile_k > std::max(gpu::kChunkK, format.block_weights) &&
         (gpu::kTileRows * format.bytes(tile_k) > kMostBytes || (round_up(k, tile_k) - k) * kPaddingShare > k))
    tile_k /= 2;
  return tile_k;
}

/// What cannot be parted goes to one thread: a grid's entry with its signs, and all the digits of a byte.
int choose_run(const Format& format) {
  return std::visit(
      ByKind{[](const Grid&) { return 8; }, [](const Trits&) { return 4; }, [](const auto&) { return 2; }},
      format.code);
}

/// The distance between the four threads' places.
template <class Place>
int even_stride(const Format& format, const std::string& field, Place place) {
  const int stride = place(1) - place(0);
  if (place(2) != place(1) + stride || place(3) != place(2) + stride)
    throw std::logic_error(format.name + ": a quad's values of " + field + " are not evenly spaced");
  return stride;
}

std::vector<TileBit> joined(std::initializer_list<std::vector<TileBit>> parts) {
  std::vector<TileBit> all;
  for (const auto& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace

Halves Halves::then(const Halves& next) const { return {joined({low, next.low}), joined({high, next.high})}; }

Tile::Tile(const Format& format, std::int64_t k, int least_run)
    : format_(&format), k_(choose_tile_k(format, k)), run_(std::max(choose_run(format), least_run)) {}

int Tile::value_index(const std::string& field, int pair) const {
  return gpu::k_of_pair(pair, 0, run_) / format_->run(field);
}

int Tile::position(const std::string& field, int k, int bit) const {
  const int place = format_->field(field).positions[k % format_->block_weights / format_->run(field)][bit];
  const auto in_line = [&](int weights) { return static_cast<int>(format_->bytes_in_line(weights)) * 8; };
  if (place < in_line(format_->block_weights)) return in_line(k) + place;
  return in_line(k_) + k / format_->block_weights * 8 + place % 8;
}

std::vector<TileBit> Tile::value(const std::string& field, int k, int parity) const {
  std::vector<TileBit> result;
  for (int bit = 0; bit < format_->field(field).width(); ++bit) {
    const auto place = [&](int t) { return position(field, k + t * run_, bit); };
    result.push_back({parity, place(0), even_stride(*format_, field, place)});
  }
  return result;
}

Halves Tile::along_k(const std::string& field, int pair, int parity) const {
  const int k = gpu::k_of_pair(pair, 0, run_);
  return {value(field, k, parity), value(field, k + 1, parity)};
}

Word Tile::step_bytes(const std::string& field, int step, int parity) const {
  const Halves first = along_k(field, 2 * step, parity);
  const Halves second = along_k(field, 2 * step + 1, parity);
  Word word;
  for (const TileBit& bit : joined({first.low, first.high, second.low, second.high}))
    word.emplace(static_cast<int>(word.size()), bit);
  return word;
}

Halves Tile::across_rows(const std::string& field, int pair) const {
  const int k = gpu::k_of_pair(pair, 0, run_);
  return {value(field, k, 0), value(field, k, 1)};
}

Halves Tile::at(const std::string& field, int k) const {
  Halves result;
  for (int bit = 0; bit < format_->field(field).width(); ++bit) {
    result.low.push_back({0, position(field, k, bit), 0});
    result.high.push_back({1, position(field, k, bit), 0});
  }
  return result;
}

Halves Tile::selectors(const std::string& field, int pair, int other_pair, bool interleaved) const {
  const auto row = [&](int parity) {
    const Halves first = along_k(field, pair, parity);
    const Halves second = along_k(field, other_pair, parity);
    return interleaved ? joined({first.low, second.low, first.high, second.high})
                       : joined({first.low, first.high, second.low, second.high});
  };
  return {row(0), row(1)};
}

Word Tile::sign_planes(const std::string& field, int pair) const {
  const int first_sign = pair % 4 / 2 * 4;
  const int first_pair = pair / kSignPairs * kSignPairs;
  Word word;
  for (int other = first_pair; other < first_pair + kSignPairs; other += 4) {
    const Halves signs = across_rows(field, other);
    for (int i = 0; i < 4 && first_sign + i < signs.width(); ++i) {
      word[8 * i + 7 - sign_depth(other, 0)] = signs.low[first_sign + i];
      word[8 * i + 7 - sign_depth(other, 1)] = signs.high[first_sign + i];
    }
  }
  return word;
}

Digits Tile::digits(const Trits& code, int pair, int parity) const {
  const Field& field = format_->field(code.field);
  const int first_k = gpu::k_of_pair(pair, 0, run_);
  const auto in_block = [&](int k, int t) { return (k + t * run_) % format_->block_weights; };
  const auto byte = [&](int k) {
    const auto place = [&](int t) {
      return static_cast<int>(format_->bytes(k)) * 8 + field.positions[code.value(in_block(k, t))].front();
    };
    std::vector<TileBit> bits(field.width(), {parity, place(0), even_stride(*format_, code.field, place)});
    for (int bit = 0; bit < field.width(); ++bit) bits[bit].position += bit;
    return bits;
  };
  const auto place = [&](int k, int t) { return code.places[in_block(k, t)] % 5; };
  const Halves bytes{byte(first_k), byte(first_k + 1)};
  const bool shared = bytes.low.front().stride == 0;
  for (int i = 0; i < 8; ++i)
    if (place(first_k + i % 2, i / 2) != place(first_k, 0) + (shared ? i / 2 : 0))
      throw std::logic_error(format_->name + ": a quad's digits are not in step");
  return {bytes, place(first_k, 0), shared};
}

}  // namespace qj::cuda
