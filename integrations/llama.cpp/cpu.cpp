#include "cpu.hpp"

#include <atomic>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "adoption.hpp"
#include "kernels.hpp"
#include "program.hpp"

namespace qj::llama {
namespace {

ggml_backend_device_i stock_device;
ggml_backend_reg_i stock_registry;
Kernels<quantjit::Device>* kernels = nullptr;

/// One stage of a launch, as a node that every thread of ggml's runs. The barrier that ggml puts after each node is the
/// one that stages need.
class Stage {
 public:
  Stage(const Step& step, int stage, std::atomic<bool>& failed)
      : launch_(*step.launch), stage_(stage), failed_(failed) {
    const ggml_custom_op_params call{&run, GGML_N_TASKS_MAX, this};
    ggml_set_op_params(&node, &call, sizeof call);
    const Unit& unit = step.unit;
    const std::int64_t slots = unit.tokens() * (unit.ids != nullptr ? unit.ids->ne[0] : 1);
    if (stage == kMultiplying)
      for (const Projection& one : unit.projections()) products_ += slots * one.weight->ne[0] * one.weight->ne[1];
  }

  /// Only the experts' weighted sum has work in the last stage.
  static int count(const Unit& unit) { return unit.slot_weights != nullptr ? QJ_STAGES : QJ_STAGES - 1; }

  void rewind() { taken_.store(0, std::memory_order_relaxed); }

  ggml_tensor node = make_node(GGML_OP_CUSTOM);

 private:
  static constexpr int kMultiplying = 1;

