// The layout is that of the documentation of numpy.lib.format.
#include "tools/files/npy.hpp"

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <map>
#include <set>
#include <stdexcept>
#include <string_view>

#include "tools/files/reader.hpp"
#include "tools/floats.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kMaxHeaderBytes = 1 << 16;  // NumPy itself reads no more than 10000
constexpr std::size_t kMaxDims = 64;              // NumPy's limit
constexpr std::size_t kDataAlignment = 64;

[[noreturn]] void refuse_header() { throw std::runtime_error("its .npy header is damaged"); }

/// Reads the few Python literals that a header holds.
class Literals {
 public:
  explicit Literals(std::string_view text) : rest_(text) {}

  bool accept(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse_header();
  }

  /// Calls `item` for each of the comma-separated items between the brackets.
  template <class Item>
  void sequence(std::string_view open, std::string_view close, Item item) {
    expect(open);
    while (!accept(close)) {
      item();
      if (accept(",")) continue;
      expect(close);
      break;
    }
  }

  std::string_view string() {
    const std::string_view mark = accept("\"") ? "\"" : "'";
    if (mark == "'") expect(mark);
    const std::string_view text = rest_.substr(0, rest_.find(mark));
    rest_.remove_prefix(text.size());
    expect(mark);
    return text;
  }

  bool boolean() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  std::int64_t count() {
    accept("");
    std::int64_t value = -1;
    rest_ = {std::from_chars(rest_.begin(), rest_.end(), value).ptr, rest_.end()};
    if (value < 0) refuse_header();
    accept("L");  // Python 2's long
    return value;
  }

 private:
  std::string_view rest_;
};

}  // namespace

NpyArray::NpyArray(std::span<const std::byte> file, Kind kind) : kind_(kind) {
  if (file.empty()) throw std::runtime_error("the file is empty");
  if (begins_with(file, "PK"))
    throw std::runtime_error("it is a zip archive (.npz or PyTorch), not a .npy file; save one array with numpy.save");
  if (!begins_with(file, kMagic)) throw std::runtime_error("not a .npy file; write one with numpy.save");
  Reader in(file);
  in.take(kMagic.size());
  const auto major = in.number<std::uint8_t>();
  const auto minor = in.number<std::uint8_t>();
  if (major < 1 || major > 3)
    throw std::runtime_error(fmt::format(".npy version {}.{} is not supported, only 1 to 3", major, minor));
  const std::size_t header_bytes = major == 1 ? in.number<std::uint16_t>() : in.number<std::uint32_t>();
  if (header_bytes > kMaxHeaderBytes)
    throw std::runtime_error(fmt::format("its header passes the limit of {}", size_text(kMaxHeaderBytes)));
  parse_header(in.text(header_bytes));

  // Sides of 0 are left out at first, so that no product of sides overflows, whatever their order.
  std::uint64_t bytes = element_bytes_;
  for (const std::int64_t side : shape_) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(side, 1), &bytes))
      throw std::runtime_error(fmt::format("it has the impossible shape {}", npy_shape_text(shape_)));
  }
  if (std::ranges::count(shape_, 0) > 0) bytes = 0;
  data_ = file.subspan(in.position());
  if (data_.size() < bytes)
    throw std::runtime_error(fmt::format("the file is cut off: its shape {} needs {} bytes of data, and it has {}",
                                         npy_shape_text(shape_), bytes, data_.size()));
}

std::string_view NpyArray::advice() const {
  if (kind_ == Kind::bytes) return "MXFP8's codes and scales are bytes: save them with x.view(numpy.uint8)";
  return kind_ == Kind::floats ? "save it as float16, float32 or float64, such as with x.astype(numpy.float32)"
                               : "indices must be integers, such as int32 or int64";
}

void NpyArray::parse_header(std::string_view text) {
  Literals in(text);
  std::set<std::string_view> keys;
  in.sequence("{", "}", [&] {
    const std::string_view key = in.string();
    if (!keys.insert(key).second) refuse_header();
    in.expect(":");
    if (key == "descr") {
      if (in.accept("[")) throw std::runtime_error(fmt::format("it has a structured dtype; {}", advice()));
      parse_dtype(in.string());
    } else if (key == "fortran_order") {
      fortran_order_ = in.boolean();
    } else if (key == "shape") {
      in.sequence("(", ")", [&] { shape_.push_back(in.count()); });
    } else {
      refuse_header();
    }
  });
  if (keys.size() != 3 || shape_.size() > kMaxDims) refuse_header();
}

