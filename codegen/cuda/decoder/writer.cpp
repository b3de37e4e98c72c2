#include "codegen/cuda/decoder/writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "codegen/cuda/source.hpp"
#include "templates/types.cuh"

namespace qj::cuda {
namespace {

constexpr int kChunkPairs = 2 * gpu::kChunkSteps;

/// E8M0's 255 is a number only in a product that halves it.
bool is_halved(const Product& product) { return product.real.type == FloatType::e8m0 && product.exponent < 0; }

/// The vocabulary can say more than the lowerings can do. They would decode these wrongly.
const Format& lowerable_format(const Problem& problem) {
  const Format& format = *problem.format;
  const auto require = [&](bool holds, std::string_view need) {
    if (!holds) throw std::logic_error(fmt::format("{}: on a GPU, {}", format.name, need));
  };
  for (const auto& product : {format.scale, format.minimum})
    require(!product || product->real.type != FloatType::f32, "a scale or a minimum must have 16 bits or 8");
  if (const auto* const code = std::get_if<Float>(&format.code); code != nullptr && format.scale)
    require(code->type == FloatType::e4m3 && is_power_of_two(*format.scale),
            "a float code with a scale must be E4M3, and its scale E8M0 alone");
  require(!format.scales_apart || (has_fp8_codes(format) && format.block_weights == gpu::kScaledCodes),
          "only the scales of 32 E4M3 codes can be kept apart");
  if (format.minimum) {
    const auto* const code = std::get_if<Int>(&format.code);
    require(code != nullptr && is_plain(*code), "a code with a minimum must be a plain unsigned integer");
    require(format.scale.value().integer.has_value() == format.minimum->integer.has_value(),
            "a scale and a minimum must both have an integer factor, or neither");
  }
  return format;
}

}  // namespace

int constant_run(const Format& format) {
  int run = format.block_weights;
  for (const auto& product : {format.scale, format.minimum}) {
    if (product) run = std::min(run, format.run(product->real.field));
    if (product && product->integer) run = std::min(run, format.run(product->integer->field));
  }
  return run;
}

std::string widen_pair(FloatType type, const std::string& word) {
  if (type == FloatType::e8m0) return fmt::format("from_e8m0({})", word);
  if (type == FloatType::ue4m3) return fmt::format("from_half2(ue4m3_as_half2({}))", word);
  return fmt::format("{}({})", type == FloatType::f16 ? "from_half2" : "from_bfloat2", word);
}

std::string widen_pair(const Product& product, const std::string& word) {
  return is_halved(product) ? fmt::format("half_of_e8m0({})", word) : widen_pair(product.real.type, word);
}

int widening_instructions(FloatType type) {
  if (type == FloatType::f32) return 0;
  return type == FloatType::e8m0 || type == FloatType::ue4m3 ? 7 : 2;
}

int remaining_exponent(const Product& product) {
  if (is_halved(product)) return product.exponent + 1;
  return product.exponent + (product.real.type == FloatType::ue4m3 ? 8 : 0);
}

std::string power_of_two(int exponent) { return fmt::format("0x1p{}F", exponent); }

DecoderWriter::DecoderWriter(const Problem& problem, CodeOptions options, int least_run)
    : format(lowerable_format(problem)),
      float_code(format.scale ? nullptr : std::get_if<Float>(&format.code)),
      // A word of an unpacked row is then a step's codes.
      tile(format, problem.k, has_fp8_codes(format) && !problem.packed ? 4 : least_run),
      reader(out, tile, problem),
      codes(out, reader, tile, options),
      name_(format.name + (problem.packed ? "_packed" : "_unpacked")) {}

void DecoderWriter::begin() {
  out.begin_method("Decoder(const Tile& tile, const u32* codebook) : tile_(tile), codebook_(codebook)");
  if (load_ahead) reader.load_ahead(static_cast<double>(kChunkPairs) / tile.pairs());
}

void DecoderWriter::write_chunks(std::string_view output, const std::function<std::string(int, int)>& pair_of) {
  for (int first = 0; first < tile.pairs(); first += kChunkPairs) {
    out.begin_method(fmt::format("void decode(Chunk<{}>, {})", first / kChunkPairs, output));
    if (load_ahead) reader.load_ahead((first + 2.0 * kChunkPairs) / tile.pairs());
    for (int i = 0; i < 2 * kChunkPairs; ++i)
      out.statement(fmt::format("out[{}][{}] = {};", i / 4, i % 4, pair_of(first + i / 2, i % 2)));
    out.end_method();
  }
}

Decoder DecoderWriter::finish(Constants extra_constants, const Codebook& codebook, int run) const {
  std::string text = codebook.definitions;
  text += fmt::format("/// {}: 16 rows x {} k.\nstruct Weights {{\n  using Tile = {};\n", format.name, tile.k(),
                      reader.tile_type());
  text += constants({{"kTileK", tile.k()},
                     {"kRun", run},
                     {"kCodebookQuads", codebook.bytes / 16},
                     {"kCodebookIsStored", codebook.definitions.empty() ? 0 : 1},
                     {"kLineQuads", codebook.line_bytes / 16}});
  text += constants(extra_constants);
  if (codebook.bytes > 0)
    text += fmt::format(
        "  QJ_DEVICE static Vector<u32, 4> codebook_quad([[maybe_unused]] int i) {{\n    return {};\n  }}\n",
        codebook.quad);
  text += fmt::format("\n  struct Decoder {{\n{}    Tile tile_;\n    const u32* codebook_;\n{}  }};\n}};\n\n",
                      out.methods(), out.members());
  return {.name = name_,
          .source = text,
          .tile_bytes = reader.tile_bytes(),
          .codebook_bytes = std::max(codebook.bytes, 16),
          .instructions = out.instructions() + reader.fetch_instructions(),
          .run = run};
}

std::string DecoderWriter::real(const Product& product, int pair) {
  const auto& [field, type] = product.real;
  return out.keep_as(fmt::format("{} {}", field, tile.value_index(field, pair)), "Float2", field,
                     widening_instructions(type),
                     [&] { return widen_pair(product, reader.gather(tile.across_rows(field, pair))); });
}

std::string DecoderWriter::float_pair(int pair, int parity) {
  const Float& number = *float_code;
  const Halves bits = tile.along_k(number.field, pair, parity);
  const auto key = fmt::format("{} {} {}", number.field, tile.value_index(number.field, pair), parity);
  return out.keep_as(key, "Float2", number.field, widening_instructions(number.type), [&] {
    if (number.type != FloatType::f32) return widen_pair(number.type, reader.gather(bits));
    const std::string first = reader.gather(split_word(bits.low));
    return fmt::format("Float2{{float_of({}), float_of({})}}", first, reader.gather(split_word(bits.high)));
  });
}

std::string DecoderWriter::factor_bits(const std::string& field, int pair, int offset) {
  const int run = format.run(field);
  if (run != 2 * tile.run()) return reader.gather(tile.across_rows(field, pair), offset);
  // Each half of the quad has its own value.
  const int k = gpu::k_of_pair(pair, 0, tile.run()) / run * run;
  const std::string both = reader.gather(tile.at(field, k).then(tile.at(field, k + run)), offset);
  return out.let("u32", "mine",
                 fmt::format("{} >> tile_.thread_in_quad() / 2 * {}", both, format.field(field).width()));
}

std::string DecoderWriter::integer(const Int& number, const std::string& word) {
  constexpr int kBase = 1024;  // or-ing a field into 1024.0 gives 1024 + field
  const int width = format.field(number.field).width();
  const int base = kBase + (number.is_signed ? 1 << (width - 1) : 0);
  const std::string raised =
      fmt::format("mask_and_flip({}, {:#010x}, {:#010x})", word, pair_mask(width), half2_bits(base, base));
  const int excess = number.times * base - number.plus;
  if (std::abs(excess) > 2 * kBase)  // which may be no f16
    return out.let(
        "Half2", number.field,
        fmt::format("multiply_add(subtract({}, {:#010x}), {:#010x}, {:#010x})", raised, half2_bits(base, base),
                    half2_bits(number.times, number.times), half2_bits(number.plus, number.plus)),
        3);
  return out.let("Half2", number.field,
                 number.times == 1 ? fmt::format("subtract({}, {:#010x})", raised, half2_bits(excess, excess))
                                   : fmt::format("multiply_add({}, {:#010x}, {:#010x})", raised,
                                                 half2_bits(number.times, number.times), half2_bits(-excess, -excess)),
                 2);
}

}  // namespace qj::cuda
