#include "operations/harness/siblings.hpp"

#include <fmt/format.h>

#include "operations/harness/driver.hpp"

namespace qj::test {

Siblings::Siblings(const Prepared& prepared) : prepared_(prepared) {
  std::vector<qj_sibling> all{{prepared.problem.format, prepared.problem.n}};
  all.insert(all.end(), prepared.problem.siblings.begin(), prepared.problem.siblings.end());
  for (const auto& [format, n] : all) {
    Prepared own = prepared;
    own.problem.format = format;
    own.problem.n = n;
    own.problem.siblings.clear();
    if (own.problem.layout == QJ_PACKED) own.packer = device().prepare(packing_of(own.problem));
    // A Trial takes its limit of error from a kernel's plan, which on the CPU tells only of the first weight.
    own.problem.plan.clear();
    if (!on_gpu()) own.kernel = device().prepare(own.problem);
    weights_.emplace_back(own, sample_rows(own.problem, kScales.at(weights_.size())));
  }
}

SiblingTrial::SiblingTrial(const Siblings& siblings, Launch launch)
    : siblings_(siblings),
      workspace_bytes_(siblings.prepared().kernel.workspace_bytes(launch.tokens)),
      workspace_(aligned_size(workspace_bytes_), kPoison) {
  const Activations x = sample_activations(siblings.prepared().problem, launch.tokens);
  for (const Weights& weights : siblings.weights()) {
    const quantjit::MatmulArgs& own = trials_.emplace_back(weights, launch, x).args();
    if (trials_.size() > 1)
      others_.push_back({own.weights, own.y, own.y_stride, own.bias, own.multiplier, own.weight_scales, own.y_scales});
    launch.y = kSpacings.at((static_cast<std::size_t>(launch.y) + 1) % kSpacings.size());
    launch.bias = !launch.bias;
    if (launch.multiplier) *launch.multiplier *= 2;
  }
}

quantjit::MatmulArgs SiblingTrial::args() const {
  quantjit::MatmulArgs args = trials_.front().args();
  args.workspace = workspace_.data();
  args.workspace_bytes = workspace_bytes_;
  args.siblings = others_.data();
  return args;
}

std::size_t SiblingTrial::count_launches() const {
  const Stream stream;
  void* graph = nullptr;
  std::size_t nodes = 0;
  driver("cuStreamBeginCapture_v2", stream.get(), 0);
  launch(stream.get());
  driver("cuStreamEndCapture", stream.get(), &graph);
  driver("cuGraphGetNodes", graph, static_cast<void*>(nullptr), &nodes);
  driver("cuGraphDestroy", graph);
  return nodes;
}

std::string SiblingTrial::describe() const {
  std::string text = trials_.front().describe() + "\nwith the siblings";
  for (const auto& [format, n] : siblings_.prepared().problem.siblings)
    text += fmt::format(" {}:{}", quantjit::format_by_id(format).name, n);
  return text;
}

std::string SiblingTrial::faults() const {
  std::string text;
  for (std::size_t i = 0; i < trials_.size(); ++i)
    if (const std::string own = trials_[i].faults(); !own.empty()) text += fmt::format("weight {}: {}", i, own);
  return text;
}

}  // namespace qj::test
