// A tile of weights as one thread of a quad sees it: which bits of its two rows make up each register that it needs.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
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

/// The bits wanted in a register, by their places in it.
using Word = std::map<int, TileBit>;

/// Where a pair's two base-3 digits are.
struct Digits {
  Halves bytes;
  int place;    // in each byte, counted from the first digit after the point
  bool shared;  // the quad's threads have the same bytes, and each next one takes the next digit
};

inline bool has_fp8_codes(const Format& format) {
  const auto* const code = std::get_if<Float>(&format.code);
  return code != nullptr && code->type == FloatType::e4m3;
}

/// A thread holds pairs of weights of each row: pair 2s and pair 2s + 1 feed MMA step s.
class Tile {
 public:
  /// The tile for rows of `k` weights. Packed tiles have the default run; unpacked ones may be read in longer runs.
  Tile(const Format& format, std::int64_t k, int least_run = 2);

  [[nodiscard]] const Format& format() const { return *format_; }
  [[nodiscard]] int k() const { return k_; }
  [[nodiscard]] int pairs() const { return k_ / 8; }
  /// The bytes of one row.
  [[nodiscard]] int span() const { return static_cast<int>(format_->bytes(k_)); }
  /// How many of those are scales that the format keeps apart. They are counted after all the others.
  [[nodiscard]] int scales_apart() const { return span() - static_cast<int>(format_->bytes_in_line(k_)); }
  /// How many consecutive k a thread owns.
  [[nodiscard]] int run() const { return run_; }

  /// Which of the field's values governs a pair, counted along the tile. Equal for pairs that share one.
  [[nodiscard]] int value_index(const std::string& field, int pair) const;
  /// Whether the four threads of a quad always want the same value of the field.
  [[nodiscard]] bool shared(const std::string& field) const { return format_->run(field) >= 4 * run_; }

  /// Of a field with one value to a weight: the pair's two values, side by side.
  [[nodiscard]] Halves along_k(const std::string& field, int pair, int parity) const;
  /// Of a field with a byte to a weight: the row's four of an MMA step, in order.
  [[nodiscard]] Word step_bytes(const std::string& field, int step, int parity) const;
  /// Of a field that the quad shares, or that each thread has its own values of: the value that governs the pair in
  /// each row, side by side.
  [[nodiscard]] Halves across_rows(const std::string& field, int pair) const;
  /// Likewise the value that governs the tile's weight `k`, whichever thread holds that weight.
  [[nodiscard]] Halves at(const std::string& field, int k) const;
  /// Of a table's indices: for each row, those of two pairs. Packed tiles have a step's pairs one after the other. GGUF
  /// bytes have two pairs interleaved.
  [[nodiscard]] Halves selectors(const std::string& field, int pair, int other_pair, bool interleaved) const;
  /// Of a grid's signs: byte i has those of the i-th weight of this pair's step, and of the same step in the other
  /// runs and rows of its kSignPairs. A sign that is not stored leaves its byte out.
  [[nodiscard]] Word sign_planes(const std::string& field, int pair) const;
  /// How far below the top of each of those bytes a row's sign is.
  [[nodiscard]] static int sign_depth(int pair, int parity) { return pair % kSignPairs / 4 * 2 + parity; }
  [[nodiscard]] Digits digits(const Trits& code, int pair, int parity) const;

  static constexpr int kSignPairs = 16;  // four runs of two rows fill a byte

 private:
  [[nodiscard]] int position(const std::string& field, int k, int bit) const;
  [[nodiscard]] std::vector<TileBit> value(const std::string& field, int k, int parity) const;

  const Format* format_;
  int k_;
  int run_;
};

}  // namespace qj::cuda
