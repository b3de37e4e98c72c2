#include "fusion.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>

namespace qj::llama {
namespace {

/// Which of Q, K and V a weight is. Only these are grouped, and in this order, since that is what a prewarm compiles.
std::optional<int> attention_role(const ggml_tensor* weight) {
  constexpr std::array<std::string_view, 3> kEndings{".attn_q.weight", ".attn_k.weight", ".attn_v.weight"};
  for (int role = 0; role < 3; ++role)
    if (std::string_view(weight->name).ends_with(kEndings.at(role))) return role;
  return std::nullopt;
}

bool is_floats(const ggml_tensor* tensor, std::int64_t columns, std::int64_t rows) {
  return is_constant(tensor) && tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor) &&
         tensor->ne[0] == columns && ggml_nrows(tensor) == rows;
}

/// Each pattern takes a unit, and gives it with the nodes that follow it, if they match.
class Patterns {
 public:
  explicit Patterns(const ggml_cgraph& graph) : graph_(graph) {}

  /// The units that start at a node, each larger than the one before.
  [[nodiscard]] std::vector<Unit> at(int first) const {
    const std::optional<Unit> alone = matmul(first);
    if (!alone) return {};
    std::vector<Unit> units{*alone};
    const auto grows = [&](const std::optional<Unit>& unit) {
      if (unit) units.push_back(*unit);
      return unit.has_value();
    };
    grows(scaled(units.back()));
    grows(biased(units.back()));
    if (grows(with_siblings(units.back())) || grows(gated(units.back())) || grows(self_gated(units.back())))
      return units;
    grows(combined(units.back()));
    grows(with_residual(units.back()));
    return units;
  }

  /// A matmul with its scale and bias.
  [[nodiscard]] std::optional<Unit> projection(int first) const {
    std::optional<Unit> unit = matmul(first);
    if (unit) unit = scaled(*unit).value_or(*unit);
    if (unit) unit = biased(*unit).value_or(*unit);
    return unit;
  }

 private:
  [[nodiscard]] std::optional<Unit> matmul(int first) const {
    std::optional<Unit> unit = first < graph_.n_nodes ? unit_of(graph_.nodes[first]) : std::nullopt;
    if (unit) std::tie(unit->first, unit->end) = std::pair(first, first + 1);
    return unit;
  }

  /// Whether it need never be written, if the `uses` nodes that read it are fused with it.
  [[nodiscard]] bool is_private(const ggml_tensor* tensor, int uses = 1) const {
    return (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) == 0 && uses_of(graph_, tensor) == uses;
  }

  /// Adds the next node to the unit as its output, if that is an `op` with f32 results of its own.
  [[nodiscard]] ggml_tensor* take(Unit& unit, ggml_op op) const {
    if (unit.end == graph_.n_nodes) return nullptr;
    ggml_tensor* node = graph_.nodes[unit.end++];
    if (node->op != op || node->type != GGML_TYPE_F32 || node->view_src != nullptr) return nullptr;
    return unit.y = node;
  }

  void skip_views(Unit& unit) const {
    while (unit.end < graph_.n_nodes && graph_.nodes[unit.end]->op == GGML_OP_VIEW) ++unit.end;
  }

  /// Takes the next node if it is `op(y, operand)`, and gives the operand.
  [[nodiscard]] ggml_tensor* take_operand(Unit& unit, ggml_op op) const {
    const ggml_tensor* y = unit.y;
    const ggml_tensor* node = take(unit, op);
    return node != nullptr && node->src[0] == y && is_private(y) ? node->src[1] : nullptr;
  }

  [[nodiscard]] std::optional<Unit> scaled(Unit unit) const {
    Projection& only = unit.all_projections[0];
    only.scale = take_operand(unit, GGML_OP_MUL);
    if (only.scale == nullptr || unit.ids != nullptr || !is_floats(only.scale, 1, 1)) return std::nullopt;
    only.result = unit.y;
    return unit;
  }

  [[nodiscard]] std::optional<Unit> biased(Unit unit) const {
    Projection& only = unit.all_projections[0];
    only.bias = take_operand(unit, unit.ids != nullptr ? GGML_OP_ADD_ID : GGML_OP_ADD);
    if (only.bias == nullptr || !is_floats(only.bias, only.weight->ne[1], only.weight->ne[2])) return std::nullopt;
    if (unit.ids != nullptr && unit.y->src[2] != unit.ids) return std::nullopt;
    only.result = unit.y;
    return unit;
  }

