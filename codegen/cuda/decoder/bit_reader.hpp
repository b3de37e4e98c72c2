// Writes the loads, shifts and selects that bring any wanted bits of a tile into one register, from either layout.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "codegen/cuda/decoder/class_writer.hpp"
#include "codegen/cuda/packing.hpp"
#include "codegen/cuda/tile.hpp"
#include "codegen/problem.hpp"

namespace qj::cuda {

class BitReader {
 public:
  BitReader(ClassWriter& out, const Tile& tile, const Problem& problem);

  /// The device type that fetches such tiles.
  [[nodiscard]] std::string tile_type() const;
  /// What one takes of shared memory, and of each lane's time.
  [[nodiscard]] int tile_bytes() const;
  [[nodiscard]] int fetch_instructions() const;
  /// Whether the two rows' codes for a pair lie side by side, so that one shift serves both.
  [[nodiscard]] bool packed() const { return packing_.has_value(); }

  /// A register with these bits from `offset` up in each half. Its other bits are arbitrary.
  std::string gather(const Halves& bits, int offset = 0);
  /// Likewise, with each bit in a place of its own.
  std::string gather(const Word& bits);
  /// Where a bit lies in the register that it is loaded into.
  int place(const TileBit& bit) { return load(bit).bit; }
  /// Starts the loads of a packed tile that the first `share` of it will need, so that they are done in good time.
  void load_ahead(double share);

 private:
  struct Source {
    std::string word;
    int bit;
  };

  std::string load(const WordGroup& group);
  Source load(const TileBit& bit);
  Source load_unpacked(const TileBit& bit);
  std::pair<Source, Source> load_side_by_side(const TileBit& low, const TileBit& high);

  ClassWriter& out_;
  const Format& format_;
  // Of each row's part of a tile. Unpacked, these leave out scales that are kept apart.
  int span_;
  int alignment_;
  bool scales_in_words_;  // such scales come in aligned fours
  std::optional<Packing> packing_;
};

}  // namespace qj::cuda
