// Every weight format, described once; nothing else names one. The layouts are those of ggml (MIT, the ggml authors).
// Fields: d and dmin are floats, s and m multiply them per group, and q is the code or its index.
#include "codegen/codebooks.hpp"
#include "codegen/format.hpp"

namespace qj {
namespace {

std::vector<Format> describe_formats() {
  const auto half = [](int byte) { return bits(16, 8 * byte); };
  // Groups 0 to 3 have their six bits together. Groups 4 to 7 have a nibble each, and the top two bits of those bytes.
  const auto six_bits = [](int start, int nibbles) {
    return chain(bits(6, start, {{4, 8}}), planes(bits(4, nibbles, {{4, 8}}), bits(2, start + 6, {{4, 8}})));
  };
  const Float d{"d"};
  const Float dmin{"dmin"};

  // clang-format off
  return {
      {.name = "F32", .id = 0, .block_weights = 1, .block_bytes = 4,
       .code = Float{"q", FloatType::f32}, .fields = {{"q", bits(32, 0)}}},
      {.name = "F16", .id = 1, .block_weights = 1, .block_bytes = 2,
       .code = Float{"q", FloatType::f16}, .fields = {{"q", half(0)}}},
      {.name = "BF16", .id = 30, .block_weights = 1, .block_bytes = 2,
       .code = Float{"q", FloatType::bf16}, .fields = {{"q", half(0)}}},

      {.name = "Q4_0", .id = 2, .block_weights = 32, .block_bytes = 18,
       .code = Int{.field = "q", .plus = -8}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(4, 32, 2, 16)}}},
      {.name = "Q5_0", .id = 6, .block_weights = 32, .block_bytes = 22,
       .code = Int{.field = "q", .plus = -16}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", planes(striped(4, 32, 6, 16), striped(1, 32, 2))}}},
      {.name = "Q8_0", .id = 8, .block_weights = 32, .block_bytes = 34,
       .code = Int{.field = "q", .is_signed = true}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(8, 32, 2)}}},

      {.name = "Q4_K", .id = 12, .block_weights = 256, .block_bytes = 144,
       .code = Int{"q"}, .scale = Product{d, Int{"s"}}, .minimum = Product{dmin, Int{"m"}},
       .fields = {{"d", half(0)}, {"dmin", half(2)}, {"s", six_bits(32, 96)}, {"m", six_bits(64, 100)},
                  {"q", striped(4, 256, 16, 32)}}},
      {.name = "Q5_K", .id = 13, .block_weights = 256, .block_bytes = 176,
       .code = Int{"q"}, .scale = Product{d, Int{"s"}}, .minimum = Product{dmin, Int{"m"}},
       .fields = {{"d", half(0)}, {"dmin", half(2)}, {"s", six_bits(32, 96)}, {"m", six_bits(64, 100)},
                  {"q", planes(striped(4, 256, 48, 32), striped(1, 256, 16, 32))}}},
      {.name = "Q6_K", .id = 14, .block_weights = 256, .block_bytes = 210,
       .code = Int{.field = "q", .plus = -32}, .scale = Product{d, Int{.field = "s", .is_signed = true}},
       .fields = {{"d", half(208)}, {"s", striped(8, 16, 192)},
                  {"q", planes(striped(4, 256, 0, 64), striped(2, 256, 128, 32))}}},

      {.name = "IQ4_XS", .id = 23, .block_weights = 256, .block_bytes = 136,
       .code = Table{"q", kIq4Values}, .scale = Product{d, Int{.field = "s", .plus = -32}},
       .fields = {{"d", half(0)}, {"s", planes(striped(4, 8, 4), striped(2, 8, 2))}, {"q", striped(4, 256, 8, 16)}}},
      {.name = "IQ3_S", .id = 21, .block_weights = 256, .block_bytes = 110,
       .code = Grid{"q", kIq3sGrid, 4, "signs"}, .scale = Product{d, Int{.field = "s", .times = 2, .plus = 1}},
       .fields = {{"d", half(0)}, {"s", striped(4, 8, 106)}, {"signs", striped(8, 32, 74)},
                  {"q", planes(striped(8, 64, 2), striped(1, 64, 66))}}},
  };
  // clang-format on
}

}  // namespace

std::span<const Format> formats() {
  // Never destroyed: kernels may be launched or destroyed while the process exits.
  static const auto* const all = new std::vector<Format>(describe_formats());
  return *all;
}

}  // namespace qj
