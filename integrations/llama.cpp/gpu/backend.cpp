#include "gpu/backend.hpp"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "adoption.hpp"
#include "gpu/buffers.hpp"
#include "gpu/host_weights.hpp"
#include "gpu/placement.hpp"
#include "program.hpp"

namespace qj::llama {
namespace {

bool is_streamed(const Step& step) { return step.launch && is_claimed(step.unit.weight()); }

/// Who captures a graph that repeats: we all of it, or ggml each run of its own nodes.
enum class Captor : std::uint8_t { kNobody, kWe, kGgml };

Captor captor_of(const Program& program) {
  constexpr std::int64_t kMostTokens = 64;  // with more, kernels outlast their launches, and graphs seldom repeat
  const auto is_slow = [](const Step& step) {
    return is_streamed(step) || (step.launch && step.unit.tokens() > kMostTokens);
  };
  // ggml may sort experts on the host, unless they are quantized and there is one token.
  const auto may_synchronize = [](const Step& step) {
    return std::ranges::any_of(step.nodes, [](const ggml_tensor* node) {
      return node->op == GGML_OP_MUL_MAT_ID && is_work(node) &&
             (node->ne[2] > 1 || !ggml_is_quantized(node->src[0]->type));
    });
  };
  if (std::ranges::any_of(program.steps, is_slow)) return Captor::kNobody;
  return std::ranges::any_of(program.steps, may_synchronize) ? Captor::kGgml : Captor::kWe;
}

/// Whether two steps are one block of experts in host memory, whose hidden values nothing else needs.
bool is_block(const ggml_cgraph& graph, const Step& up, const Step& down) {
  const ggml_tensor* hidden = up.unit.y;
  return is_streamed(up) && is_streamed(down) && std::ranges::none_of(down.nodes, is_work) &&
         down.unit.ids == up.unit.ids && down.unit.x == hidden && up.unit.slot_weights == nullptr &&
         up.unit.residual == nullptr && hidden->ne[1] > 1 && uses_of(graph, hidden) == 1 &&
         (hidden->flags & GGML_TENSOR_FLAG_OUTPUT) == 0 && !overlap(down.unit.y, up.unit.x);
}

/// With this, ggml would interleave nodes for several streams of its own, which cannot span our launches.
bool wants_concurrent_streams() {
  static const char* const setting = std::getenv("GGML_CUDA_GRAPH_OPT");
  return setting != nullptr && std::atoi(setting) == 1;
}

bool is_built_with(ggml_backend_reg_t registry, std::string_view feature) {
  void* features = ggml_backend_reg_get_proc_address(registry, "ggml_backend_get_features");
  if (features == nullptr) return false;
  for (auto* one = reinterpret_cast<ggml_backend_get_features_t>(features)(registry); one->name != nullptr; ++one)
    if (one->name == feature) return true;
  return false;
}

class GpuBackend final : public Adopted<GpuBackend> {
 public:
  /// The card is locked.
  GpuBackend(Card& card, ggml_backend_t stock) : Adopted(stock), card_(card) { guard_copies(iface); }
  GpuBackend(const GpuBackend&) = delete;
  GpuBackend& operator=(const GpuBackend&) = delete;
  /// Freeing ggml's backend waits for the whole card, which would ruin another thread's capture.
  ~GpuBackend() {
    guarded([&] {
      const Card::Lock lock(card_);
      ggml_backend_synchronize(stock());
      memory_ = {};
      stock_.reset();
      return GGML_STATUS_SUCCESS;
    });
  }

  void stop_packing() {
    may_pack_ = false;
    graphs_.clear();
  }

  /// llama.cpp lays out its graphs when it loads a model, so that is when kernels compile and weights are packed.
  void optimize(ggml_cgraph& graph, auto... more) {
    if (wants_concurrent_streams())
      warn_once("streams", "GGML_CUDA_GRAPH_OPT is ignored");
    else if (stock()->iface.graph_optimize != nullptr)
      stock()->iface.graph_optimize(stock(), &graph, more...);
    arrange(graph);
    if (census_.knows(graph)) return;
    const Card::Lock lock(card_);
    choose_units(graph);
  }

  ggml_status compute(ggml_cgraph& graph) {
    const Card::Lock lock(card_);
    Graph& known = graphs_[graph];
    const bool is_repeat = known.program && known.epoch == card_.epoch() && known.reservation == reservations_ &&
                           known.snapshot.is_of(graph);
    if (!is_repeat) translate(graph, known);
    census_.report();

    const bool is_stale = known.is_captured && pool_may_move_ && known.direct_runs != direct_runs_;
    if (is_stale) known.is_captured = false;
    if (is_repeat && !is_stale && known.captor == Captor::kWe && !known.is_captured) capture(graph, known);
    if (!known.is_captured) ++direct_runs_;
    if (known.program->steps.size() == 1) return compute_stock(graph);

    const ggml_status status = run(graph, known);
    join_theirs();  // so that ggml's copies, events and waits cover our work, even if that stopped short
    return status;
  }

 private:
  struct Graph {
    Snapshot snapshot;
    std::unique_ptr<Program> program;
    std::uint64_t epoch = 0, reservation = 0, direct_runs = 0;
    Captor captor = Captor::kNobody;
    bool is_captured = false;
    cuda::Graph captured;
  };

  std::vector<Unit> choose_units(const ggml_cgraph& graph) {
    std::vector<Unit> units = place(card_, stock(), graph, may_pack_);
    census_.add(graph, units);
    return units;
  }

