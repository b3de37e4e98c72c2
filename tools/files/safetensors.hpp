// Hugging Face checkpoints: the tensors of a .safetensors file, and how they pair and stack into weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "tools/files/gguf.hpp"

namespace qj::tools {

bool is_safetensors(std::span<const std::byte> file);

/// Reads the header and touches nothing after it. Throws, naming the cause, unless the file is whole and sound.
std::vector<Tensor> parse_safetensors(std::span<const std::byte> file);

struct Shards {
  std::vector<std::filesystem::path> others;  // that are in the folder
  std::uint64_t missing = 0;                  // the number of one that is not, if any
};
/// Of "NAME-00001-of-00004.safetensors". Any other name is a whole checkpoint.
Shards shards_beside(const std::filesystem::path& path);

/// Makes MXFP8 of the FP8 codes that have such scales beside them, which are then no tensors of their own.
void pair_scales(std::vector<Tensor>& tensors);

/// Replaces "experts.0.up_proj.weight", "experts.1.up_proj.weight" and so on with their stack,
/// "experts.up_proj.weight", and returns them. A stack that may lack an expert has a fault.
std::vector<Tensor> stack_experts(std::vector<Tensor>& tensors, const Shards& shards);

/// What the config.json beside a checkpoint says.
struct Config {
  std::uint64_t experts_used = 0;  // by each token; 0 if it does not say
  bool interleaved = false;        // gate's rows alternate with up's
  std::string fault;               // why it could not be read
};
Config config_beside(const std::filesystem::path& path);

/// Gives a fault to the experts, stored as one tensor, that are not laid out as the kernels take them.
void mark_foreign_experts(std::vector<Tensor>& tensors, const Config& config);

}  // namespace qj::tools
