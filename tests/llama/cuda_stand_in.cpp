// A ggml backend named "CUDA" for the emulated driver's cards. Its nodes run in a stream, as host functions that call
// ggml's CPU backend. It insists on what the real one does: its own buffers, zeros after a weight, and no capture of
// its own within another. Its float matmuls come in clusters, and without virtual memory its pool moves as it grows.
#include <cuda.h>
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

extern "C" CUresult qj_emulation_launch_cluster(CUstream stream, int blocks);

namespace {

void check(CUresult result) { GGML_ASSERT(result == CUDA_SUCCESS); }

struct Card {
  std::string name;
  CUcontext context = nullptr;
  int has_virtual_memory = 0;
  ggml_backend_device device{};
  ggml_backend_buffer_type buffer_type{};
};

struct Backend {
  Card* card;
  CUstream stream = nullptr;
  CUdeviceptr word = 0;
  std::map<const ggml_tensor*, std::string> last_seen{};
  std::size_t pool_bytes = 0;
  std::shared_ptr<void> pool = std::make_shared<char>();
};

auto& cards = *new std::deque<Card>;
auto& queued = *new std::string;  // the operations, since a test last asked
ggml_backend_t cpu = nullptr;
ggml_guid guid = {'s', 't', 'a', 'n', 'd', '-', 'i', 'n'};

Card& card_of(ggml_backend_dev_t device) { return *static_cast<Card*>(device->context); }
Backend& state_of(ggml_backend_t backend) { return *static_cast<Backend*>(backend->context); }

struct Current {
  explicit Current(const Card& card) { check(cuCtxPushCurrent(card.context)); }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() { check(cuCtxPopCurrent(nullptr)); }
};

char* at(const ggml_tensor* tensor, std::size_t offset) { return static_cast<char*>(tensor->data) + offset; }

std::size_t padding_of(const ggml_tensor* tensor) {
  constexpr std::int64_t kRowMultiple = 512;
  return ggml_is_quantized(tensor->type) ? ggml_row_size(tensor->type, -tensor->ne[0] & (kRowMultiple - 1)) : 0;
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, std::size_t bytes) {
  using Buffer = ggml_backend_buffer_t;
  const Current current(card_of(type->device));
  CUdeviceptr memory = 0;
  if (cuMemAlloc(&memory, GGML_PAD(bytes, 256)) != CUDA_SUCCESS) return nullptr;
  ggml_backend_buffer_i functions{};
  functions.free_buffer = [](Buffer buffer) {
    const Current own(card_of(buffer->buft->device));
    check(cuMemFree(reinterpret_cast<CUdeviceptr>(buffer->context)));
  };
  functions.get_base = [](Buffer buffer) { return buffer->context; };
  functions.init_tensor = [](Buffer buffer, ggml_tensor* tensor) {
    if (tensor->view_src == nullptr && buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE)
      std::memset(at(tensor, ggml_nbytes(tensor)), 0, padding_of(tensor));
    return GGML_STATUS_SUCCESS;
  };
  functions.set_tensor = [](Buffer, ggml_tensor* tensor, const void* data, std::size_t offset, std::size_t size) {
    std::memcpy(at(tensor, offset), data, size);
  };
  functions.get_tensor = [](Buffer, const ggml_tensor* tensor, void* data, std::size_t offset, std::size_t size) {
    std::memcpy(data, at(tensor, offset), size);
  };
  functions.get_tensor_n = [](Buffer, const ggml_tensor* const* tensors, void* const* data, const std::size_t* offsets,
                              const std::size_t* sizes, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) std::memcpy(data[i], at(tensors[i], offsets[i]), sizes[i]);
  };
  functions.clear = [](Buffer buffer, std::uint8_t value) { std::memset(buffer->context, value, buffer->size); };
  return ggml_backend_buffer_init(type, functions, reinterpret_cast<void*>(memory), bytes);
}

void synchronize(ggml_backend_t backend) {
  const Current current(*state_of(backend).card);
  check(cuStreamSynchronize(state_of(backend).stream));
}

/// A node and its sources as they were when it was queued. It is never freed, since a graph may replay it.
struct Work {
  ggml_tensor node;
  std::array<ggml_tensor, GGML_MAX_SRC> sources{};
  std::weak_ptr<void> pool;

