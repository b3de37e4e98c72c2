#include "gpu/placement.hpp"

#include "fusion.hpp"
#include "gpu/buffers.hpp"
#include "gpu/host_weights.hpp"
#include "gpu/race.hpp"

namespace qj::llama {
namespace {

bool is_on(const Card& card, const ggml_tensor* weight) {
  return is_guarded(weight) && weight->buffer->buft->device == card.ggml_device;
}

quantjit::Problem problem_of(Card& card, const Unit& unit) {
  return unit.problem(is_claimed(unit.weight()) ? QJ_UNPACKED : card.layout_for(unit.weight()));
}

bool accepts_resident(Card& card, const Unit& unit) {
  const quantjit::Problem whole = problem_of(card, unit);
  const auto can_pack = [&](const Projection& one) {
    const auto verdict = card.verdicts.find({one.weight->type, whole.layout});
    const auto has_failed = [&](const quantjit::Problem& problem) { return card.kernels.has_failed(problem); };
    return is_on(card, one.weight) && !Card::is_left_to_ggml(one.weight) &&
           card.layout_for(one.weight) == whole.layout && (verdict == card.verdicts.end() || verdict->second) &&
           std::ranges::none_of(Card::conversions(one.weight), has_failed);
  };
  return std::ranges::all_of(unit.projections(), can_pack) && !card.kernels.has_failed(whole);
}

/// Such a launch wants its biases in host memory too, and the scheduler has brought those to the card.
bool accepts_streamed(Card& card, const Unit& unit) {
  const auto is_bare = [](const Projection& one) { return is_claimed(one.weight) && one.bias == nullptr; };
  return std::ranges::all_of(unit.projections(), is_bare) && !card.host_kernels().has_failed(problem_of(card, unit));
}

/// False if a kernel failed.
bool prepare(Card& card, std::span<const Unit> resident, std::span<const Unit> streamed) {
  std::vector<quantjit::Problem> problems;
  for (const Unit& unit : resident) {
    problems.push_back(problem_of(card, unit));
    for (const Projection& one : unit.projections())
      std::ranges::copy(Card::conversions(one.weight), std::back_inserter(problems));
  }
  if (!card.kernels.prepare(problems)) return false;
  problems.clear();
  for (const Unit& unit : streamed) problems.push_back(problem_of(card, unit));
  return problems.empty() || card.host_kernels().prepare(problems);
}

/// Gives up every weight that a node outside the units reads or writes, as the lookup of tied embeddings does.
void leave_the_rest(Card& card, const ggml_cgraph& graph, std::span<const Unit> units) {
  const auto leave = [&](const ggml_tensor* tensor) {
    ggml_tensor* owner = tensor != nullptr ? owner_of(tensor) : nullptr;
    if (owner != nullptr && ggml_is_quantized(owner->type) && is_constant(owner) && is_on(card, owner))
      card.leave_to_ggml(owner);
  };
  auto unit = units.begin();
  for (int i = 0; i < graph.n_nodes; ++i) {
    if (unit != units.end() && i == unit->first) {
      i = (unit++)->end - 1;
    } else if (const ggml_tensor* node = graph.nodes[i]; is_work(node)) {
      leave(node);
      std::ranges::for_each(node->src, leave);
    }
  }
}

}  // namespace

std::vector<Unit> place(Card& card, ggml_backend_t stock, const ggml_cgraph& graph, bool may_pack) {
  const auto is_streamed = [](const Unit& unit) { return is_claimed(unit.weight()); };
  const auto accepts = [&](const Unit& unit) {
    return is_streamed(unit) ? accepts_streamed(card, unit) : may_pack && accepts_resident(card, unit);
  };
  // Each step can only rule units out, and then the others are matched anew.
  for (;;) {
    std::vector<Unit> units = find_units(graph, accepts);
    std::vector<Unit> streamed;
    std::vector<Unit> resident;
    std::ranges::partition_copy(units, std::back_inserter(streamed), std::back_inserter(resident), is_streamed);
    const auto all_stand = [&] { return std::ranges::all_of(resident, accepts); };
    if (!prepare(card, resident, streamed)) continue;
    leave_the_rest(card, graph, units);
    if (!all_stand()) continue;
    judge_formats(card, stock, resident);
    if (!all_stand()) continue;
    std::vector<ggml_tensor*> weights;
    for (const Unit& unit : resident)
      for (const Projection& one : unit.projections()) weights.push_back(one.weight);
    card.pack(weights);
    return units;
  }
}

const qj_kernel* kernel_of(Card& card, const Unit& unit) {
  const quantjit::Problem problem = problem_of(card, unit);
  return is_claimed(unit.weight()) ? card.host_kernels()[problem].get() : card.kernels[problem].get();
}

}  // namespace qj::llama
