#include "codegen/host/panel_rows.hpp"

#include "codegen/host/primitives.hpp"

namespace qj::host {

using enum Scalar;

PanelRows::PanelRows(Writer& kernel, const Weights& weights)
    : kernel_(kernel),
      weights_(weights),
      keeps_codes_(kernel.steps.int8 || kernel.steps.bf16),
      operand_words_(keeps_codes_ ? kernel.steps.weights / 4 : kernel.steps.weights),
      words_(round_up(
          operand_words_ + (keeps_codes_ ? kernel.steps.groups() * (kernel.problem.format->minimum ? 2 : 1) : 0),
          kernel.isa.lanes())),
      rows_(kernel.stack("rows", kernel.isa.vector_bytes * words_)) {}

void PanelRows::decode(Value first_row, Value step) const {
  const Steps& steps = kernel_.steps;
  const auto whole = [&] { decode(first_row, step, steps.weights); };
  const auto tail = [&] { decode(first_row, step, steps.tail); };
  if (steps.whole > 0 && steps.tail > 0)
    kernel_.branch(step < steps.whole, whole, tail);
  else
    steps.whole > 0 ? whole() : tail();
}

void PanelRows::decode(Value first_row, Value step, int count) const {
  kernel_.loop("row", 0, kernel_.isa.lanes(), 1, [&](Value row) {
    Decoder decoder = weights_.decoder(weights_.row((first_row + row).min(kernel_.end_row - 1)), step, count);
    const Value words = rows_ + row * (4 * words_);
    if (!keeps_codes_) {
      decoder.each_vector([&](Value vector, int offset) { (words + offset).store(vector); });
      return;
    }
    for (int part = 0; part < decoder.parts(); ++part)
      (words + part * kernel_.isa.vector_bytes).store(decoder.operands(part, kernel_.steps.bias));
    const Value scales = decoder.scales();
    (words + kOperandBytes).store(kernel_.problem.format->minimum ? concatenate({scales, decoder.minimums()}) : scales);
  });
}

std::vector<Value> PanelRows::across(Value first_word) const {
  const int lanes = kernel_.isa.lanes();
  const Value from = rows_ + first_word * 4;
  std::vector<Value> square(lanes);
  for (int i = 0; i < lanes; ++i) square[i] = (from + i * 4 * words_).load({f32, lanes});
  return transpose(square);
}

Prefetcher::Prefetcher(Writer& kernel, int bytes, Value rounds, int least_rounds)
    : next_(kernel.argument(offsetof(MultiplyArgs, next_weights), pointer)),
      lines_(ceil_div(bytes, kCacheLine * least_rounds)),
      pace_((kernel.constant({i64}, ceil_div(bytes, lines_)) / rounds + 1).min(kCacheLine)) {}

void Prefetcher::advance() const {
  for (int line = 0; line < lines_; ++line) {
    (*next_).prefetch(2);
    next_.set(*next_ + pace_);
  }
}

void clear_sums(Writer& kernel, const Operands& operands, const Plan& plan) {
  kernel.loop("token", kernel.first_token, kernel.end_token, 1,
              [&](Value token) { operands.sums(token).store(kernel.constant({f32, plan.rows}, 0)); });
}

}  // namespace qj::host
