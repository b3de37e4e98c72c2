// The names are those of llama.cpp's llama-arch.cpp, and their uses those of build_ffn and build_moe_ffn; or else
// those of Hugging Face's checkpoints.
#include "tools/files/roles.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <quantjit/quantjit.hpp>
#include <stdexcept>
#include <string_view>

#include "tools/text.hpp"

namespace qj::tools {
namespace {

constexpr std::string_view kWeight = ".weight";
constexpr std::string_view kGate = "ffn_gate";
constexpr std::string_view kFusedExperts = "ffn_gate_up_exps";

/// "attn_q" of "blk.0.attn_q.weight", and "bias" of "blk.0.attn_q.bias".
std::string_view role_of(const Tensor& tensor) {
  std::string_view name = tensor.name;
  if (name.ends_with(kWeight)) name.remove_suffix(kWeight.size());
  return name.substr(name.rfind('.') + 1);
}

/// Hugging Face's experts, where they are one tensor, have none.
std::string_view ending_of(const Tensor& tensor) { return tensor.name.ends_with(kWeight) ? kWeight : ""; }

/// The tensor of that role and ending in the same layer, or null.
const Tensor* beside(const Model& model, const Tensor& tensor, std::string_view role, std::string_view ending) {
  if (ending_of(tensor).empty() && !is_experts(tensor)) return nullptr;
  const std::size_t layer = tensor.name.size() - ending_of(tensor).size() - role_of(tensor).size();
  return model.lookup(fmt::format("{}{}{}", tensor.name.substr(0, layer), role, ending));
}

std::int64_t elements_of(const Tensor& tensor) {
  std::int64_t elements = 1;
  for (const std::int64_t dim : tensor.dims) elements *= dim;
  return elements;
}

std::vector<float> values_of(const Tensor& tensor) {
  std::vector<std::byte> converted;
  return quantjit::reference_decode(tensor.type, host_bytes(tensor, converted).data(), elements_of(tensor));
}

}  // namespace

std::optional<std::string> why_no_kernel(const Tensor& tensor) {
  const std::vector<std::int64_t>& dims = tensor.dims;
  if (tensor.type == kNoFormat)
    return fmt::format("no kernels for {}{}{}", tensor.other_type, tensor.other_details.empty() ? "" : " ",
                       tensor.other_details);
  if (!tensor.fault.empty()) return tensor.fault;
  // ggml drops trailing dimensions of 1, which makes the one-row router of a shared expert look like a vector.
  if (dims.empty() || (dims.size() == 1 && !role_of(tensor).starts_with("ffn_gate_inp"))) return "not a matrix";
  if (tensor.data.empty()) return "empty";
  if (elements_of(tensor) != tensor.dim(0) * tensor.dim(1) * tensor.dim(2)) return "more than three dimensions";
  if (tensor.dim(2) > QJ_MAX_EXPERTS) return fmt::format("a stack of more than {} matrices", int{QJ_MAX_EXPERTS});
  if (std::ranges::max(dims) > kMaxExtent) return fmt::format("a side longer than {}", kMaxExtent);
  return std::nullopt;
}

std::optional<std::string> why_skipped(const Model& model, const Tensor& tensor) {
  if (auto reason = why_no_kernel(tensor)) return reason;
  // Parameters with two dimensions that llama.cpp applies element by element, or as a convolution.
  const std::string_view role = role_of(tensor);
  if (role == "bias" || role == "conv" || role == "ssm_a" || role == "ssm_d" || role.ends_with("_norm") ||
      role.ends_with("_bias") || role.starts_with("weight_scale") ||
      role.find("_proj_scale") != std::string_view::npos || role.find("conv1d") != std::string_view::npos)
    return "not the weights of a matmul";
  // Latent attention has a matrix for each head.
  if (!is_experts(tensor) && tensor.dim(2) > 1) return "a stack of matrices that are not experts";
  if (is_experts(tensor) && !model.config_fault().empty())
    return "experts, but num_experts_per_tok cannot be read: " + model.config_fault();
  if (is_experts(tensor) && (model.experts_used() == 0 || model.experts_used() > QJ_MAX_TOP_K))
    return fmt::format("experts, but the model has no expert_used_count from 1 to {}, nor such a num_experts_per_tok",
                       int{QJ_MAX_TOP_K});
  return std::nullopt;
}

bool is_embedding(const Tensor& tensor) {
  const std::string_view role = role_of(tensor);
  return role.ends_with("_embd") || role == "token_types" || role == "embed_tokens";
}

/// Shared experts ("_shexp") see every token, and are dense.
bool is_experts(const Tensor& tensor) {
  const std::string_view role = role_of(tensor);
  return role.ends_with("_exps") || role.ends_with("_chexps") ||
         (tensor.dims.size() > 2 && tensor.name.ends_with(fmt::format(".experts.{}{}", role, ending_of(tensor))));
}

bool is_down(const Tensor& tensor) {
  const std::string_view role = role_of(tensor);
  return role.starts_with("ffn_down") || role == "down_proj" || role == "w2";
}

std::vector<const Tensor*> with_siblings(const Model& model, const Tensor& tensor) {
  std::vector<const Tensor*> all{&tensor};
  const bool is_gguf = role_of(tensor) == "attn_q";
  if (!is_gguf && !tensor.name.ends_with("self_attn.q_proj.weight")) return all;
  for (const char* role : {is_gguf ? "attn_k" : "k_proj", is_gguf ? "attn_v" : "v_proj"}) {
    const Tensor* other = beside(model, tensor, role, kWeight);
    if (other != nullptr && other->dim(0) == tensor.dim(0) && !why_skipped(model, *other)) all.push_back(other);
  }
  return all;
}

const Tensor* up_of(const Model& model, const Tensor& gate) {
  const std::string_view role = role_of(gate);
  const Tensor* up = nullptr;
  if (role.starts_with(kGate)) up = beside(model, gate, fmt::format("ffn_up{}", role.substr(kGate.size())), kWeight);
  if (role == "gate_proj") up = beside(model, gate, "up_proj", kWeight);
  if (role == "w1") up = beside(model, gate, "w3", kWeight);  // as in Mixtral
  return up != nullptr && up->dims == gate.dims && !why_skipped(model, *up) ? up : nullptr;
}

/// Phi-3, GLM and others keep a dense gate in ffn_up, which then has twice the rows that ffn_down takes.
bool is_fused_weight(const Model& model, const Tensor& tensor) {
  if (tensor.dim(1) % 2 != 0) return false;
  if (role_of(tensor) != "ffn_up") return role_of(tensor) == kFusedExperts || role_of(tensor) == "gate_up_proj";
  const Tensor* down = beside(model, tensor, "ffn_down", kWeight);
  return down != nullptr && down->dim(0) == tensor.dim(1) / 2 && beside(model, tensor, kGate, kWeight) == nullptr;
}

/// llama.cpp keeps NVFP4's second scale in "NAME.scale", beside "NAME.weight", as one f32 for each expert, and leaves
/// out a scale of 1. It applies such a tensor whatever the format, as BitNet needs, and gives fused experts the scale
/// of ffn_up_exps. "NAME.input_scale" is only for FP4 activations.
std::vector<float> multipliers_of(const Model& model, const Tensor& tensor) {
  const Tensor* scale = beside(model, tensor, role_of(tensor), ".scale");
  if (scale == nullptr && role_of(tensor) == kFusedExperts) scale = beside(model, tensor, "ffn_up_exps", ".scale");
  if (scale == nullptr) return {};
  if (type_name(*scale) == "F32" && elements_of(*scale) == tensor.dim(2)) return values_of(*scale);
  if (type_name(tensor) != "NVFP4") return {};  // such as the vector that scales a router's input
  throw std::runtime_error(fmt::format("{} is {} {}, and must be one F32 value{} to be the multiplier of {}",
                                       quote(scale->name), type_name(*scale), fmt::join(scale->dims, "x"),
                                       tensor.dim(2) > 1 ? " for each expert" : "", quote(tensor.name)));
}

std::vector<float> biases_of(const Model& model, const Tensor& tensor) {
  const Tensor* bias = beside(model, tensor, role_of(tensor), ".bias");
  if (bias == nullptr) bias = beside(model, tensor, role_of(tensor), "_bias");
  if (bias == nullptr) return {};
  if (!bias->fault.empty()) throw std::runtime_error(fmt::format("cannot add {}: {}", quote(bias->name), bias->fault));
  if (bias->type == kNoFormat || bias->data.empty() || bias->dim(0) != tensor.dim(1) ||
      elements_of(*bias) != tensor.dim(1) * tensor.dim(2))
    throw std::runtime_error(fmt::format("{} is {} {}, and must have one float for each row of {} to be its bias",
                                         quote(bias->name), type_name(*bias), fmt::join(bias->dims, "x"),
                                         quote(tensor.name)));
  return values_of(*bias);
}

}  // namespace qj::tools
