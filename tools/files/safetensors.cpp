// A file is the length of a JSON header in 8 bytes, that header, and the tensors' bytes in C order. ModelOpt and vLLM
// keep the scales of "NAME.weight" in "NAME.weight_scale", and SGLang in "NAME.weight_scale_inv", with one meaning.
#include "tools/files/safetensors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <quantjit/quantjit.hpp>
#include <set>
#include <stdexcept>

#include "platform/file.hpp"
#include "tools/files/reader.hpp"
#include "tools/mxfp8.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

/// Unlike the ordered kind, it takes a key in logarithmic time.
using Json = nlohmann::json;

constexpr std::uint64_t kMaxJsonBytes = 100 << 20;  // just over the safetensors library's own limit
constexpr std::size_t kMaxDims = 8;
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;  // so that their bytes fit 64 bits
constexpr std::string_view kCodes = "F8_E4M3";
constexpr std::string_view kExperts = ".experts.";

Json parse_json(std::string_view text, std::string_view what) {
  if (text.size() > kMaxJsonBytes)
    throw std::runtime_error(fmt::format("{} passes the limit of {}", what, size_text(kMaxJsonBytes)));
  // A tensor is an object and two arrays, and it is these that take memory.
  if (std::cmp_greater(std::ranges::count_if(text, [](char c) { return c == '{' || c == '['; }), 3 * kMaxTensors + 2))
    throw std::runtime_error(fmt::format("{} passes the limit of {} tensors", what, kMaxTensors));
  Json json = Json::parse(text, nullptr, false);
  if (!json.is_object()) throw std::runtime_error(fmt::format("{} is damaged: it is not a JSON object", what));
  return json;
}

bool is_list_of_counts(const Json& entry, const char* key) {
  return entry.contains(key) && entry[key].is_array() && std::ranges::all_of(entry[key], &Json::is_number_unsigned);
}

Tensor read_tensor(const std::string& name, const Json& entry, std::span<const std::byte> data) {
  if (name.size() > kMaxNameBytes)
    throw std::runtime_error(fmt::format("a tensor's name passes the limit of {} bytes", kMaxNameBytes));
  const auto require = [&](bool holds, std::string_view otherwise) {
    if (!holds) throw std::runtime_error(fmt::format("tensor {} {}", quote(name), otherwise));
  };
  require(entry.contains("dtype") && entry["dtype"].is_string() && is_list_of_counts(entry, "shape") &&
              is_list_of_counts(entry, "data_offsets") && entry["data_offsets"].size() == 2,
          "lacks the dtype, shape or data_offsets of a safetensors header");
  require(entry["shape"].size() <= kMaxDims, fmt::format("has more than {} dimensions", kMaxDims));
  Tensor tensor{.name = name, .type = kNoFormat, .dims = {}, .data = {}};
  std::int64_t elements = 1;
  for (const Json& side : entry["shape"]) {
    tensor.dims.insert(tensor.dims.begin(), side.get<std::int64_t>());
    require(
        tensor.dims[0] >= 0 && !__builtin_mul_overflow(elements, tensor.dims[0], &elements) && elements <= kMaxElements,
        "has an impossible shape");
  }
  const auto [begin, end] = entry["data_offsets"].get<std::pair<std::uint64_t, std::uint64_t>>();
  require(begin <= end, "ends before it begins");
  require(end <= data.size(), "lies past the end of the file, which is cut off");
  tensor.data = data.subspan(begin, end - begin);

  const auto dtype = entry["dtype"].get<std::string>();
  std::size_t bytes = tensor.data.size();  // nothing reads the other types
  if (dtype == "F32" || dtype == "F16" || dtype == "BF16") {
    tensor.type = quantjit::format_by_name(dtype).id;
    bytes = quantjit::weight_bytes(tensor.type, elements);
  } else {
    tensor.other_type = printable(dtype);
    if (dtype == "U8" || dtype.starts_with("F8_")) bytes = elements;
  }
  require(tensor.data.size() == bytes,
          fmt::format("has {} bytes, and its dtype and shape need {}", tensor.data.size(), bytes));
  return tensor;
}

/// As its checkpoint has it: "(4096, 128)".
std::string shape_text(const std::vector<std::int64_t>& dims) {
  return fmt::format("({})", fmt::join(dims.rbegin(), dims.rend(), ", "));
}

/// Empty if these are the scales of MXFP8.
std::string why_not_mxfp8(const Tensor& codes, const Tensor* scales) {
  if (scales == nullptr) return "without a tensor NAME_scale beside it, in this shard or another in its folder";
  if (codes.dim(0) % kCodesPerScale != 0) return "in rows that are no multiple of 32";
  std::vector<std::int64_t> wanted = codes.dims;
  wanted[0] /= kCodesPerScale;
  if ((scales->other_type == "U8" || scales->other_type == "F8_E8M0") && scales->dims == wanted) return {};
  return fmt::format("with {} scales of shape {}, where MXFP8 has U8 or F8_E8M0 of shape {}", type_name(*scales),
                     shape_text(scales->dims), shape_text(wanted));
}

/// A number in a name, and the name without it.
struct Numbered {
  std::string rest;
  std::uint64_t number = 0;
};

