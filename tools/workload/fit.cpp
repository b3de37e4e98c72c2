#include "tools/workload/fit.hpp"

#include <algorithm>
#include <map>

#include "tools/text.hpp"

namespace qj::tools {

Fit fit(const Model& model, const std::vector<Projection>& projections, std::int64_t tokens,
        const quantjit::Device& device) {
  Fit sizes{.free_bytes = device.free_bytes()};
  std::map<const Tensor*, std::uint64_t> packed_bytes;
  for (const Projection& projection : projections) {
    const auto [packed, workspace] =
        device.footprint(projection.problem(QJ_MATMUL, QJ_PACKED), std::min(tokens, projection.max_tokens()));
    for (const auto& tensors : projection.uses) packed_bytes[tensors.front()] = packed;
    sizes.workspace_bytes = std::max<std::uint64_t>(sizes.workspace_bytes, workspace);
  }
  for (const Tensor& tensor : model.tensors()) {
    if (tensor.type == kNoFormat) continue;
    std::size_t stored = tensor.data.size();
    for (const std::span<const std::byte> piece : tensor.rest) stored += piece.size();
    sizes.weight_bytes += packed_bytes.try_emplace(&tensor, stored).first->second;
  }
  return sizes;
}

std::vector<std::string> left_out_of_fit(const Model& model) {
  std::vector<std::string> parts{"the KV cache", "activations and an engine's other buffers", "the kernels' code",
                                 "a second copy of each matrix while it is packed"};
  const auto unsized = std::ranges::count(model.tensors(), kNoFormat, &Tensor::type);
  if (unsized > 0) parts.push_back(count_text(unsized, "tensor") + " whose type has no kernels");
  return parts;
}

}  // namespace qj::tools
