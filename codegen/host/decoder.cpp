#include "codegen/host/decoder.hpp"

#include <algorithm>
#include <ranges>

#include "codegen/host/mxfp8.hpp"
#include "codegen/host/primitives.hpp"
#include "codegen/problem.hpp"

namespace qj::host {

using enum Scalar;

Decoder::Decoder(const Format& format, const Steps& steps, const Isa& isa, Value blocks, Value scales_apart,
                 int weights)
    : format_(format),
      steps_(steps),
      isa_(isa),
      blocks_(blocks),
      scales_apart_(scales_apart),
      weights_(weights),
      fields_(format, isa, blocks, static_cast<int>(format.bytes_in_line(weights))) {}

int Decoder::parts() const { return ceil_div(weights_, part_weights()); }

int Decoder::part_weights() const {
  if (format_.scales_apart) return gpu::kScaledCodes;
  return steps_.quantized ? isa_.vector_bytes : isa_.lanes();
}

Value Decoder::operands(int part, int bias) {
  return std::visit([&](const auto& code) { return lower(code, part * part_weights(), bias); }, format_.code);
}

Value Decoder::values(int part) {
  if (format_.scales_apart) return load_block(isa_, blocks_ + part * part_weights(), scales_apart_ + part);
  if (format_.scale && !scales_) scales_ = scales();
  if (format_.minimum && !minimums_) minimums_ = minimums();
  const auto group_of = [&](int lane) { return (part * part_weights() + lane) / steps_.group; };
  Value weights = operands(part, 0).to(f32);
  if (scales_) weights = weights * scales_->shuffle(weights.lanes(), group_of);
  if (minimums_) weights = weights - minimums_->shuffle(weights.lanes(), group_of);
  return weights;
}

void Decoder::each_vector(const std::function<void(Value weights, int offset)>& use) {
  for (int part = 0; part < parts(); ++part) {
    const Value weights = values(part);
    for (int lane = 0; lane < part_weights(); lane += isa_.lanes())
      use(weights.slice(lane, isa_.lanes()), 4 * (part * part_weights() + lane));
  }
}

std::vector<int> Decoder::indices(const std::string& field, int first, int count, int stride) const {
  const int run = format_.run(field);
  std::vector<int> all(count);
  for (int i = 0; i < count; ++i) all[i] = (first + i * stride) % weights_ / run;
  return all;
}

Value Decoder::integers(const Int& node, const std::vector<int>& indices, Scalar lane) const {
  Value value = fields_.values(node.field, indices, lane);
  const int spare_bits = bits_of(lane) - format_.field(node.field).width();
  if (node.is_signed && spare_bits > 0) value = (value << spare_bits).signed_shift(spare_bits);
  if (node.times != 1) value = value * node.times;
  return node.plus == 0 ? value : value + node.plus;
}

// Each factor is read once for each of its values, and then spread over the groups.
Value Decoder::product(const Product& node) const {
  const auto factor = [&](const std::string& field, const auto& read) {
    const int run = format_.run(field);
    const std::vector<int> at = indices(field, 0, steps_.weights / run, run);
    const auto value_at = [&](int place) { return steps_.group_at(place) * steps_.group / run; };
    if (!steps_.evens_first || run > steps_.group) return read(at).shuffle(steps_.groups(), value_at);
    const auto every_other = [&](int first) { return read(indices(field, first * run, steps_.groups() / 2, 2 * run)); };
    const Value evens = every_other(0);
    return concatenate({evens, every_other(1)});
  };
  const Value real = factor(node.real.field, [&](const std::vector<int>& at) {
    const Value bits = fields_.values(node.real.field, at, storage_of(node.real.type));
    const Value values = bits_to_f32(isa_, node.real.type, bits, node.exponent);
    return node.negated ? values * -1 : values;
  });
  if (!node.integer) return real;
  return real * factor(node.integer->field, [&](const auto& at) { return integers(*node.integer, at, i32).to(f32); });
}

Value Decoder::lower(const Int& code, int first, int bias) const {
  return bytes(code, indices(code.field, first, part_weights(), 1), bias);
}

Value Decoder::bytes(const Int& code, const std::vector<int>& at, int bias) const {
  Int biased = code;
  biased.plus += bias;
  const bool is_only_moved = !isa_.permutes_words() && biased.plus == 0;
  if (format_.field(code.field).width() > 1 || code.is_signed || is_only_moved) return integers(biased, at, i8);
  const Value is_set = fields_.values(code.field, at, i8) > 0;
  return is_set.select(blocks_.function().constant({i8, is_set.lanes()}, biased.plus + code.times), biased.plus);
}

Value Decoder::lower(const Table& code, int first, int bias) const {
  std::array<int, 16> table{};
  std::ranges::transform(code.values, table.begin(), [&](int value) { return value + bias; });
  return look_up(isa_, table, fields_.values(code.field, indices(code.field, first, part_weights(), 1), i8));
}

Value Decoder::signs(const Grid& code) const {
  const std::vector<int> at = indices(code.signs, 0, steps_.weights / 8, 8);
  if (format_.field(code.signs).width() == 8) return fields_.values(code.signs, at, i8);
  const Value seven = fields_.values(code.signs, at, i16).to(i8);
  return seven | seven.count_ones() << 7;
}

Decoder::GridFields Decoder::grid_fields(const Grid& code) const {
  return {.indices = fields_.values(code.field,
                                    indices(code.field, 0, steps_.weights / code.entry_size, code.entry_size), i16),
          .signs = code.signs.empty() ? Value{} : signs(code),
          .plus = code.plus ? bytes(*code.plus, indices(code.plus->field, 0, steps_.weights / 8, 8), 0) : Value{}};
}

bool Decoder::stages(const Format& format, const Isa& isa) {
  const Grid* grid = std::get_if<Grid>(&format.code);
  return grid && !GridLookup(*grid, isa).is_in_registers();
}

void Decoder::stage(Value memory) const {
  const Grid& code = std::get<Grid>(format_.code);
  const GridFields fields = grid_fields(code);
  memory.store(fields.indices);
  if (!code.signs.empty()) (memory + kSignsAt).store(fields.signs);
  if (code.plus) (memory + kPlusAt).store(fields.plus + steps_.bias);
}

Value Decoder::lower(const Grid& code, int first, int bias) {
  if (!grid_) grid_.emplace(code, isa_);
  if (grid_->is_in_registers() && entries_.empty()) {
    unstaged_ = grid_fields(code);
    entries_ = grid_->from_registers(unstaged_.indices);
  } else if (entries_.empty() && !staged_) {
    stage(staged_.emplace(blocks_.function().stack("staged", kStagedBytes)));
  }
  const auto each_eight = [&](Value all, int at) {
    const int count = part_weights() / 8;
    return spread(isa_, staged_ ? (*staged_ + (at + first / 8)).load({i8, count}) : all.slice(first / 8, count));
  };
  const Value entries =
      staged_ ? grid_->from_memory(*staged_ + 2 * first / code.entry_size) : entries_[first / part_weights()];
  Value plus = blocks_.function().constant(entries.type(), bias);
  if (code.plus) plus = each_eight(unstaged_.plus, kPlusAt) + (staged_ ? bias - steps_.bias : bias);
  return code.signs.empty() ? plus + entries : add_signed(isa_, plus, entries, each_eight(unstaged_.signs, kSignsAt));
}

// Each lane multiplies its byte so that its own digit leads, and then finds in which third of the range that lies.
Value Decoder::lower(const Trits& code, int first, int bias) const {
  const auto in_block = [&](int lane) { return (first + lane) % format_.block_weights; };
  const int block_values = format_.field(code.field).count();
  std::vector<int> at(part_weights());
  for (int i = 0; i < part_weights(); ++i)
    at[i] = (first + i) % weights_ / format_.block_weights * block_values + code.value(in_block(i));
  const Value bytes = fields_.values(code.field, at, i8);
  // Comparisons are signed. Odd factors keep that offset, so a byte's digits share the subtraction.
  Value centred = bytes - 128;
  const int power = code.power(in_block(0));
  const bool is_uniform =
      std::ranges::all_of(std::views::iota(0, part_weights()), [&](int i) { return code.power(in_block(i)) == power; });
  if (is_uniform && !isa_.is_neon()) {  // x86 cannot multiply bytes, and each digit takes two additions from the last
    for (int done = 1; done < power; done *= 3) centred = ((centred + centred).fenced() + centred).fenced();
  } else {
    centred = centred * blocks_.function().constants(bytes.type(), [&](int i) { return code.power(in_block(i)); });
  }
  if (!isa_.permutes_words())
    return blocks_.function().constant(bytes.type(), bias - 1) - (centred > -43).to(i8) - (centred > 42).to(i8);
  const Value middle = blocks_.function().constant(bytes.type(), bias);
  return (centred > 42).select(middle + 1, (centred < -42).select(middle - 1, middle));
}

Value Decoder::lower(const Float& code, int first, int /*bias*/) const {
  const int count = std::min(part_weights(), weights_ - first);
  const Value bits = (blocks_ + format_.bytes(first)).load({storage_of(code.type), count});
  return bits_to_f32(isa_, code.type, bits.pad(part_weights()));
}

}  // namespace qj::host
