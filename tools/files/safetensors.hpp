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
  bool complete = true;
};
/// Of "NAME-00001-of-00004.safetensors". Any other name is a whole checkpoint.
Shards shards_beside(const std::filesystem::path& path);

/// Makes MXFP8 of the FP8 codes that have such scales beside them, which are then no tensors of their own.
void pair_scales(std::vector<Tensor>& tensors);

/// Replaces "experts.0.up_proj.weight", "experts.1.up_proj.weight" and so on with their stack,
/// "experts.up_proj.weight", and returns them.
std::vector<Tensor> stack_experts(std::vector<Tensor>& tensors);

/// By each token, as the config.json beside a checkpoint has it; 0 if it does not say.
std::uint64_t experts_used_beside(const std::filesystem::path& path);

}  // namespace qj::tools