std::optional<Numbered> split_number(const std::string& name, std::size_t at) {
  Numbered found;
  const auto [end, error] = std::from_chars(name.data() + at, name.data() + name.size(), found.number);
  if (error != std::errc{}) return std::nullopt;
  found.rest = name.substr(0, at) + name.substr(end - name.data());
  return found;
}

}  // namespace

bool is_safetensors(std::span<const std::byte> file) {
  return file.size() > sizeof(std::uint64_t) && begins_with(file.subspan(sizeof(std::uint64_t)), "{") &&
         !begins_with(file, "GGUF");
}

std::vector<Tensor> parse_safetensors(std::span<const std::byte> file) {
  Reader in(file);
  const Json header = parse_json(in.text(in.number<std::uint64_t>()), "its header");
  std::vector<Tensor> tensors;
  for (const auto& item : header.items())
    if (item.key() != "__metadata__")
      tensors.push_back(read_tensor(item.key(), item.value(), file.subspan(in.position())));
  return tensors;
}

Shards shards_beside(const std::filesystem::path& path) {
  constexpr std::string_view kOf = "-of-";
  const auto split = [&](const std::string& name) -> std::optional<Numbered> {
    const std::size_t of = name.rfind(kOf);
    if (of == std::string::npos || of == 0) return std::nullopt;
    return split_number(name, name.rfind('-', of - 1) + 1);
  };
  const std::string name = path.filename();
  const std::optional<Numbered> given = split(name);
  const std::optional<Numbered> count = given ? split_number(name, name.rfind(kOf) + kOf.size()) : std::nullopt;
  if (!count) return {};
  Shards shards;
  for (const auto& entry : std::filesystem::directory_iterator(path.has_parent_path() ? path.parent_path() : ".")) {
    const std::optional<Numbered> other = split(entry.path().filename());
    if (other && other->rest == given->rest && other->number != given->number) shards.others.push_back(entry.path());
  }
  std::ranges::sort(shards.others);
  shards.complete = shards.others.size() + 1 >= count->number;
  return shards;
}

void pair_scales(std::vector<Tensor>& tensors) {
  std::map<std::string_view, const Tensor*> by_name;
  for (const Tensor& tensor : tensors) by_name[tensor.name] = &tensor;
  std::set<std::string> paired;
  for (Tensor& codes : tensors) {
    if (codes.other_type != kCodes) continue;
    const Tensor* scales = nullptr;
    for (const char* ending : {"_scale_inv", "_scale"})
      if (const auto found = by_name.find(codes.name + ending); found != by_name.end()) scales = found->second;
    codes.other_details = why_not_mxfp8(codes, scales);
    if (!codes.other_details.empty()) continue;
    codes.type = QJ_FORMAT_MXFP8;
    codes.other_type.clear();
    codes.rest = {scales->data};
    paired.insert(scales->name);
  }
  std::erase_if(tensors, [&](const Tensor& tensor) { return paired.contains(tensor.name); });
}

std::vector<Tensor> stack_experts(std::vector<Tensor>& tensors) {
  std::map<std::string, std::map<std::uint64_t, const Tensor*>> by_stack;
  for (const Tensor& tensor : tensors) {
    const std::size_t at = tensor.name.rfind(kExperts);
    if (at == std::string::npos || tensor.type == kNoFormat || tensor.dims.empty()) continue;
    if (auto found = split_number(tensor.name, at + kExperts.size()); found && found->rest[at + kExperts.size()] == '.')
      by_stack[found->rest.erase(at + kExperts.size(), 1)][found->number] = &tensor;
  }
  std::vector<Tensor> stacks;
  std::vector<Tensor> parts;
  std::set<std::string> stacked;
  for (const auto& [name, experts] : by_stack) {
    const Tensor& first = *experts.begin()->second;
    const auto is_alike = [&](const auto& one) {
      return one.second->type == first.type && one.second->dims == first.dims;
    };
    if (experts.rbegin()->first + 1 != experts.size() || !std::ranges::all_of(experts, is_alike)) continue;
    Tensor& stack = stacks.emplace_back(Tensor{name, first.type, first.dims, first.data});
    stack.dims.push_back(std::ssize(experts));
    for (const auto& [number, expert] : experts)
      if (number > 0) stack.rest.push_back(expert->data);
    for (const auto& [number, expert] : experts) {
      stack.rest.insert(stack.rest.end(), expert->rest.begin(), expert->rest.end());
      stacked.insert(parts.emplace_back(*expert).name);
    }
  }
  std::erase_if(tensors, [&](const Tensor& tensor) { return stacked.contains(tensor.name); });
  tensors.insert(tensors.end(), stacks.begin(), stacks.end());
  return parts;
}

std::uint64_t experts_used_beside(const std::filesystem::path& path) {
  const std::filesystem::path config = path.parent_path() / "config.json";
  if (!std::filesystem::exists(config)) return 0;
  const Json json = parse_json(platform::MappedFile(config).bytes(), quote(config.string()));
  // A model of several modalities has its language model's settings apart.
  const Json& model = json.contains("text_config") ? json["text_config"] : json;
  const auto used = model.find("num_experts_per_tok");
  return used != model.end() && used->is_number_unsigned() ? used->get<std::uint64_t>() : 0;
}

}  // namespace qj::tools
