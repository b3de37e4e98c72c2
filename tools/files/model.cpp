#include "tools/files/model.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <quantjit/quantjit.hpp>
#include <stdexcept>

#include "tools/files/reader.hpp"
#include "tools/files/safetensors.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

/// How llama.cpp's gguf-split ends a shard's name.
std::string shard_suffix(std::uint64_t shard, std::uint64_t shards) {
  return fmt::format("-{:05}-of-{:05}.gguf", shard + 1, shards);
}

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

/// Names the file in any failure.
auto parse_named(const std::filesystem::path& path, std::span<const std::byte> file, auto parse) {
  try {
    return parse(file);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("{}: {}", quote(path.string()), error.what()));
  }
}

}  // namespace

Model::Model(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path) || path.string().ends_with(".index.json"))
    throw std::runtime_error(fmt::format(
        "{}: name one of the model's .safetensors or .gguf files; any shard brings the others", quote(path.string())));
  const std::span<const std::byte> file = map(path);
  if (is_safetensors(file))
    open_checkpoint(path, file);
  else if (Gguf given = read_gguf(file); given.shards == 1)
    tensors_ = std::move(given.tensors);
  else
    open_shards(path, given);

  for (const std::vector<Tensor>* list : {&tensors_, &single_experts_}) {
    for (const Tensor& tensor : *list) {
      if (!by_name_.emplace(tensor.name, &tensor).second)
        throw std::runtime_error(fmt::format("{}: two tensors are named {}", quote(path.string()), quote(tensor.name)));
    }
  }
}

std::span<const std::byte> Model::map(const std::filesystem::path& path) {
  return std::as_bytes(std::span(files_.emplace_back(paths_.emplace_back(path)).bytes()));
}

/// `file` is the last that was mapped.
Gguf Model::read_gguf(std::span<const std::byte> file) {
  Gguf gguf = parse_named(paths_.back(), file, parse_gguf);
  if (gguf.shard == 0 || gguf.shards == 1) experts_used_ = gguf.experts_used;  // later shards have no metadata
  return gguf;
}

void Model::open_checkpoint(const std::filesystem::path& path, std::span<const std::byte> file) {
  tensors_ = parse_named(path, file, parse_safetensors);
  const Shards shards = shards_beside(path);
  for (const std::filesystem::path& other : shards.others)
    std::ranges::move(parse_named(other, map(other), parse_safetensors), std::back_inserter(tensors_));
  pair_scales(tensors_);
  const Config config = config_beside(path);
  experts_used_ = config.experts_used;
  config_fault_ = config.fault;
  mark_foreign_experts(tensors_, config);
  single_experts_ = stack_experts(tensors_, shards);
}

void Model::open_shards(const std::filesystem::path& path, const Gguf& given) {
  const auto fault = [&](const std::string& what) {
    return std::runtime_error(fmt::format("{}: {}", quote(path.string()), what));
  };
  std::string stem = path.string();
  const std::string suffix = shard_suffix(given.shard, given.shards);
  if (given.shard >= given.shards || !stem.ends_with(suffix))
    throw fault(fmt::format("this is shard {} of {}, so its name must end in {} for the others to be found",
                            given.shard + 1, given.shards, suffix));
  stem.resize(stem.size() - suffix.size());

  for (std::uint64_t shard = 0; shard < given.shards; ++shard) {
    const std::string name = stem + shard_suffix(shard, given.shards);
    if (!std::filesystem::exists(name))
      throw fault(fmt::format("shard {} of {} is missing: {}", shard + 1, given.shards, quote(name)));
    const Gguf part = shard == given.shard ? given : read_gguf(map(name));
    if (part.shard != shard || part.shards != given.shards)
      throw fault(fmt::format("{} holds shard {} of {}, against its name", quote(name), part.shard + 1, part.shards));
    tensors_.insert(tensors_.end(), part.tensors.begin(), part.tensors.end());
  }
  if (given.tensors_in_all_shards.value_or(tensors_.size()) != tensors_.size())
    throw fault(fmt::format("its shards hold {} tensors in place of {}, so they are not all of one model",
                            tensors_.size(), given.tensors_in_all_shards.value_or(0)));
}

const Tensor* Model::lookup(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? found->second : nullptr;
}

const Tensor& Model::find(std::string_view name) const {
  if (const Tensor* tensor = lookup(name)) return *tensor;
  const auto near = std::ranges::find_if(tensors_, [&](const Tensor& tensor) { return contains(tensor.name, name); });
  const std::string hint =
      near != tensors_.end() ? fmt::format("did you mean {}?", quote(near->name)) : "`quantjit info MODEL` lists them";
  throw std::runtime_error(fmt::format("the model has no tensor named {}; {}", quote(name), hint));
}

std::span<const std::byte> host_bytes(const Tensor& tensor, std::vector<std::byte>& storage) {
  if (!tensor.rest.empty()) {
    storage.assign(tensor.data.begin(), tensor.data.end());
    for (const std::span<const std::byte> piece : tensor.rest)
      storage.insert(storage.end(), piece.begin(), piece.end());
    return storage;
  }
  if (!tensor.big_endian) return tensor.data;
  const qj_format_info& format = quantjit::format_by_id(tensor.type);
  // Of the tools that write such files, some swap the scales inside a block and some do not, and the file does not say.
  if (format.block_weights > 1)
    throw std::runtime_error(
        fmt::format("{} holds {} blocks in a big-endian file; convert it with `gguf-convert-endian MODEL.gguf little`",
                    quote(tensor.name), format.name));
  storage.assign(tensor.data.begin(), tensor.data.end());
  swap_bytes(storage, format.block_bytes);
  return storage;
}

}  // namespace qj::tools
