// The descriptions are well formed. test_formats.py checks what they decode to.
#include <vector>

#include "codegen/format.hpp"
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
      CHECK(format.block_weights % field.count() == 0);
      for (const std::vector<int>& value : field.positions) {
        CHECK(std::ssize(value) == field.width());
        for (const int position : value) ++uses.at(position);
      }
    }
    CHECK(uses == std::vector(uses.size(), 1));
  }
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