  [[nodiscard]] std::optional<Unit> with_siblings(const Unit& first) const {
    Unit all = first;
    all.all_projections = {};
    all.projection_count = 3;
    all.end = first.first;
    for (int count = 0; count < 3; ++count) {
      const std::optional<Unit> one = projection(all.end);
      const std::optional<int> role = one ? attention_role(one->weight()) : std::nullopt;
      if (!role || one->x != all.x || one->ids != nullptr || all.all_projections.at(*role).weight != nullptr)
        return std::nullopt;
      all.all_projections.at(*role) = one->all_projections[0];
      all.end = one->end;
    }
    all.y = all.all_projections[0].result;
    return all;
  }

  /// Takes the next node if it is an activation that our kernels have.
  [[nodiscard]] const ggml_tensor* take_activation(Unit& unit) const {
    const ggml_tensor* glu = take(unit, GGML_OP_GLU);
    if (glu == nullptr) return nullptr;
    const std::string_view name = ggml_glu_op_name(ggml_get_glu_op(glu));  // not every tree has every one
    const float alpha = ggml_get_op_params_f32(glu, 2);
    const float limit = ggml_get_op_params_f32(glu, 3);
    if (name == "SWIGLU") unit.activation = QJ_SWIGLU;
    if (name == "GEGLU") unit.activation = QJ_GEGLU;
    if ((name == "SWIGLU_OAI" || name == "SWIGLU_CLAMP") && limit >= 0 && std::isfinite(alpha)) {
      unit.activation = QJ_SWIGLU_CLAMPED;
      unit.clamp = name == "SWIGLU_OAI" ? qj_clamp{limit, alpha, 1} : qj_clamp{limit, 1, 0};
    }
    return unit.is_gated() ? glu : nullptr;
  }

  [[nodiscard]] std::optional<Unit> gated(Unit unit) const {
    const std::optional<Unit> other = projection(unit.end);
    if (!other || other->x != unit.x || other->ids != unit.ids || !ggml_are_same_shape(other->weight(), unit.weight()))
      return std::nullopt;
    Projection& gate = unit.all_projections[0];
    Projection& up = unit.all_projections[1] = other->all_projections[0];
    unit.projection_count = 2;
    unit.end = other->end;
    const ggml_tensor* glu = take_activation(unit);
    if (glu == nullptr) return std::nullopt;
    if (glu->src[0] == up.result) std::swap(gate, up);
    if (glu->src[0] != gate.result || glu->src[1] != up.result || !is_private(gate.result) || !is_private(up.result))
      return std::nullopt;
    return unit;
  }

  /// Whether it is a private view of the first `columns` of every row of `whole`, from so many bytes on.
  [[nodiscard]] bool is_part(const ggml_tensor* view, const ggml_tensor* whole, std::int64_t columns,
                             std::size_t offset) const {
    return view->op == GGML_OP_VIEW && view->src[0] == whole && view->view_offs == offset && view->ne[0] == columns &&
           is_private(view);
  }

  /// One weight holds the gate's rows and then up's. The activation splits its result, or reads two views of it.
  [[nodiscard]] std::optional<Unit> self_gated(Unit unit) const {
    const ggml_tensor* both = unit.y;
    const std::int64_t n = both->ne[0] / 2;
    skip_views(unit);
    const ggml_tensor* glu = take_activation(unit);
    if (glu == nullptr || both->ne[0] != 2 * n) return std::nullopt;
    const auto is_half = [&](int half) {
      const ggml_tensor* view = glu->src[half];
      const auto keeps = [&](int dim) {
        return view->ne[dim] == both->ne[dim] && (dim >= ggml_n_dims(both) || view->nb[dim] == both->nb[dim]);
      };
      return is_part(view, both, n, half * n * sizeof(float)) && keeps(1) && keeps(2) && keeps(3);
    };
    const bool is_swapped = ggml_get_op_params_i32(glu, 1) != 0;
    const bool matches = glu->src[1] == nullptr ? glu->src[0] == both && !is_swapped && is_private(both)
                                                : is_half(0) && is_half(1) && is_private(both, 2);
    return matches ? std::optional(unit) : std::nullopt;
  }