  Work(const ggml_tensor& original, const Backend& backend) : node(original), pool(backend.pool) {
    for (int i = 0; i < GGML_MAX_SRC; ++i) {
      if (node.src[i] == nullptr) continue;
      sources.at(i) = *node.src[i];
      sources.at(i).buffer = nullptr;
      node.src[i] = &sources.at(i);
    }
  }

  /// On a thread, since a host function has only a fibre's stack.
  static void run(void* self) {
    GGML_ASSERT(!static_cast<Work*>(self)->pool.expired());
    ggml_tensor* node = &static_cast<Work*>(self)->node;
    ggml_cgraph graph{};
    graph.n_nodes = 1;
    graph.nodes = &node;
    std::thread([&] { GGML_ASSERT(ggml_backend_graph_compute(cpu, &graph) == GGML_STATUS_SUCCESS); }).join();
  }
};

void queue(ggml_backend_t backend, const ggml_tensor& node) {
  Backend& state = state_of(backend);
  GGML_ASSERT(node.buffer->buft == &state.card->buffer_type);
  for (const ggml_tensor* source : node.src)
    GGML_ASSERT(source == nullptr || source->buffer->buft == &state.card->buffer_type);
  const ggml_tensor* weight = node.src[0];
  if (node.op == GGML_OP_MUL_MAT && weight->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
      weight->view_src == nullptr)
    GGML_ASSERT(std::ranges::count(std::span(at(weight, ggml_nbytes(weight)), padding_of(weight)), 0) ==
                static_cast<std::ptrdiff_t>(padding_of(weight)));
  if (node.op == GGML_OP_MUL_MAT_ID && node.ne[2] > 1) synchronize(backend);
  if (node.op == GGML_OP_MUL_MAT && weight->type == GGML_TYPE_F32)
    check(qj_emulation_launch_cluster(state.stream, static_cast<int>(std::min<std::int64_t>(node.ne[1], 8))));
  if (state.card->has_virtual_memory == 0 && ggml_nbytes(&node) > state.pool_bytes) {
    synchronize(backend);
    state.pool_bytes = ggml_nbytes(&node);
    state.pool = std::make_shared<char>();
  }
  queued.append(ggml_op_name(node.op)).push_back(' ');
  check(cuLaunchHostFunc(state.stream, Work::run, new Work(node, state)));
}

ggml_status graph_compute(ggml_backend_t backend, ggml_cgraph* graph) {
  Backend& state = state_of(backend);
  const Current current(*state.card);
  const std::span nodes(graph->nodes, graph->n_nodes);
  std::string seen;
  for (const ggml_tensor* node : nodes) seen.append(reinterpret_cast<const char*>(node), sizeof(ggml_tensor));
  const bool would_capture = std::exchange(state.last_seen[nodes[0]], seen) == seen;
  CUstreamCaptureStatus status{};
  check(cuStreamIsCapturing(state.stream, &status));
  GGML_ASSERT(!would_capture || status == CU_STREAM_CAPTURE_STATUS_NONE);
  if (would_capture) queued.append("CAPTURE ");
  // The emulation puts off all that follows a copy until it is awaited, so a missing event gives a wrong result.
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) check(cuMemcpyAsync(state.word, state.word + 4, 4, state.stream));
  for (const ggml_tensor* node : nodes)
    if (!ggml_op_is_empty(node->op) && !ggml_is_empty(node) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0)
      queue(backend, *node);
  return GGML_STATUS_SUCCESS;
}

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  using Handle = ggml_backend_t;
  auto* state = new Backend{&card_of(device)};
  const Current current(*state->card);
  check(cuStreamCreate(&state->stream, CU_STREAM_NON_BLOCKING));
  check(cuMemAlloc(&state->word, 8));
  ggml_backend_i functions{};
  functions.get_name = [](Handle backend) { return state_of(backend).card->name.c_str(); };
  functions.free = [](Handle backend) {
    delete &state_of(backend);
    delete backend;
  };
  functions.set_tensor_async = [](Handle backend, ggml_tensor* to, const void* data, std::size_t offset,
                                  std::size_t size) {
    synchronize(backend);
    std::memcpy(at(to, offset), data, size);
  };
  functions.synchronize = synchronize;
  functions.graph_compute = graph_compute;
  functions.event_record = [](Handle backend, ggml_backend_event_t event) {
    const Current own(*state_of(backend).card);
    check(cuEventRecord(static_cast<CUevent>(event->context), state_of(backend).stream));
  };
  functions.event_wait = [](Handle backend, ggml_backend_event_t event) {
    const Current own(*state_of(backend).card);
    check(cuStreamWaitEvent(state_of(backend).stream, static_cast<CUevent>(event->context), 0));
  };
  return new ggml_backend{&guid, functions, device, state};
}

