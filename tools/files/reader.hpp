// A cursor over a file's header that never passes the end of the file.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string_view>

namespace qj::tools {

static_assert(std::endian::native == std::endian::little, "the kernels and the file readers assume little-endian");

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline bool begins_with(std::span<const std::byte> file, std::string_view magic) {
  return as_text(file).starts_with(magic);
}

/// Reverses the bytes of each `size`-byte element.
inline void swap_bytes(std::span<std::byte> bytes, std::size_t size) {
  for (std::size_t at = 0; at + size <= bytes.size(); at += size) std::ranges::reverse(bytes.subspan(at, size));
}

class Reader {
 public:
  explicit Reader(std::span<const std::byte> file) : file_(file) {}

  void set_big_endian(bool big_endian) { big_endian_ = big_endian; }
  [[nodiscard]] std::uint64_t position() const { return position_; }

  /// Throws unless `count` items of `size` bytes are left.
  void require(std::uint64_t count, std::uint64_t size) const {
    if (count > (file_.size() - position_) / size) throw std::runtime_error("the file is cut off inside its header");
  }

  std::span<const std::byte> take(std::uint64_t count, std::uint64_t size = 1) {
    require(count, size);
    const auto taken = file_.subspan(position_, count * size);
    position_ += taken.size();
    return taken;
  }

  std::string_view text(std::uint64_t length) { return as_text(take(length)); }

  template <class Integer>
  Integer number() {
    std::array<std::byte, sizeof(Integer)> bytes{};
    std::ranges::copy(take(bytes.size()), bytes.begin());
    if (big_endian_) std::ranges::reverse(bytes);
    return std::bit_cast<Integer>(bytes);
  }

 private:
  std::span<const std::byte> file_;
  std::uint64_t position_ = 0;
  bool big_endian_ = false;
};

}  // namespace qj::tools