  void translate(const ggml_cgraph& graph, Graph& known) {
    known.program.reset();
    const std::vector<Unit> units = choose_units(graph);
    const bool needs_all = std::ranges::any_of(units, is_claimed, &Unit::weight);
    known.program = std::make_unique<Program>(
        graph, units, [&](const Unit& unit) { return kernel_of(card_, unit); },
        [&](std::size_t wanted, std::size_t least) { return reserve(wanted, needs_all ? wanted : least); });
    known.epoch = card_.epoch();
    known.reservation = reservations_;
    known.captor = may_capture_ && !units.empty() ? captor_of(*known.program) : Captor::kGgml;
    known.is_captured = false;
    known.snapshot.take(graph);  // after packing, so that a new weight in an old one's place does not match
  }

  /// Weights on the card do with less workspace than they want, and ggml aborts if its own pool cannot grow. So half
  /// of what is free stays free.
  Workspace reserve(std::size_t wanted, std::size_t least) {
    if (wanted > most_wanted_ || least > memory_.size()) {
      ggml_backend_synchronize(stock());
      ++reservations_;
      memory_ = {};
      most_wanted_ = 0;
      memory_ = card_.device.alloc(std::max(least, std::min<std::size_t>(wanted, card_.device.free_bytes() / 2)));
      most_wanted_ = wanted;
    }
    return {memory_.data(), memory_.size()};
  }

  void capture(const ggml_cgraph& graph, Graph& known) {
    ggml_status status = GGML_STATUS_FAILED;
    join_ours();
    const bool can_replay = known.captured.capture(stream_, [&] {
      status = run(graph, known);
      join_ours();
    });
    known.is_captured = can_replay && status == GGML_STATUS_SUCCESS;
    if (!known.is_captured) known.captor = Captor::kGgml;
    known.direct_runs = direct_runs_;
  }

  ggml_status run(const ggml_cgraph& graph, const Graph& known) {
    return guarded([&] {
      if (known.is_captured) {
        join_ours();
        known.captured.launch(stream_);
      } else {
        queue(graph, known);
      }
      return GGML_STATUS_SUCCESS;
    });
  }

  void queue(const ggml_cgraph& graph, const Graph& known) {
    const std::deque<Step>& steps = known.program->steps;
    for (auto step = steps.begin(); step != steps.end(); ++step) {
      queue_theirs(graph, step->nodes, known.captor != Captor::kGgml);
      if (!step->launch) break;
      join_ours();
      const Launch& launch = *step->launch;
      if (!is_streamed(*step)) {
        quantjit::check(qj_matmul(launch.kernel, &launch.args, stream_.get()));
      } else if (is_block(graph, *step, step[1])) {
        const Launch& down = *(++step)->launch;
        quantjit::check(
            qj_host_experts_block(launch.kernel, &launch.args, down.kernel, &down.args, stream_.get(), nullptr));
      } else {
        quantjit::check(qj_host_experts_matmul(launch.kernel, &launch.args, stream_.get(), nullptr));
      }
    }
  }

  /// Each run ends in a node that does nothing, since ggml's fusion of a router looks past the last node that it
  /// matches without checking that there is one. ggml captures any graph that it sees twice, unless that node has
  /// changed.
  void queue_theirs(const ggml_cgraph& graph, std::span<ggml_tensor* const> nodes, bool forbid_capture) {
    if (std::ranges::none_of(nodes, is_work)) return;
    ggml_set_op_params_i32(&nonce_, 0, forbid_capture ? static_cast<std::int32_t>(++nonces_) : 0);
    run_.assign(nodes.begin(), nodes.end());
    run_.push_back(&nonce_);
    join_theirs();
    if (compute_stock(with_nodes(graph, run_)) != GGML_STATUS_SUCCESS)
      throw std::runtime_error("ggml's kernels failed");
  }

  // ggml keeps its stream to itself, so we have our own, and the two take turns.
  void join_ours() {
    if (std::exchange(is_our_turn_, true)) return;
    ggml_backend_event_record(&ggml_event_, stock());
    cuda::wait(stream_, event_);
  }

  void join_theirs() {
    if (!std::exchange(is_our_turn_, false)) return;
    cuda::record(event_, stream_);
    ggml_backend_event_wait(stock(), &ggml_event_);
  }

  Card& card_;
  bool may_pack_ = true;
  /// Some of ggml's kernels can be captured only if it was built to capture its own.
  bool may_capture_ = is_built_with(device->reg, "USE_GRAPHS") && std::getenv("GGML_CUDA_DISABLE_GRAPHS") == nullptr;
  /// Without virtual memory, a run that fills the card makes ggml free its pool, which our captures may be using.
  bool pool_may_move_ = !card_.has_virtual_memory || is_built_with(device->reg, "NO_VMM");
  std::uint64_t direct_runs_ = 0;
  cuda::Stream stream_ = cuda::make_stream();
  cuda::Event event_ = cuda::make_event();
  ggml_backend_event ggml_event_{device, event_.get()};
  bool is_our_turn_ = false;
  ggml_tensor nonce_ = make_node(GGML_OP_NONE);
  std::uint32_t nonces_ = 0;
  std::vector<ggml_tensor*> run_;
  quantjit::Buffer memory_;
  std::size_t most_wanted_ = 0;
  std::uint64_t reservations_ = 0;
  ByGraph<Graph> graphs_;
  Census census_{card_.name};
};

}  // namespace

ggml_backend_t adopt_gpu_backend(Card& card, ggml_backend_t stock) {
  const Card::Lock lock(card);
  return new GpuBackend(card, stock);
}

void stop_packing(ggml_backend_t backend) {
  if (GpuBackend* ours = GpuBackend::from(backend)) ours->stop_packing();
}

}  // namespace qj::llama