void NpyArray::parse_dtype(std::string_view descr) {
  big_endian_ = descr.starts_with('>');
  const std::string_view type = descr.substr(descr.find_first_of("<>=|") == 0 ? 1 : 0);
  if (type.empty()) refuse_header();
  std::from_chars(type.begin() + 1, type.end(), element_bytes_);
  signed_ = type[0] == 'i';
  const std::set<std::string_view> floats{"f2", "f4", "f8"};
  const std::set<std::string_view> integers{"i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"};
  const std::set<std::string_view> bytes{"u1", "V1"};  // NumPy saves float8_e4m3fn and float8_e8m0fnu as void
  if ((kind_ == Kind::floats ? floats : kind_ == Kind::indices ? integers : bytes).contains(type)) return;
  if (kind_ == Kind::floats && bytes.contains(type))
    throw std::runtime_error(fmt::format("its dtype is {}; {}; or if it is MXFP8, give its scales too",
                                         type == "u1" ? "uint8" : "a void of one byte", advice()));

  const std::map<char, std::string> numbers{{'i', "int"}, {'u', "uint"}, {'f', "float"}, {'c', "complex"}};
  const std::map<char, std::string> others{
      {'b', "bool"}, {'O', "object"}, {'U', "str"}, {'S', "bytes"}, {'V', "void (which is how NumPy saves bfloat16)"}};
  std::string name = quote(descr);
  if (numbers.contains(type[0])) name = fmt::format("{}{}", numbers.at(type[0]), 8 * element_bytes_);
  if (others.contains(type[0])) name = others.at(type[0]);
  throw std::runtime_error(fmt::format("its dtype is {}; {}", name, advice()));
}

std::int64_t NpyArray::stored_index(std::int64_t index) const {
  if (!fortran_order_) return index;
  std::int64_t stored = 0;
  for (std::size_t axis = shape_.size(); axis-- > 0;) {
    stored = stored * shape_[axis] + index % shape_[axis];
    index /= shape_[axis];
  }
  return stored;
}

std::array<std::byte, 8> NpyArray::element(std::int64_t index) const {
  std::array<std::byte, 8> bytes{};
  std::ranges::copy(data_.subspan(stored_index(index) * element_bytes_, element_bytes_), bytes.begin());
  if (big_endian_) swap_bytes(bytes, element_bytes_);
  return bytes;
}

void NpyArray::read(std::int64_t first, std::span<float> values) const {
  for (float& value : values) {
    const std::array<std::byte, 8> bytes = element(first++);
    if (element_bytes_ != sizeof(double)) {
      value = load_float(element_bytes_ == 2 ? QJ_F16 : QJ_F32, bytes.data());
      continue;
    }
    const auto wide = std::bit_cast<double>(bytes);
    value = static_cast<float>(wide);
    if (std::isinf(value) && !std::isinf(wide))
      throw std::runtime_error(fmt::format("it holds {}, which is beyond the range of float32", wide));
  }
}

void NpyArray::read(std::int64_t first, std::span<std::int32_t> values) const {
  for (std::int32_t& value : values) {
    const auto bits = std::bit_cast<std::uint64_t>(element(first++));
    const bool negative = signed_ && bits >> (8 * element_bytes_ - 1) != 0;
    value = negative || bits > INT32_MAX ? -1 : static_cast<std::int32_t>(bits);
  }
}

void NpyArray::read(std::int64_t first, std::span<std::byte> values) const {
  for (std::byte& value : values) value = data_[stored_index(first++)];
}

std::string npy_shape_text(std::span<const std::int64_t> shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

std::string npy_header(std::span<const std::int64_t> shape, std::string_view dtype) {
  std::string text =
      fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': {}, }}", dtype, npy_shape_text(shape));
  const std::size_t prefix = kMagic.size() + 4;  // with the version and the length
  text.append(kDataAlignment - 1 - (prefix + text.size()) % kDataAlignment, ' ') += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size()), static_cast<char>(text.size() >> 8)};
  return std::string(kMagic) + version_and_length + text;
}

}  // namespace qj::tools