void add_card(ggml_backend_reg_t registry, int ordinal) {
  using Device = ggml_backend_dev_t;
  using Type = ggml_backend_buffer_type_t;
  Card& card = cards.emplace_back(Card{.name = "CUDA" + std::to_string(ordinal)});
  check(cuDevicePrimaryCtxRetain(&card.context, ordinal));
  check(
      cuDeviceGetAttribute(&card.has_virtual_memory, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, ordinal));

  card.buffer_type.device = &card.device;
  ggml_backend_buffer_type_i& type = card.buffer_type.iface;
  type.get_name = [](Type self) { return card_of(self->device).name.c_str(); };
  type.alloc_buffer = alloc_buffer;
  type.get_alignment = [](Type) { return std::size_t{128}; };
  type.get_alloc_size = [](Type, const ggml_tensor* tensor) { return ggml_nbytes(tensor) + padding_of(tensor); };

  card.device.reg = registry;
  card.device.context = &card;
  ggml_backend_device_i& device = card.device.iface;
  device.get_name = device.get_description = [](Device self) { return card_of(self).name.c_str(); };
  device.get_memory = [](Device self, std::size_t* free, std::size_t* total) {
    const Current current(card_of(self));
    check(cuMemGetInfo(free, total));
  };
  device.get_type = [](Device) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  device.get_props = [](Device self, ggml_backend_dev_props* properties) {
    properties->name = properties->description = ggml_backend_dev_name(self);
    properties->type = GGML_BACKEND_DEVICE_TYPE_GPU;
    properties->caps.mmap_support = true;
    ggml_backend_dev_memory(self, &properties->memory_free, &properties->memory_total);
  };
  device.init_backend = init_backend;
  device.get_buffer_type = [](Device self) { return &card_of(self).buffer_type; };
  device.supports_op = [](Device, const ggml_tensor*) { return true; };
  device.supports_buft = [](Device self, Type other) { return other == &card_of(self).buffer_type; };
  device.offload_op = [](Device, const ggml_tensor* node) {
    constexpr std::int64_t kLeastBatch = 32;
    return node->op != GGML_OP_GET_ROWS && node->ne[node->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= kLeastBatch;
  };
}

}  // namespace

extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg registry{};
  if (cpu != nullptr) return &registry;
  cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
  void* set_threads = ggml_backend_reg_get_proc_address(cpu->device->reg, "ggml_backend_set_n_threads");
  reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(cpu, 1);

  registry.api_version = GGML_BACKEND_API_VERSION;
  registry.iface.get_name = [](ggml_backend_reg_t) { return "CUDA"; };
  registry.iface.get_device_count = [](ggml_backend_reg_t) { return cards.size(); };
  registry.iface.get_device = [](ggml_backend_reg_t, std::size_t i) { return &cards.at(i).device; };
  registry.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) {
    static std::array<ggml_backend_feature, 2> features{ggml_backend_feature{"USE_GRAPHS", "1"}};
    const ggml_backend_get_features_t get_features = [](ggml_backend_reg_t) { return features.data(); };
    return std::strcmp(name, "ggml_backend_get_features") == 0 ? reinterpret_cast<void*>(get_features) : nullptr;
  };
  int count = 0;
  check(cuInit(0));
  check(cuDeviceGetCount(&count));
  for (int ordinal = 0; ordinal < count; ++ordinal) add_card(&registry, ordinal);
  return &registry;
}

/// The operations that have been queued since the last call, between spaces.
extern "C" [[gnu::visibility("default")]] const char* take_queued_operations() {
  static std::string taken;
  taken = std::exchange(queued, {});
  return taken.c_str();
}
