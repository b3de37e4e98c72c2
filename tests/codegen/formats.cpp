// The descriptions are well formed, and their samples are like trained weights. test_formats.py checks what they decode
// to.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "codegen/floats.hpp"
#include "codegen/format.hpp"
#include "codegen/reference.hpp"
#include "codegen/sample.hpp"
#include "support/catch.hpp"

namespace qj {
namespace {

using Positions = std::vector<std::vector<int>>;

TEST_CASE("A format's fields cover each bit of its block once", "[formats]") {
  for (const Format& format : formats()) {
    INFO(format.name);
    std::vector<int> uses(std::size_t{8} * format.block_bytes);
    for (const auto& [name, field] : format.fields) {
      INFO("field " << name);
      const bool holds_trits = std::holds_alternative<Trits>(format.code) && name == code_field(format);
      CHECK((holds_trits || format.block_weights % field.count() == 0));
      for (const std::vector<int>& value : field.positions) {
        CHECK(std::ssize(value) == field.width());
        for (const int position : value) ++uses.at(position);
      }
    }
    CHECK(uses == std::vector(uses.size(), 1));
  }
}

TEST_CASE("Blocks and groups have the sizes that kernels step by", "[formats]") {
  for (const Format& format : formats()) {
    if (format.block_weights == 1) continue;
    INFO(format.name);
    CHECK(std::set{32, 64, 128, 256}.contains(format.block_weights));
    CHECK((format.scale && !format.scale->negated));
    for (const std::optional<Product>& product : {format.scale, format.minimum}) {
      if (product) CHECK(format.run(product->real.field) >= 16);
      if (product && product->integer) CHECK(format.run(product->integer->field) >= 16);
    }
  }
}

TEST_CASE("A code's fields have the sizes that its kind needs", "[formats]") {
  for (const Format& format : formats()) {
    INFO(format.name);
    const Field& field = format.field(code_field(format));
    std::visit(ByKind{[&](const Table&) { CHECK(field.width() == 4); },
                      [&](const Grid& grid) {
                        CHECK(std::ssize(grid.entries) == grid.entry_size << field.width());
                        CHECK(format.run(grid.field) == grid.entry_size);
                        CHECK((grid.entry_size == 4 || grid.entry_size == 8));
                        if (grid.signs.empty()) return;
                        CHECK(format.run(grid.signs) == 8);
                        CHECK(std::set{7, 8}.contains(format.field(grid.signs).width()));
                      },
                      [&](const Trits& trits) {
                        const std::set<int> places(trits.places.begin(), trits.places.end());
                        CHECK(std::ssize(trits.places) == format.block_weights);
                        CHECK(places.size() == trits.places.size());
                        CHECK(*places.rbegin() < 5 * field.count());
                      },
                      [](const auto&) {}},
               format.code);
  }
}

TEST_CASE("Samples have mean 0 and a trained layer's spread", "[formats]") {
  constexpr int kCount = 1 << 17;
  for (const Format& format : formats()) {
    INFO(format.name);
    std::vector<std::uint8_t> blocks(format.bytes(kCount), 0xFF);
    std::vector<std::uint8_t> again(blocks.size());
    sample_weights(format, 7, kCount, blocks.data());
    sample_weights(format, 7, kCount, again.data());
    CHECK((blocks == again));

    std::vector<float> values(kCount);
    reference_decode(format, blocks.data(), kCount, values.data());
    const double deviation = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / kCount);
    CHECK(std::abs(deviation / 0.02 - 1) < 0.15);
    CHECK(std::abs(std::accumulate(values.begin(), values.end(), 0.0) / kCount) < 0.1 * deviation);
    CHECK(std::ranges::max(values) < 8 * deviation);
  }
}

TEST_CASE("Sample MXFP8 blocks use the top of their codes' range, as a quantizer leaves them", "[formats]") {
  constexpr int kCount = 1 << 17;
  const Format& format = *find_format("MXFP8");
  std::vector<std::uint8_t> bytes(format.bytes(kCount));
  sample_weights(format, 7, kCount, bytes.data());
  std::set<int> peaks;
  for (int first = 0; first < kCount; first += format.block_weights) {
    int peak = 0;
    for (int i = 0; i < format.block_weights; ++i) peak = std::max(peak, bytes[first + i] & 0x7F);
    peaks.insert(peak);
  }
  CHECK(peaks == std::set{0x76, 0x77, 0x78, 0x79, 0x7A, 0x7B, 0x7C, 0x7D, 0x7E});  // 224 to 448
  CHECK(std::set(bytes.begin(), bytes.begin() + kCount).size() > 220);
}

TEST_CASE("The 8-bit scales narrow to their nearest value, and saturate", "[formats]") {
  for (std::uint32_t bits = 0; bits < 255; ++bits) {
    if (bits > 0) CHECK(to_bits(FloatType::e8m0, from_bits(FloatType::e8m0, bits)) == bits);
    if (bits < 0x7F) CHECK(to_bits(FloatType::ue4m3, from_bits(FloatType::ue4m3, bits)) == bits);
  }
  CHECK(to_bits(FloatType::e8m0, -1.4F) == 127);
  CHECK(to_bits(FloatType::e8m0, 1.6F) == 128);
  CHECK(to_bits(FloatType::ue4m3, -1.1F) == 0x39);
  CHECK(to_bits(FloatType::ue4m3, 1e30F) == 0x7E);
}

TEST_CASE("Quantized codes fit int8", "[formats]") {
  for (const Format& format : formats()) {
    if (std::holds_alternative<Float>(format.code)) continue;
    INFO(format.name);
    CHECK(code_range(format).low >= -128);
    CHECK(code_range(format).high <= 127);
  }
  CHECK(code_range(*find_format("Q6_K")).low == -32);
  CHECK(code_range(*find_format("Q6_K")).high == 31);
  CHECK(code_range(*find_format("IQ4_XS")).magnitude() == 127);
  CHECK(code_range(*find_format("IQ3_S")).low == -15);
  CHECK(code_range(*find_format("IQ1_S")).low == -9);
  CHECK(code_range(*find_format("IQ1_S")).high == 9);
}

TEST_CASE("Formats are found by id, and by name in any case", "[formats]") {
  for (const Format& format : formats()) {
    CHECK(find_format(format.id) == &format);
    CHECK(find_format(format.name) == &format);
  }
  CHECK(find_format("iq4_Xs") == find_format(23));
  CHECK(find_format("Q4") == nullptr);
  CHECK(find_format("") == nullptr);
  CHECK(find_format(-1) == nullptr);
}

TEST_CASE("Fields place their values as their words say", "[formats]") {
  CHECK(bits(2, 3).positions == Positions{{3, 4}});
  CHECK(bits(1, 1, {{2, 16}, {2, 4}}).positions == Positions{{1}, {5}, {17}, {21}});
  CHECK(striped(4, 4, 1, 2).positions ==
        Positions{{8, 9, 10, 11}, {16, 17, 18, 19}, {12, 13, 14, 15}, {20, 21, 22, 23}});
  CHECK(planes(bits(2, 0), bits(1, 7)).positions == Positions{{0, 1, 7}});
  CHECK(chain(bits(1, 5), bits(1, 2)).positions == Positions{{5}, {2}});
}

}  // namespace
}  // namespace qj
