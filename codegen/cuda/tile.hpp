// A tile of weights as one thread of a quad sees it: which bits of its two rows make up each register that it needs.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "codegen/format.hpp"

namespace qj::cuda {

/// A bit of GGUF bytes, as thread 0 of a quad finds it.
struct TileBit {
  int parity;    // 0 in the thread's even row, 1 in its odd row
  int position;  // from the start of that row's part of the tile
  int stride;    // how much further on each next thread finds its own; 0 if they share it

  auto operator<=>(const TileBit&) const = default;
};

/// The bits wanted in the low and in the high half of a register, lowest first. Both have the same number.
struct Halves {
  std::vector<TileBit> low;
  std::vector<TileBit> high;

  [[nodiscard]] int width() const { return static_cast<int>(low.size()); }
  /// These bits, with `next` above them.
  [[nodiscard]] Halves then(const Halves& next) const;
};

/// A thread holds pairs of weights of each row: pair 2s and pair 2s + 1 feed MMA step s.
class Tile {
 public:
  /// The tile for rows of `k` weights.
  Tile(const Format& format, std::int64_t k);

  [[nodiscard]] const Format& format() const { return *format_; }
  [[nodiscard]] int k() const { return k_; }
  [[nodiscard]] int pairs() const { return k_ / 8; }
  /// The bytes of one row.
  [[nodiscard]] int span() const { return static_cast<int>(format_->bytes(k_)); }
  /// How many consecutive k a thread owns.
  [[nodiscard]] int run() const { return run_; }

  /// Which of the field's values governs a pair, counted along the tile. Equal for pairs that share one.
  [[nodiscard]] int value_index(const std::string& field, int pair) const;
  /// Whether the four threads of a quad always want the same value of the field.
  [[nodiscard]] bool shared(const std::string& field) const { return format_->run(field) >= 4 * run_; }

  /// Of a field with one value to a weight: the pair's two values, side by side.
  [[nodiscard]] Halves along_k(const std::string& field, int pair, int parity) const;
  /// Of any other field: the value that governs the pair in each row, side by side.
  [[nodiscard]] Halves across_rows(const std::string& field, int pair) const;
  /// Of a table's indices: for each row, those of this pair and of the next step's. Packed tiles have one pair after
  /// the other. GGUF bytes have them interleaved.
  [[nodiscard]] Halves selectors(const std::string& field, int pair, bool interleaved) const;

 private:
  [[nodiscard]] std::vector<TileBit> value(const std::string& field, int k, int parity) const;

  const Format* format_;
  int k_;
  int run_;
};

}  // namespace qj::cuda