  /// Each slot's result is weighted, and views of the slots are added up in order.
  [[nodiscard]] std::optional<Unit> combined(Unit unit) const {
    if (unit.ids == nullptr) return std::nullopt;
    const auto top_k = static_cast<int>(unit.ids->ne[0]);
    const ggml_tensor* weights = unit.slot_weights = take_operand(unit, GGML_OP_MUL);
    const ggml_tensor* slots = unit.y;
    if (weights == nullptr || top_k < 2 || !is_private(slots, top_k) || weights->type != GGML_TYPE_F32 ||
        weights->ne[0] != 1 || weights->ne[1] != top_k || weights->ne[2] != unit.tokens())
      return std::nullopt;
    const auto is_slot = [&](const ggml_tensor* view, int slot) {
      return is_part(view, slots, slots->ne[0], slot * slots->nb[1]) && ggml_is_matrix(view) &&
             view->ne[1] == unit.tokens() && view->nb[1] == slots->nb[2];
    };
    for (int slot = 1; slot < top_k; ++slot) {
      const ggml_tensor* sum = unit.y;
      skip_views(unit);
      const ggml_tensor* add = take(unit, GGML_OP_ADD);
      if (add == nullptr || !is_slot(add->src[1], slot)) return std::nullopt;
      if (slot == 1 ? !is_slot(add->src[0], 0) : add->src[0] != sum || !is_private(sum)) return std::nullopt;
    }
    return unit;
  }

  [[nodiscard]] std::optional<Unit> with_residual(Unit unit) const {
    const ggml_tensor* product = unit.y;
    const ggml_tensor* add = take(unit, GGML_OP_ADD);
    if (add == nullptr || (add->src[0] != product && add->src[1] != product) || !is_private(product))
      return std::nullopt;
    unit.residual = add->src[add->src[0] == product ? 1 : 0];
    if (unit.residual->type != GGML_TYPE_F32 || !ggml_are_same_shape(unit.residual, product)) return std::nullopt;
    return unit;
  }

  const ggml_cgraph& graph_;
};

/// Models rotate Q before they project K and V. This moves those two up, each with its scale and bias.
void gather_siblings(ggml_cgraph& graph, int first) {
  constexpr int kReach = 64;  // nodes: more than lie between the three in any model
  const Patterns patterns(graph);
  const std::optional<Unit> leader = patterns.projection(first);
  if (!leader || !attention_role(leader->weight())) return;
  int end = leader->end;
  for (int next = end; next < std::min(graph.n_nodes, first + kReach); ++next) {
    const ggml_tensor* node = graph.nodes[next];
    if (!ggml_op_is_empty(node->op) && node->view_src == owner_of(leader->x)) return;  // it writes x in place
    if (node->src[1] != leader->x || node->op != GGML_OP_MUL_MAT) continue;
    const std::optional<Unit> sibling = patterns.projection(next);
    if (!sibling || !attention_role(sibling->weight())) continue;
    std::rotate(graph.nodes + end, graph.nodes + sibling->first, graph.nodes + sibling->end);
    end += sibling->end - sibling->first;
  }
}

/// Memory is reused once the last node that names it has run, so a unit's output could land on its inputs. Its last
/// node names them, as sources that its operation never reads.
void keep_inputs(const Unit& unit, ggml_tensor* last) {
  std::ranges::copy(std::array{unit.x, unit.ids, unit.slot_weights}, std::end(last->src) - 3);
}

}  // namespace

std::vector<Unit> find_units(const ggml_cgraph& graph, const std::function<bool(const Unit&)>& accepts) {
  const Patterns patterns(graph);
  const auto will_do = [&](const Unit& unit) {
    const auto is_skipped = [](const ggml_tensor* node) { return !ggml_op_is_empty(node->op) && !is_work(node); };
    return std::ranges::none_of(nodes_of(graph).subspan(unit.first, unit.end - unit.first), is_skipped) &&
           unit.is_launchable() && accepts(unit);
  };
  std::vector<Unit> found;
  for (int next = 0; next < graph.n_nodes;) {
    const std::vector<Unit> units = patterns.at(next++);
    const auto largest = std::ranges::find_if(units.rbegin(), units.rend(), will_do);
    if (largest != units.rend()) next = found.emplace_back(*largest).end;
  }
  return found;
}

void arrange(ggml_cgraph& graph) {
  const Patterns patterns(graph);
  for (int next = 0; next < graph.n_nodes;) {
    gather_siblings(graph, next);
    const std::vector<Unit> units = patterns.at(next++);
    if (units.size() < 2) continue;
    const Unit& unit = units.back();
    // ggml puts a sum in the place of its first operand, if nothing else needs that.
    if (unit.residual != nullptr && unit.y->src[1] == unit.residual) std::swap(unit.y->src[0], unit.y->src[1]);
    keep_inputs(unit, graph.nodes[unit.end - 1]);
    next = unit.end;
  }
}

}  // namespace qj::llama
