// A model on disk: all its shards, mapped, and its tensors by name.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "platform/file.hpp"
#include "tools/files/gguf.hpp"

namespace qj::tools {

/// The library's limit on K, N and the token count.
inline constexpr std::int64_t kMaxExtent = std::int64_t{1} << 24;

class Model {
 public:
  /// `path` is a whole GGUF or safetensors file, or any one shard. Only headers are read.
  explicit Model(const std::filesystem::path& path);

  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<std::filesystem::path>& paths() const { return paths_; }
  /// How many experts each token uses; 0 if the model does not say.
  [[nodiscard]] std::uint64_t experts_used() const { return experts_used_; }
  /// Why a config.json could not say so, if there is one that cannot be read.
  [[nodiscard]] const std::string& config_fault() const { return config_fault_; }
  /// Null if there is no such tensor.
  [[nodiscard]] const Tensor* lookup(std::string_view name) const;
  /// Throws if there is none.
  [[nodiscard]] const Tensor& find(std::string_view name) const;

 private:
  std::span<const std::byte> map(const std::filesystem::path& path);
  Gguf read_gguf(std::span<const std::byte> file);
  void open_checkpoint(const std::filesystem::path& path, std::span<const std::byte> file);
  void open_shards(const std::filesystem::path& path, const Gguf& given);

  std::vector<std::filesystem::path> paths_;
  std::vector<platform::MappedFile> files_;
  std::vector<Tensor> tensors_;
  std::vector<Tensor> single_experts_;  // of the stacks among those, which only a lookup finds
  std::unordered_map<std::string_view, const Tensor*> by_name_;
  std::uint64_t experts_used_ = 0;
  std::string config_fault_;
};

/// The tensor's bytes as the reference decoder takes them. They are in `storage` if they had to be converted or joined.
std::span<const std::byte> host_bytes(const Tensor& tensor, std::vector<std::byte>& storage);

}  // namespace qj::tools
