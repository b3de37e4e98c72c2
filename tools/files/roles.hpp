// What each tensor of a model is for, from the names and shapes that llama.cpp and Hugging Face give them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/files/model.hpp"

namespace qj::tools {

/// Why the kernels cannot multiply by this tensor, if they cannot.
std::optional<std::string> why_no_kernel(const Tensor& tensor);
/// Why a model's own matmuls leave this tensor out, if they do: it has no kernel, or serves another purpose.
std::optional<std::string> why_skipped(const Model& model, const Tensor& tensor);

/// Whether a model looks rows of this tensor up.
bool is_embedding(const Tensor& tensor);
bool is_experts(const Tensor& tensor);
/// Whether it is the last matrix of a feed-forward block.
bool is_down(const Tensor& tensor);

/// The tensor, and if it is a layer's Q, the K and V that read the same input.
std::vector<const Tensor*> with_siblings(const Model& model, const Tensor& tensor);
/// The up tensor that goes with a gate, or null.
const Tensor* up_of(const Model& model, const Tensor& gate);
/// Whether it holds a gate's rows and then the up rows.
bool is_fused_weight(const Model& model, const Tensor& tensor);

/// What the weights of each of a tensor's matrices are to be multiplied by. Empty if the model does not say.
std::vector<float> multipliers_of(const Model& model, const Tensor& tensor);
/// One value for each of a tensor's rows. Empty if the model has none.
std::vector<float> biases_of(const Model& model, const Tensor& tensor);

}  // namespace qj::tools
