// The .npy files that commands read and write, a batch of rows at a time. Activations are floats in one file, or MXFP8
// in two.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <quantjit/quantjit.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "platform/file.hpp"
#include "tools/files/npy.hpp"
#include "tools/text.hpp"

namespace qj::tools {

using Sides = std::vector<std::int64_t>;

inline Sides without_last(const Sides& sides) { return {sides.begin(), sides.end() - 1}; }

inline Sides with_last(Sides sides, std::int64_t last) {
  sides.push_back(last);
  return sides;
}

std::int64_t product_of(const Sides& sides);

/// A .npy file, which is named in any failure.
class NpyFile {
 public:
  NpyFile(const std::string& path, NpyArray::Kind kind)
      : path_(path),
        file_(path),
        array_(named([&] { return NpyArray(std::as_bytes(std::span(file_.bytes())), kind); })) {}

  [[nodiscard]] const Sides& shape() const { return array_.shape(); }

  [[noreturn]] void refuse_shape(const std::string& why) const;

  template <class T>
  [[nodiscard]] std::vector<T> read(std::int64_t first, std::int64_t count) const {
    std::vector<T> values(count);
    named([&] { array_.read(first, std::span(values)); });
    return values;
  }

 private:
  template <class Action>
  std::invoke_result_t<Action> named(Action action) const {
    try {
      return action();
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(fmt::format("{}: {}", quote(path_), error.what()));
    }
  }

  std::string path_;
  platform::MappedFile file_;
  NpyArray array_;
};

struct ActivationFiles {
  std::string values;
  std::string scales;  // empty unless the values are MXFP8's codes
};

/// How many of `tokens` tokens to take at a time, so that memory does not grow with a long input. Batches of MXFP8 in
/// tiles start on one.
std::int64_t batch_tokens(std::int64_t tokens, std::int64_t floats_per_token, std::int64_t most,
                          qj_scale_layout layout);

class ActivationReader {
 public:
  ActivationReader(const ActivationFiles& files, qj_scale_layout layout);

  [[nodiscard]] const NpyFile& values() const { return values_; }
  [[nodiscard]] const Sides& shape() const { return values_.shape(); }
  /// MXFP8 as it is, with its scales after it; or floats, rounded to `type`.
  [[nodiscard]] std::vector<std::byte> read(std::int64_t first_row, std::int64_t rows, qj_type type) const;

 private:
  NpyFile values_;
  std::optional<NpyFile> scales_;
  qj_scale_layout layout_;
};

/// Throws if two of the files are one.
void require_distinct(const std::vector<ActivationFiles>& outputs);

/// Its files appear only once they are whole.
class ActivationWriter {
 public:
  /// Throws if a file cannot be written, or would replace one of `inputs`.
  ActivationWriter(const ActivationFiles& files, qj_type type, const Sides& shape, qj_scale_layout layout,
                   const std::vector<std::filesystem::path>& inputs);

  /// The next rows, with any scales after them. Floats of any type are written as float32.
  void write(std::span<const std::byte> bytes, std::int64_t rows);
  /// Gives "y.npy: float32 (3, 40)".
  std::string publish();

 private:
  qj_type type_;
  std::int64_t width_;
  std::optional<platform::AtomicFile> values_, scales_;
  std::string text_;
};

}  // namespace qj::tools
