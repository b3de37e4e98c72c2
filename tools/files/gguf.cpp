// The layout is that of ggml's docs/gguf.md and gguf.cpp.
#include "tools/files/gguf.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>
#include <map>
#include <quantjit/quantjit.hpp>
#include <stdexcept>
#include <string_view>

#include "tools/files/reader.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr std::string_view kExpertsUsed = ".expert_used_count";
constexpr std::uint64_t kDefaultAlignment = 32;
constexpr std::uint32_t kMaxDims = 8;                         // ggml stops at 4, but files of video models hold 5
constexpr int kMaxArrayDepth = 16;                            // the format lets arrays nest; real files do not
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;  // so that a tensor's bytes fit 64 bits

enum class ValueType : std::uint8_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };
constexpr std::array<std::uint64_t, 13> kLeastValueBytes{1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

std::uint64_t align(std::uint64_t offset, std::uint64_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

[[noreturn]] void refuse_foreign(std::span<const std::byte> file) {
  if (file.empty()) throw std::runtime_error("the file is empty");
  std::string_view kind;
  if (begins_with(file, "version https://git-lfs")) kind = ": it is a Git LFS pointer, so run `git lfs pull`";
  if (begins_with(file, "<")) kind = ": it looks like a web page, saved in place of the download";
  if (begins_with(file, "PK")) kind = ": it is a zip archive, such as a PyTorch checkpoint";
  if (begins_with(file, "\x93NUMPY")) kind = ": it is a .npy file";
  if (begins_with(file, "lmgg") || begins_with(file, "fmgg") || begins_with(file, "tjgg"))
    kind = ": it is in the older GGML format";
  throw std::runtime_error(fmt::format("not a GGUF file, nor safetensors{}", kind));
}

class Parser {
 public:
  explicit Parser(std::span<const std::byte> file) : file_(file), in_(file) {}

  Gguf parse() {
    if (!begins_with(file_, kMagic)) refuse_foreign(file_);
    in_.take(kMagic.size());
    read_version();
    const auto tensor_count = in_.number<std::uint64_t>();
    const auto key_count = in_.number<std::uint64_t>();
    if (tensor_count > kMaxTensors)
      throw std::runtime_error(fmt::format("it claims {} tensors, and the limit is {}", tensor_count, kMaxTensors));
    require(key_count, sizeof(std::uint64_t));
    for (std::uint64_t i = 0; i < key_count; ++i) read_metadata();
    gguf_.experts_used = experts_used_[architecture_];

    std::vector<std::uint64_t> offsets;
    for (std::uint64_t i = 0; i < tensor_count; ++i) {
      gguf_.tensors.push_back(read_tensor());
      offsets.push_back(in_.number<std::uint64_t>());
    }
    const std::uint64_t start = align(in_.position(), alignment_);
    for (std::uint64_t i = 0; i < tensor_count; ++i) locate(gguf_.tensors[i], start, offsets[i]);
    return std::move(gguf_);
  }

 private:
  void read_version() {
    auto version = in_.number<std::uint32_t>();
    big_endian_ = version != 0 && version % 0x1000000 == 0;  // no flag tells the byte order: only this small number
    if (big_endian_) version >>= 24;
    in_.set_big_endian(big_endian_);
    if (version != 2 && version != 3)
      throw std::runtime_error(fmt::format("GGUF version {} is not supported, only 2 and 3", version));
  }

  void require(std::uint64_t count, std::uint64_t size) const {
    in_.require(count, size);
    if (in_.position() + count * size > kMaxHeaderBytes)
      throw std::runtime_error(fmt::format("its header passes the limit of {}", size_text(kMaxHeaderBytes)));
  }

  std::string_view read_string() {
    const auto length = in_.number<std::uint64_t>();
    require(length, 1);
    return in_.text(length);
  }

  ValueType read_value_type() {
    const auto type = in_.number<std::uint32_t>();
    if (type >= kLeastValueBytes.size())
      throw std::runtime_error(fmt::format("its header is damaged: {} is no type of metadata", type));
    return static_cast<ValueType>(type);
  }

  void skip_values(ValueType type, std::uint64_t count, int depth) {  // NOLINT(misc-no-recursion): kMaxArrayDepth
    if (depth > kMaxArrayDepth)
      throw std::runtime_error(fmt::format("its metadata nests deeper than the limit of {}", kMaxArrayDepth));
    const std::uint64_t size = kLeastValueBytes.at(static_cast<std::size_t>(type));
    require(count, size);
    if (type == ValueType::string) {
      for (std::uint64_t i = 0; i < count; ++i) read_string();
    } else if (type == ValueType::array) {
      for (std::uint64_t i = 0; i < count; ++i) {
        const ValueType element = read_value_type();
        skip_values(element, in_.number<std::uint64_t>(), depth + 1);
      }
    } else {
      in_.take(count, size);
    }
  }

  std::uint64_t read_count(std::string_view key, ValueType type) {
    using enum ValueType;
    if (type == u8 || type == i8) return in_.number<std::uint8_t>();
    if (type == u16 || type == i16) return in_.number<std::uint16_t>();
    if (type == u32 || type == i32) return in_.number<std::uint32_t>();
    if (type == u64 || type == i64) return in_.number<std::uint64_t>();
    throw std::runtime_error(fmt::format("{} is not an integer", printable(key)));
  }

  void read_metadata() {
    const std::string_view key = read_string();
    if (key.empty()) throw std::runtime_error("its header is damaged: a metadata key is empty");
    const ValueType type = read_value_type();
    if (key == "general.alignment") {
      alignment_ = read_count(key, type);
      if (alignment_ == 0 || alignment_ > kMaxHeaderBytes)
        throw std::runtime_error(fmt::format("general.alignment cannot be {}", alignment_));
    } else if (key == "split.no") {
      gguf_.shard = read_count(key, type);
    } else if (key == "split.count") {
      gguf_.shards = std::max<std::uint64_t>(read_count(key, type), 1);  // merging shards leaves 0 here
    } else if (key == "split.tensors.count") {
      gguf_.tensors_in_all_shards = read_count(key, type);
    } else if (key == "general.architecture" && type == ValueType::string) {
      architecture_ = read_string();
    } else if (key.ends_with(kExpertsUsed) && type != ValueType::array) {
      experts_used_[key.substr(0, key.size() - kExpertsUsed.size())] = read_count(key, type);
    } else {
      skip_values(type, 1, 0);
    }
  }

  Tensor read_tensor() {
    const std::string_view name = read_string();
    if (name.size() > kMaxNameBytes)
      throw std::runtime_error(fmt::format("a tensor's name passes the limit of {} bytes", kMaxNameBytes));
    Tensor tensor{.name = std::string(name), .dims = {}, .data = {}, .big_endian = big_endian_};
    const auto rank = in_.number<std::uint32_t>();
    if (rank > kMaxDims)
      throw std::runtime_error(fmt::format("{} has {} dimensions, and the limit is {}", quote(name), rank, kMaxDims));
    for (std::uint32_t i = 0; i < rank; ++i) tensor.dims.push_back(in_.number<std::int64_t>());
    const auto type = in_.number<qj_format>();
    // MXFP8's id is our own, and in a file could only be a fork's for something else.
    tensor.type = type != QJ_FORMAT_MXFP8 && qj_format_by_id(type) != nullptr ? type : kNoFormat;
    if (tensor.type == kNoFormat)
      tensor.other_type = type == QJ_FORMAT_MXFP8 ? fmt::format("type {}", type) : type_name(type);
    return tensor;
  }

  void locate(Tensor& tensor, std::uint64_t start, std::uint64_t offset) const {
    const auto fault = [&](const std::string& what) {
      return std::runtime_error(fmt::format("tensor {} {}", quote(tensor.name), what));
    };
    std::int64_t elements = 1;
    for (const std::int64_t dim : tensor.dims) {
      if (dim < 0 || __builtin_mul_overflow(elements, dim, &elements) || elements > kMaxElements)
        throw fault(fmt::format("has the impossible shape {}", fmt::join(tensor.dims, "x")));
    }
    std::uint64_t bytes = 0;
    if (const qj_format_info* format = qj_format_by_id(tensor.type)) {
      const std::int64_t k = tensor.dims.empty() ? 1 : tensor.dims[0];
      if (k % format->block_weights != 0)
        throw fault(fmt::format("has rows of {} weights, which is no multiple of {}'s block of {}", k, format->name,
                                format->block_weights));
      bytes = quantjit::weight_bytes(tensor.type, elements);
    }
    if (elements == 0) return;
    if (offset > file_.size() || start + offset + bytes > file_.size())
      throw fault(fmt::format("lies past the end of the file, which is cut off at {} bytes", file_.size()));
    tensor.data = file_.subspan(start + offset, bytes);
  }

  std::span<const std::byte> file_;
  Reader in_;
  bool big_endian_ = false;
  std::uint64_t alignment_ = kDefaultAlignment;
  std::string_view architecture_;
  std::map<std::string_view, std::uint64_t> experts_used_;  // by architecture, which a later key may name
  Gguf gguf_;
};

}  // namespace

Gguf parse_gguf(std::span<const std::byte> file) { return Parser(file).parse(); }

std::string serialize_gguf(const std::string& model_name, std::span<const Tensor> tensors) {
  std::string out(kMagic);
  const auto put = [&](auto number) { out.append(reinterpret_cast<const char*>(&number), sizeof number); };
  const auto put_string = [&](std::string_view text) {
    put(std::uint64_t{text.size()});
    out += text;
  };
  const auto pad = [&] { out.resize(align(out.size(), kDefaultAlignment)); };
  const std::map<std::string, std::string> metadata{{"general.architecture", "quantjit"}, {"general.name", model_name}};

  put(std::uint32_t{3});
  put(std::uint64_t{tensors.size()});
  put(std::uint64_t{metadata.size()});
  for (const auto& [key, value] : metadata) {
    put_string(key);
    put(static_cast<std::uint32_t>(ValueType::string));
    put_string(value);
  }
  std::uint64_t offset = 0;
  for (const Tensor& tensor : tensors) {
    put_string(tensor.name);
    put(static_cast<std::uint32_t>(tensor.dims.size()));
    for (const std::int64_t dim : tensor.dims) put(dim);
    put(tensor.type);
    put(offset);
    offset = align(offset + tensor.data.size(), kDefaultAlignment);
  }
  pad();
  for (const Tensor& tensor : tensors) {
    out += as_text(tensor.data);
    pad();
  }
  return out;
}

std::string type_name(qj_format type) {
  if (const qj_format_info* format = qj_format_by_id(type)) return format->name;
  // The rest of ggml's type ids, only so that a message can name them.
  static const std::map<qj_format, std::string> without_kernels{
      {9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"},       {25, "I16"},      {26, "I32"},
      {27, "I64"}, {28, "F64"},  {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}};
  const auto found = without_kernels.find(type);
  return found != without_kernels.end() ? found->second : fmt::format("type {}", type);
}

}  // namespace qj::tools
