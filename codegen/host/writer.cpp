#include "codegen/host/writer.hpp"

namespace qj::host {

using enum Scalar;

Writer::Writer(const std::string& name, Problem kernel_problem, const Isa& kernel_isa, Rounding rounding)
    : Function(name,
               {{"args", pointer}, {"first_row", i64}, {"end_row", i64}, {"first_token", i64}, {"end_token", i64}}),
      problem(std::move(kernel_problem)),
      isa(kernel_isa),
      steps(*problem.format, problem.k, isa, rounding) {}

void Writer::each_step(const StepBody& body) {
  if (steps.whole > 0) loop("step", 0, steps.whole, 1, [&](Value step) { body(step, steps.weights); });
  if (steps.tail > 0) body(constant({i64}, static_cast<double>(steps.whole)), steps.tail);
}

void Writer::each_tile(int size, const std::function<void(Value token, int size)>& body) {
  for (Value next = first_token; size > 0; --size)
    next = loop("token", next, end_token - (size - 1), size, [&](Value token) { body(token, size); });
}

void Writer::each_vector(const std::function<void(Value row, int lanes)>& body) {
  Value next = first_row;
  for (const int lanes : problem.scaled_output() ? std::vector{gpu::kScaledCodes} : std::vector{isa.lanes(), 1})
    next = loop("row", next, end_row - (lanes - 1), lanes, [&](Value row) { body(row, lanes); });
}

Decoder Weights::decoder(const Row& row, Value step, int count) const {
  const Steps& steps = kernel_.steps;
  const Value scales = scales_ ? scales_->in_row(row.scales, step * (steps.weights / gpu::kScaledCodes)) : Value{};
  return {*kernel_.problem.format, steps, kernel_.isa, blocks(row, step), scales, count};
}

TileRecords TileRecords::operator+(Value bytes) const {
  TileRecords moved = *this;
  for (Value& start : moved.starts_) start = start + bytes;
  return moved;
}

Value TileRecords::load(int t, int offset, Type type) const {
  return (starts_.size() == 1 ? starts_[0] + (t * record_bytes_ + offset) : starts_[t] + offset).load(type);
}

// Except by tiles, an expert's tokens are read where they lie, so a token's slots all share one conversion.
Value Operands::record(Value step, Value token) const {
  const Value input = kernel_.problem.experts > 0 && !kernel_.steps.bf16 ? (sources_ + token * 8).load({i64}) : token;
  return kernel_.record(records_, inputs_, step, input);
}

TileRecords Operands::records(Value step, Value token, int size) const {
  std::vector<Value> starts(kernel_.problem.experts > 0 ? size : 1);
  for (int t = 0; t < std::ssize(starts); ++t) starts[t] = record(step, token + t);
  return {starts, kernel_.steps.record_bytes()};
}

}  // namespace qj::host
