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
  if (!json.is_object()) throw std::runtime_error(fmt::format("{} is not a JSON object", what));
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

using Experts = std::map<std::uint64_t, const Tensor*>;

/// Empty if they are numbered from 0 to `last`, and all are like `usual`.
std::string why_no_stack(const Experts& experts, const Tensor& usual, std::uint64_t last) {
  const auto text = [](const Tensor& one) {
    return fmt::format("{} {}{}{}", type_name(one), shape_text(one.dims), one.other_details.empty() ? "" : " ",
                       one.other_details);
  };
  for (std::uint64_t number = 0; number <= last; ++number) {
    const auto found = experts.find(number);
    if (found == experts.end()) return fmt::format("expert {} is missing", number);
    if (const Tensor& one = *found->second; one.type != usual.type || one.dims != usual.dims)
      return fmt::format("expert {} is {}, and another is {}", number, text(one), text(usual));
  }
  return {};
}

/// Most of transformers' models store gate_up_proj as (E, 2N, K) and down_proj as (E, K, N). gpt-oss, Llama 4 and
/// Qwen3-VL swap the last two sides. Either tensor alone could be either way, but the pair cannot.
std::string why_foreign(const Tensor* gate_up, const Tensor* down, bool is_linear) {
  if (gate_up != nullptr && down != nullptr) {
    if (gate_up->dim(0) == down->dim(1) && gate_up->dim(1) == 2 * down->dim(0)) return {};
    if (gate_up->dim(1) == down->dim(0) && gate_up->dim(0) == 2 * down->dim(1))
      return "experts stored transposed, as (experts, inputs, outputs)";
  }
  return is_linear ? "" : "experts that may be stored transposed; only a matching gate_up_proj and down_proj can tell";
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
  std::set present{given->number};
  for (const auto& entry : std::filesystem::directory_iterator(path.has_parent_path() ? path.parent_path() : ".")) {
    const std::optional<Numbered> other = split(entry.path().filename());
    if (other && other->rest == given->rest && present.insert(other->number).second)
      shards.others.push_back(entry.path());
  }
  std::ranges::sort(shards.others);
  if (present.size() >= count->number) return shards;
  shards.missing = 1;
  while (present.contains(shards.missing)) ++shards.missing;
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

std::vector<Tensor> stack_experts(std::vector<Tensor>& tensors, const Shards& shards) {
  const auto layer_of = [](const std::string& name) { return name.substr(0, name.rfind(kExperts)); };
  std::map<std::string, Experts> by_stack;
  std::map<std::string, std::uint64_t> last_of;  // each layer
  for (const Tensor& tensor : tensors) {
    const std::size_t at = tensor.name.rfind(kExperts);
    if (at == std::string::npos || tensor.dims.empty()) continue;
    auto found = split_number(tensor.name, at + kExperts.size());
    if (!found || found->rest[at + kExperts.size()] != '.') continue;
    by_stack[found->rest.erase(at + kExperts.size(), 1)][found->number] = &tensor;
    std::uint64_t& last = last_of[layer_of(found->rest)];
    last = std::max(last, found->number);
  }
  std::vector<Tensor> stacks;
  std::vector<Tensor> parts;
  std::set<std::string> stacked;
  for (const auto& [name, experts] : by_stack) {
    const auto usual = std::ranges::find_if(experts, [](const auto& one) { return one.second->type != kNoFormat; });
    if (usual == experts.end()) continue;
    const Tensor& first = *usual->second;
    Tensor& stack = stacks.emplace_back(Tensor{name, first.type, first.dims, first.data});
    stack.dims.push_back(std::ssize(experts));
    stack.fault = shards.missing > 0
                      ? fmt::format("shard {} is missing, and may hold some of its experts", shards.missing)
                      : why_no_stack(experts, first, last_of[layer_of(name)]);
    for (const auto& [number, expert] : experts)
      if (expert != &first) stack.rest.push_back(expert->data);
    for (const auto& [number, expert] : experts) {
      stack.rest.insert(stack.rest.end(), expert->rest.begin(), expert->rest.end());
      stacked.insert(parts.emplace_back(*expert).name);
    }
  }
  std::erase_if(tensors, [&](const Tensor& tensor) { return stacked.contains(tensor.name); });
  tensors.insert(tensors.end(), stacks.begin(), stacks.end());
  return parts;
}

Config config_beside(const std::filesystem::path& path) {
  const std::filesystem::path file = path.parent_path() / "config.json";
  Config config;
  try {
    if (!std::filesystem::exists(file)) return config;
    const Json json = parse_json(platform::MappedFile(file).bytes(), "config.json");
    // A model of several modalities has its language model's settings apart.
    const Json& model = json.contains("text_config") ? json["text_config"] : json;
    if (const auto used = model.find("num_experts_per_tok"); used != model.end() && used->is_number_unsigned())
      config.experts_used = used->get<std::uint64_t>();
    config.interleaved = model.contains("model_type") && model["model_type"] == "gpt_oss";
  } catch (const std::runtime_error& error) {
    config.fault = error.what();
  }
  return config;
}

void mark_foreign_experts(std::vector<Tensor>& tensors, const Config& config) {
  std::map<std::string, Tensor*> stacks;
  for (Tensor& tensor : tensors)
    if (tensor.dims.size() == 3 && tensor.name.find(kExperts) != std::string::npos) stacks[tensor.name] = &tensor;
  for (const auto& [name, tensor] : stacks) {
    const std::string layer = name.substr(0, name.rfind(kExperts) + kExperts.size());
    // Only torch.nn.Linear's name for its matrix promises its order.
    const bool is_linear = name.ends_with(".weight");
    const auto beside = [&](const char* role) -> const Tensor* {
      const auto found = stacks.find(fmt::format("{}{}{}", layer, role, is_linear ? ".weight" : ""));
      return found != stacks.end() ? found->second : nullptr;
    };
    const Tensor* const gate_up = beside("gate_up_proj");
    tensor->fault = why_foreign(gate_up, beside("down_proj"), is_linear);
    if (tensor == gate_up && config.interleaved)
      tensor->fault += fmt::format("{} with gate and up interleaved", tensor->fault.empty() ? "experts" : ",");
  }
}

}  // namespace qj::tools