  /// Threads take slices as they come free, so that a slow or interrupted core holds the others up for less.
  static void run(ggml_tensor* /*node*/, int thread, int threads, void* self) {
    constexpr std::int64_t kLeastProducts = 1 << 22;  // a slice of fewer would spend much of its time getting started
    constexpr std::int64_t kMostPerThread = 4;
    Stage& stage = *static_cast<Stage*>(self);
    const std::int64_t each = std::clamp<std::int64_t>(stage.products_ / threads / kLeastProducts, 1, kMostPerThread);
    const int slices = threads == 1 ? 1 : threads * static_cast<int>(each);
    for (int slice = thread; slice < slices;) {
      if (qj_matmul_slice(stage.launch_.kernel, &stage.launch_.args, stage.stage_, slice, slices) != QJ_OK &&
          !stage.failed_.exchange(true))
        tell(std::string("error: ") + qj_last_error());
      slice = slices == threads ? slices : threads + stage.taken_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  const Launch& launch_;
  int stage_;
  std::int64_t products_ = 0;
  std::atomic<int> taken_ = 0;
  std::atomic<bool>& failed_;
};

class CpuBackend final : public Adopted<CpuBackend> {
 public:
  explicit CpuBackend(ggml_backend_t stock) : Adopted(stock) {}

  /// Tests ask for ggml's plainest kernels, to compare others with.
  void use_reference(bool use) {
    is_reference_ = use;
    graphs_.clear();
  }

  /// llama.cpp lays out its graphs when it loads a model, so that is when kernels compile.
  void optimize(ggml_cgraph& graph, auto... /*more*/) {
    arrange(graph);
    if (!census_.knows(graph)) choose_units(graph);
  }

  ggml_status compute(ggml_cgraph& graph) {
    Graph& known = graphs_[graph];
    if (!known.program || known.memory != memory_.get() || !known.snapshot.is_of(graph)) translate(graph, known);
    census_.report();
    for (Stage& stage : known.stages) stage.rewind();
    const ggml_status status = compute_stock(with_nodes(graph, known.nodes));
    return failed_.exchange(false) ? GGML_STATUS_FAILED : status;
  }

 private:
  struct Graph {
    Snapshot snapshot;
    std::unique_ptr<Program> program;
    const std::byte* memory = nullptr;
    std::deque<Stage> stages;
    std::vector<ggml_tensor*> nodes;
  };

  std::vector<Unit> choose_units(const ggml_cgraph& graph) {
    const auto accepts = [&](const Unit& unit) {
      // A weight has no data while llama.cpp only estimates memory. One that is not in host memory has been repacked.
      const auto is_plain = [](const Projection& one) {
        return one.weight->data != nullptr && ggml_backend_buffer_is_host(one.weight->buffer);
      };
      return !is_reference_ && std::ranges::all_of(unit.projections(), is_plain) &&
             !kernels->has_failed(unit.problem(QJ_UNPACKED));
    };
    for (;;) {
      std::vector<Unit> units = find_units(graph, accepts);
      std::vector<quantjit::Problem> problems;
      problems.reserve(units.size());
      for (const Unit& unit : units) problems.push_back(unit.problem(QJ_UNPACKED));
      if (!kernels->prepare(problems)) continue;
      census_.add(graph, units);
      return units;
    }
  }

  void translate(const ggml_cgraph& graph, Graph& known) {
    known = {};
    known.program = std::make_unique<Program>(
        graph, choose_units(graph), [](const Unit& unit) { return (*kernels)[unit.problem(QJ_UNPACKED)].get(); },
        [&](std::size_t wanted, std::size_t /*least*/) { return reserve(wanted); });
    for (const Step& step : known.program->steps) {
      known.nodes.insert(known.nodes.end(), step.nodes.begin(), step.nodes.end());
      for (int stage = 0; step.launch && stage < Stage::count(step.unit); ++stage)
        known.nodes.push_back(&known.stages.emplace_back(step, stage, failed_).node);
    }
    known.memory = memory_.get();
    known.snapshot.take(graph);
  }

  Workspace reserve(std::size_t bytes) {
    constexpr std::size_t kCacheLine = 64;
    if (bytes > memory_bytes_) {
      memory_bytes_ = 0;
      memory_.reset(static_cast<std::byte*>(std::aligned_alloc(kCacheLine, GGML_PAD(bytes, kCacheLine))));
      if (!memory_) throw std::bad_alloc();
      memory_bytes_ = bytes;
    }
    return {memory_.get(), memory_bytes_};
  }

  bool is_reference_ = false;
  std::atomic<bool> failed_ = false;
  std::unique_ptr<std::byte, decltype(&std::free)> memory_{nullptr, &std::free};
  std::size_t memory_bytes_ = 0;
  ByGraph<Graph> graphs_;
  Census census_{"CPU"};
};

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t stock = stock_device.init_backend(device, parameters);
  return stock != nullptr ? new CpuBackend(stock) : nullptr;
}

/// llama.cpp offers each weight, in an empty buffer, to the buffer types that would repack it. Refusing ours there
/// leaves them in the mapped file, where a GPU can also fetch them for a prompt.
bool supports_op(ggml_backend_dev_t device, const ggml_tensor* node) {
  if (unit_of(node)) {
    ggml_backend_buffer_t buffer = node->src[0]->buffer;
    if (buffer->size == 0 && buffer->buft->device == device && !ggml_backend_buffer_is_host(buffer)) return false;
  }
  return stock_device.supports_op(device, node);
}

constexpr const char* kUseReference = "ggml_backend_cpu_set_use_ref";

void use_reference(ggml_backend_t backend, bool use) {
  void* stock = stock_registry.get_proc_address(backend->device->reg, kUseReference);
  reinterpret_cast<decltype(&use_reference)>(stock)(backend, use);
  if (CpuBackend* ours = CpuBackend::from(backend)) ours->use_reference(use);
}

void* get_proc_address(ggml_backend_reg_t registry, const char* name) {
  void* stock = stock_registry.get_proc_address(registry, name);
  return stock != nullptr && std::string_view(name) == kUseReference ? reinterpret_cast<void*>(&use_reference) : stock;
}

}  // namespace

void adopt_cpu(ggml_backend_dev_t device) {
  kernels = new Kernels(quantjit::Device(library(), "cpu"), "CPU");
  stock_device = device->iface;
  stock_registry = device->reg->iface;
  device->iface.init_backend = init_backend;
  device->iface.supports_op = supports_op;
  device->reg->iface.get_proc_address = get_proc_address;
}

}  // namespace qj::llama
