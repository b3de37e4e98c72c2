// What the kernels for many tokens share: decoding rows so that lanes run across them, and fetching the next ones.
#pragma once

#include <vector>

#include "codegen/host/writer.hpp"

namespace qj::host {

/// One step of as many rows as a vector has lanes, on their way to a panel. A decoded row is a list of 32-bit words:
/// its floats; or its codes, a scale for each group, then any minimums.
class PanelRows {
 public:
  PanelRows(Writer& kernel, const Weights& weights);

  /// How many hold floats or codes, and how many there are, in whole vectors.
  [[nodiscard]] int operand_words() const { return operand_words_; }
  [[nodiscard]] int words() const { return words_; }

  /// Rows past the end repeat the last one.
  void decode(Value first_row, Value step) const;
  /// As many words as there are lanes, each as one vector of floats across the rows.
  [[nodiscard]] std::vector<Value> across(Value first_word) const;

 private:
  void decode(Value first_row, Value step, int count) const;

  Writer& kernel_;
  const Weights& weights_;
  bool keeps_codes_;
  int operand_words_;
  int words_;
  Value rows_;
};

/// Fetches the next panel's rows, evenly over the time that these take.
class Prefetcher {
 public:
  /// Every `rounds` calls of `advance` fetch `bytes`. With fewer than `least_rounds`, they fetch only a part.
  Prefetcher(Writer& kernel, int bytes, Value rounds, int least_rounds);

  void advance() const;

 private:
  Variable next_;
  int lines_;
  Value pace_;
};

void clear_sums(Writer& kernel, const Operands& operands, const Plan& plan);

}  // namespace qj::host
