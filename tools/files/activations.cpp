#include "tools/files/activations.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "tools/files/reader.hpp"
#include "tools/floats.hpp"

namespace qj::tools {
namespace {

constexpr std::int64_t kBatchBytes = std::int64_t{256} << 20;
constexpr std::int64_t kTileRows = 128;

/// Rows may pass the library's limit on one launch, which whole tiles are far below.
std::int64_t scale_count(qj_scale_layout layout, std::int64_t rows, std::int64_t width) {
  return rows / kTileRows * quantjit::scale_bytes(layout, kTileRows, width) +
         quantjit::scale_bytes(layout, rows % kTileRows, width);
}

Sides scales_shape(const Sides& codes, qj_scale_layout layout) {
  if (layout == QJ_SCALES_LINEAR) return with_last(without_last(codes), codes.back() / kCodesPerScale);
  return {scale_count(layout, product_of(without_last(codes)), codes.back())};
}

}  // namespace

std::int64_t product_of(const Sides& sides) {
  return std::reduce(sides.begin(), sides.end(), std::int64_t{1}, std::multiplies());
}

void NpyFile::refuse_shape(const std::string& why) const {
  throw std::runtime_error(fmt::format("{}: its shape is {}, but {}", quote(path_), npy_shape_text(shape()), why));
}

std::int64_t batch_tokens(std::int64_t tokens, std::int64_t floats_per_token, std::int64_t most,
                          qj_scale_layout layout) {
  const std::int64_t step = layout == QJ_SCALES_LINEAR ? 1 : kTileRows;
  const std::int64_t fitting = kBatchBytes / (floats_per_token * std::int64_t{sizeof(float)});
  return std::min(tokens, std::min(fitting + step, most) / step * step);
}

ActivationReader::ActivationReader(const ActivationFiles& files, qj_scale_layout layout)
    : values_(files.values, files.scales.empty() ? NpyArray::Kind::floats : NpyArray::Kind::bytes), layout_(layout) {
  if (files.scales.empty()) return;
  if (shape().empty() || shape().back() % kCodesPerScale != 0)
    values_.refuse_shape("rows of MXFP8 are a multiple of 32");
  const Sides& given = scales_.emplace(files.scales, NpyArray::Kind::bytes).shape();
  const Sides wanted = scales_shape(shape(), layout);
  // Whole tiles are as many bytes as linear scales, so only the shape tells them apart.
  if (given != wanted)
    scales_->refuse_shape(
        fmt::format("codes of shape {} have {} scales of shape {}; tiles are saved flat, and --scales INPUT:OUTPUT "
                    "chooses the layouts",
                    npy_shape_text(shape()), kScaleLayoutNames.at(layout), npy_shape_text(wanted)));
}

std::vector<std::byte> ActivationReader::read(std::int64_t first_row, std::int64_t rows, qj_type type) const {
  const std::int64_t width = shape().back();
  if (!scales_) return store_floats(type, values_.read<float>(first_row * width, rows * width));
  std::vector<std::byte> bytes = values_.read<std::byte>(first_row * width, rows * width);
  const std::vector<std::byte> scales =
      scales_->read<std::byte>(scale_count(layout_, first_row, width), scale_count(layout_, rows, width));
  bytes.insert(bytes.end(), scales.begin(), scales.end());
  return bytes;
}

void require_distinct(const std::vector<ActivationFiles>& outputs) {
  std::set<std::filesystem::path> seen;
  for (const auto& [values, scales] : outputs)
    for (const std::string& path : {values, scales})
      if (!path.empty() && !seen.insert(std::filesystem::weakly_canonical(std::filesystem::absolute(path))).second)
        throw std::runtime_error(fmt::format("two results would both be written to {}", quote(path)));
}

ActivationWriter::ActivationWriter(const ActivationFiles& files, qj_type type, const Sides& shape,
                                   qj_scale_layout layout, const std::vector<std::filesystem::path>& inputs)
    : type_(type), width_(shape.back()) {
  const auto open = [&](std::optional<platform::AtomicFile>& file, const std::string& path, const Sides& sides) {
    for (const std::filesystem::path& input : inputs) {
      std::error_code missing;
      if (std::filesystem::equivalent(input, path, missing))
        throw std::runtime_error(
            fmt::format("the output would overwrite {}, which is an input", quote(input.string())));
    }
    file.emplace(path).write(npy_header(sides, type == QJ_MXFP8 ? "|u1" : "<f4"));
    return fmt::format("{}: {} {}", printable(path), type == QJ_MXFP8 ? "uint8" : "float32", npy_shape_text(sides));
  };
  text_ = open(values_, files.values, shape);
  if (type != QJ_MXFP8) return;
  require_distinct({files});
  text_ += " and " + open(scales_, files.scales, scales_shape(shape, layout));
}

void ActivationWriter::write(std::span<const std::byte> bytes, std::int64_t rows) {
  if (scales_) {
    values_->write(as_text(bytes.first(rows * width_)));
    scales_->write(as_text(bytes.subspan(rows * width_)));
    return;
  }
  const std::vector<float> values = load_floats(type_, bytes);
  values_->write(as_text(std::as_bytes(std::span(values))));
}

std::string ActivationWriter::publish() {
  if (scales_) scales_->publish();
  values_->publish();
  return text_;
}

}  // namespace qj::tools
