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
  constexpr int kPaddingShare = 16;  // padding is read like weights, so it may add at most one part in this many
  int tile_k = kLongest;
  while (tile_k > std::max(gpu::kChunkK, format.block_weights) &&
         (gpu::kTileRows * format.bytes(tile_k) > kMostBytes || (round_up(k, tile_k) - k) * kPaddingShare > k))
    tile_k /= 2;
  return tile_k;
}

std::vector<TileBit> joined(std::initializer_list<std::vector<TileBit>> parts) {
  std::vector<TileBit> all;
  for (const auto& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace

Halves Halves::then(const Halves& next) const { return {joined({low, next.low}), joined({high, next.high})}; }

Tile::Tile(const Format& format, std::int64_t k) : format_(&format), k_(choose_tile_k(format, k)) {
  // A grid entry and its signs cannot be parted, so one thread takes all the weights that they govern.
  const auto* const grid = std::get_if<Grid>(&format.code);
  run_ = grid != nullptr ? format.run(grid->signs) : 2;
}

int Tile::value_index(const std::string& field, int pair) const {
  return gpu::k_of_pair(pair, 0, run_) / format_->run(field);
}

std::vector<TileBit> Tile::value(const std::string& field, int k, int parity) const {
  const auto position = [&](int t, int bit) {
    const int own_k = k + t * run_;
    return own_k / format_->block_weights * format_->block_bytes * 8 +
           format_->field(field).positions[own_k % format_->block_weights / format_->run(field)][bit];
  };
  std::vector<TileBit> result;
  for (int bit = 0; bit < format_->field(field).width(); ++bit) {
    const int first = position(0, bit);
    const int stride = position(1, bit) - first;
    if (position(2, bit) != first + 2 * stride || position(3, bit) != first + 3 * stride)
      throw std::logic_error(format_->name + ": a quad's values of " + field + " are not evenly spaced");
    result.push_back({parity, first, stride});
  }
  return result;
}

Halves Tile::along_k(const std::string& field, int pair, int parity) const {
  const int k = gpu::k_of_pair(pair, 0, run_);
  return {value(field, k, parity), value(field, k + 1, parity)};
}

Halves Tile::across_rows(const std::string& field, int pair) const {
  const int k = gpu::k_of_pair(pair, 0, run_);
  return {value(field, k, 0), value(field, k, 1)};
}

Halves Tile::selectors(const std::string& field, int pair, bool interleaved) const {
  const auto row = [&](int parity) {
    const Halves first = along_k(field, pair, parity);
    const Halves second = along_k(field, pair + 2, parity);
    return interleaved ? joined({first.low, second.low, first.high, second.high})
                       : joined({first.low, first.high, second.low, second.high});
  };
  return {row(0), row(1)};
}

}  // namespace qj::cuda
