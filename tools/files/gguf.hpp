// One GGUF file: its table of tensors, read from its bytes or written as bytes.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace qj::tools {

/// Far above real files, whose largest headers hold some thousands of tensors and some tens of MiB of vocabulary.
inline constexpr std::uint64_t kMaxTensors = 1 << 20;
inline constexpr std::uint64_t kMaxHeaderBytes = 1 << 30;
inline constexpr std::uint64_t kMaxNameBytes = 4096;

inline constexpr qj_format kNoFormat = -1;

struct Tensor {
  std::string name;
  qj_format type = 0;               // kNoFormat if it has no kernels
  std::vector<std::int64_t> dims;   // K first
  std::span<const std::byte> data;  // within the file; may be empty if the type has no kernels
  bool big_endian = false;
  std::vector<std::span<const std::byte>>
      rest{};                   // what follows `data`: those of further experts, and then MXFP8's scales
  std::string other_type{};     // the name of a type that has no kernels
  std::string other_details{};  // what keeps it from being one that has
  std::string fault{};          // why its bytes would be misread, if they would

  /// 1 past the last, as in ggml.
  [[nodiscard]] std::int64_t dim(std::size_t axis) const { return axis < dims.size() ? dims[axis] : 1; }
};

struct Gguf {
  std::vector<Tensor> tensors;
  std::uint64_t shard = 0;  // counted from 0
  std::uint64_t shards = 1;
  std::optional<std::uint64_t> tensors_in_all_shards;
  std::uint64_t experts_used = 0;  // by each token; 0 if the file does not say
};

/// Reads the header and touches nothing after it. Throws, naming the cause, unless the file is whole and sound.
Gguf parse_gguf(std::span<const std::byte> file);

/// A version 3 file of these tensors.
std::string serialize_gguf(const std::string& model_name, std::span<const Tensor> tensors);

/// "Q4_K", or "type 137" for an id that is unknown to ggml too.
std::string type_name(qj_format type);
inline std::string type_name(const Tensor& tensor) {
  return tensor.type == kNoFormat ? tensor.other_type : type_name(tensor.type);
}

}  // namespace qj::tools
