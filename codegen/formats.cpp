// Every weight format, described once; nothing else names one. The layouts are those of ggml (MIT, the ggml authors),
// but for MXFP8, whose numbers are those of the OCP Microscaling Formats specification.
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
  const Product added{.real = dmin, .negated = true};
  const Int odd{.field = "s", .times = 2, .plus = 1};
  // An entry, plus or minus an eighth, counted in eighths.
  const Grid iq1{.field = "q",
                 .entries = kIq1sGrid,
                 .entry_size = 8,
                 .times = 8,
                 .plus = Int{.field = "down", .times = -2, .plus = 1}};
  // Runs of 32, 16 and 4 bytes, each read one digit at a time. The last run leaves its fifth digits spare.
  std::vector<int> tq1_places;
  for (const auto& run :
       {offsets(0, {{5, 1}, {32, 5}}), offsets(160, {{5, 1}, {16, 5}}), offsets(240, {{4, 1}, {4, 5}})})
    tq1_places.insert(tq1_places.end(), run.begin(), run.end());

  // clang-format off
  return {
      {.name = "F32", .id = 0, .block_weights = 1, .block_bytes = 4,
       .code = Float{"q", FloatType::f32}, .fields = {{"q", bits(32, 0)}}},
      {.name = "F16", .id = 1, .block_weights = 1, .block_bytes = 2,
       .code = Float{"q", FloatType::f16}, .fields = {{"q", half(0)}}},
      {.name = "BF16", .id = 30, .block_weights = 1, .block_bytes = 2,
       .code = Float{"q", FloatType::bf16}, .fields = {{"q", half(0)}}},

      {.name = "Q1_0", .id = 41, .block_weights = 128, .block_bytes = 18,
       .code = Int{.field = "q", .times = 2, .plus = -1}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(1, 128, 2)}}},
      {.name = "Q2_0", .id = 42, .block_weights = 64, .block_bytes = 18,
       .code = Int{.field = "q", .plus = -1}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(2, 64, 2)}}},
      {.name = "Q4_0", .id = 2, .block_weights = 32, .block_bytes = 18,
       .code = Int{.field = "q", .plus = -8}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(4, 32, 2, 16)}}},
      {.name = "Q4_1", .id = 3, .block_weights = 32, .block_bytes = 20,
       .code = Int{"q"}, .scale = Product{d}, .minimum = added,
       .fields = {{"d", half(0)}, {"dmin", half(2)}, {"q", striped(4, 32, 4, 16)}}},
      {.name = "Q5_0", .id = 6, .block_weights = 32, .block_bytes = 22,
       .code = Int{.field = "q", .plus = -16}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", planes(striped(4, 32, 6, 16), striped(1, 32, 2))}}},
      {.name = "Q5_1", .id = 7, .block_weights = 32, .block_bytes = 24,
       .code = Int{"q"}, .scale = Product{d}, .minimum = added,
       .fields = {{"d", half(0)}, {"dmin", half(2)}, {"q", planes(striped(4, 32, 8, 16), striped(1, 32, 4))}}},
      {.name = "Q8_0", .id = 8, .block_weights = 32, .block_bytes = 34,
       .code = Int{.field = "q", .is_signed = true}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(8, 32, 2)}}},

      {.name = "Q2_K", .id = 10, .block_weights = 256, .block_bytes = 84,
       .code = Int{"q"}, .scale = Product{d, Int{"s"}}, .minimum = Product{dmin, Int{"m"}},
       .fields = {{"d", half(80)}, {"dmin", half(82)}, {"s", bits(4, 0, {{16, 8}})}, {"m", bits(4, 4, {{16, 8}})},
                  {"q", striped(2, 256, 16, 32)}}},
      {.name = "Q3_K", .id = 11, .block_weights = 256, .block_bytes = 110,
       .code = Int{.field = "q", .plus = -4}, .scale = Product{d, Int{.field = "s", .plus = -32}},
       .fields = {{"d", half(108)}, {"s", planes(striped(4, 16, 96, 8), striped(2, 16, 104, 4))},
                  {"q", planes(striped(2, 256, 32, 32), striped(1, 256, 0, 32))}}},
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

      {.name = "TQ1_0", .id = 34, .block_weights = 256, .block_bytes = 54,
       .code = Trits{"q", tq1_places}, .scale = Product{d},
       .fields = {{"d", half(52)}, {"q", striped(8, 52, 0)}}},
      {.name = "TQ2_0", .id = 35, .block_weights = 256, .block_bytes = 66,
       .code = Int{.field = "q", .plus = -1}, .scale = Product{d},
       .fields = {{"d", half(64)}, {"q", striped(2, 256, 0, 32)}}},

      {.name = "MXFP8", .id = 1000, .block_weights = 32, .block_bytes = 33,
       .code = Float{"q", FloatType::e4m3}, .scale = Product{{"d", FloatType::e8m0}},
       .fields = {{"d", bits(8, 256)}, {"q", striped(8, 32, 0)}}, .scales_apart = true},
      {.name = "MXFP4", .id = 39, .block_weights = 32, .block_bytes = 17,
       .code = Table{"q", kFp4Values}, .scale = Product{.real = {"d", FloatType::e8m0}, .exponent = -1},
       .fields = {{"d", bits(8, 0)}, {"q", striped(4, 32, 1, 16)}}},
      {.name = "NVFP4", .id = 40, .block_weights = 64, .block_bytes = 36,
       .code = Table{"q", kFp4Values}, .scale = Product{.real = {"d", FloatType::ue4m3}, .exponent = -1},
       .fields = {{"d", striped(8, 4, 0)}, {"q", striped(4, 64, 4, 8)}}},
      {.name = "IQ4_NL", .id = 20, .block_weights = 32, .block_bytes = 18,
       .code = Table{"q", kIq4Values}, .scale = Product{d},
       .fields = {{"d", half(0)}, {"q", striped(4, 32, 2, 16)}}},
      {.name = "IQ4_XS", .id = 23, .block_weights = 256, .block_bytes = 136,
       .code = Table{"q", kIq4Values}, .scale = Product{d, Int{.field = "s", .plus = -32}},
       .fields = {{"d", half(0)}, {"s", planes(striped(4, 8, 4), striped(2, 8, 2))}, {"q", striped(4, 256, 8, 16)}}},

      {.name = "IQ1_S", .id = 19, .block_weights = 256, .block_bytes = 50,
       .code = iq1, .scale = Product{d, odd, -3},
       .fields = {{"d", half(0)}, {"s", bits(3, 284, {{8, 16}})}, {"down", bits(1, 287, {{8, 16}})},
                  {"q", planes(striped(8, 32, 2), bits(3, 272, {{8, 16}, {4, 3}}))}}},
      {.name = "IQ1_M", .id = 29, .block_weights = 256, .block_bytes = 56,
       .code = iq1, .scale = Product{d, odd, -3},
       .fields = {{"d", planes(planes(bits(4, 396), bits(4, 412)), planes(bits(4, 428), bits(4, 444)))},
                  {"s", bits(3, 384, {{4, 16}, {4, 3}})}, {"down", bits(1, 259, {{32, 4}})},
                  {"q", planes(striped(8, 32, 0), bits(3, 256, {{32, 4}}))}}},
      {.name = "IQ2_XXS", .id = 16, .block_weights = 256, .block_bytes = 66,
       .code = Grid{"q", kIq2xxsGrid, 8, "signs"}, .scale = Product{d, odd, -3},
       .fields = {{"d", half(0)}, {"s", bits(4, 76, {{8, 64}})}, {"signs", bits(7, 48, {{8, 64}, {4, 7}})},
                  {"q", bits(8, 16, {{8, 64}, {4, 8}})}}},
      {.name = "IQ2_XS", .id = 17, .block_weights = 256, .block_bytes = 74,
       .code = Grid{"q", kIq2xsGrid, 8, "signs"}, .scale = Product{d, odd, -3},
       .fields = {{"d", half(0)}, {"s", striped(4, 16, 66)}, {"signs", bits(7, 25, {{32, 16}})},
                  {"q", bits(9, 16, {{32, 16}})}}},
      {.name = "IQ2_S", .id = 22, .block_weights = 256, .block_bytes = 82,
       .code = Grid{"q", kIq2sGrid, 8, "signs"}, .scale = Product{d, odd, -3},
       .fields = {{"d", half(0)}, {"s", striped(4, 16, 74)}, {"signs", striped(8, 32, 34)},
                  {"q", planes(striped(8, 32, 2), striped(2, 32, 66))}}},
      {.name = "IQ3_XXS", .id = 18, .block_weights = 256, .block_bytes = 98,
       .code = Grid{"q", kIq3xxsGrid, 4, "signs"}, .scale = Product{d, odd, -2},
       .fields = {{"d", half(0)}, {"s", bits(4, 556, {{8, 32}})}, {"signs", bits(7, 528, {{8, 32}, {4, 7}})},
                  {"q", striped(8, 64, 2)}}},
      {.name = "IQ3_S", .id = 21, .block_weights = 256, .block_bytes = 110,
       .code = Grid{"q", kIq3sGrid, 4, "signs"}, .scale = Product{d, odd},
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
