// The C++20 face of quantjit.h: handles that own what they hold, and exceptions in place of status codes.
// Each call means what its C function means. The `size` field of every struct is filled in here.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace quantjit {

class Error : public std::runtime_error {
 public:
  Error(qj_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] qj_status status() const { return status_; }

 private:
  qj_status status_;
};

// Throws the calling thread's latest failure, unless `status` is QJ_OK.
inline void check(qj_status status) {
  if (status != QJ_OK) throw Error(status, qj_last_error());
}

}  // namespace quantjit

inline bool operator==(const qj_sibling& a, const qj_sibling& b) { return a.format == b.format && a.n == b.n; }

namespace quantjit {

// These mirror the C structs, with defaults, so that a designated initializer need name only the fields in use.
struct Problem {
  qj_operation operation = QJ_MATMUL;
  qj_format format = 0;
  int64_t k = 0, n = 0;
  qj_layout layout = QJ_UNPACKED;
  qj_type input = QJ_F32;
  qj_type output = QJ_F32;
  std::string plan{};
  qj_activation activation = QJ_NOT_GATED;
  qj_gated_weights gated_weights = QJ_TWO_WEIGHTS;
  qj_format up_format = 0;
  int32_t experts = 0, top_k = 0;
  bool combine = false;
  qj_scale_layout weight_scales = QJ_SCALES_LINEAR, input_scales = QJ_SCALES_LINEAR, output_scales = QJ_SCALES_LINEAR;
  std::vector<qj_sibling> siblings{};

  bool operator==(const Problem&) const = default;
};

struct MatmulArgs {
  const void* weights = nullptr;
  const void* x = nullptr;
  void* y = nullptr;
  int64_t tokens = 0;
  int64_t x_stride = 0, y_stride = 0;
  const float* bias = nullptr;
  float beta = 0;
  uint32_t flags = 0;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  int32_t max_blocks = 0;
  const float* multiplier = nullptr;
  const void* up_weights = nullptr;
  const float* up_bias = nullptr;
  const float* up_multiplier = nullptr;
  const qj_clamp* clamp = nullptr;
  const int32_t* ids = nullptr;
  const float* slot_weights = nullptr;
  const void* weight_scales = nullptr;
  const void* up_scales = nullptr;
  const void* x_scales = nullptr;
  void* y_scales = nullptr;
  const qj_sibling_args* siblings = nullptr;
};

struct DequantizeArgs {
  const void* weights = nullptr;
  void* y = nullptr;
  int64_t y_stride = 0;
  const int32_t* rows = nullptr;
  int64_t row_count = 0;
  const float* multiplier = nullptr;
  const void* weight_scales = nullptr;
};

struct QuantizeArgs {
  const void* x = nullptr;
  void* y = nullptr;
  void* y_scales = nullptr;
  int64_t tokens = 0;
  int64_t x_stride = 0, y_stride = 0;
};

namespace detail {

inline qj_problem to_c(const Problem& p) {
  const char* plan = p.plan.empty() ? nullptr : p.plan.c_str();
  return {sizeof(qj_problem),
          p.operation,
          p.format,
          p.k,
          p.n,
          p.layout,
          p.input,
          p.output,
          plan,
          p.activation,
          p.gated_weights,
          p.up_format,
          p.experts,
          p.top_k,
          p.combine ? 1 : 0,
          p.weight_scales,
          p.input_scales,
          p.output_scales,
          static_cast<int32_t>(p.siblings.size()),
          p.siblings.data()};
}

inline std::vector<qj_problem> to_c(std::span<const Problem> problems) {
  std::vector<qj_problem> converted;
  converted.reserve(problems.size());
  for (const Problem& problem : problems) converted.push_back(to_c(problem));
  return converted;
}

inline qj_matmul_args to_c(const MatmulArgs& a) {
  return {sizeof(qj_matmul_args),
          a.weights,
          a.x,
          a.y,
          a.tokens,
          a.x_stride,
          a.y_stride,
          a.bias,
          a.beta,
          a.flags,
          a.workspace,
          a.workspace_bytes,
          a.max_blocks,
          a.multiplier,
          a.up_weights,
          a.up_bias,
          a.up_multiplier,
          a.clamp,
          a.ids,
          a.slot_weights,
          a.weight_scales,
          a.up_scales,
          a.x_scales,
          a.y_scales,
          a.siblings};
}

inline void append_text(void* text, const char* data, size_t bytes) {
  static_cast<std::string*>(text)->append(data, bytes);
}

inline void append_line(void* lines, const char* data, size_t bytes) {
  static_cast<std::vector<std::string>*>(lines)->emplace_back(data, bytes);
}

}  // namespace detail

// ---- Weight formats

inline std::vector<qj_format_info> formats() {
  std::vector<qj_format_info> all;
  while (const qj_format_info* info = qj_format_at(all.size())) all.push_back(*info);
  return all;
}

inline const qj_format_info& format_by_id(qj_format id) {
  if (const qj_format_info* info = qj_format_by_id(id)) return *info;
  throw Error(QJ_UNSUPPORTED, "no weight format has the id " + std::to_string(id));
}

inline const qj_format_info& format_by_name(const std::string& name) {
  if (const qj_format_info* info = qj_format_by_name(name.c_str())) return *info;
  throw Error(QJ_UNSUPPORTED, "no weight format is named '" + name + "'");
}

// The size of `count` weights as GGUF bytes.
inline size_t weight_bytes(qj_format format, int64_t count) {
  const qj_format_info& info = format_by_id(format);
  return static_cast<size_t>(count / info.block_weights) * static_cast<size_t>(info.block_bytes);
}

inline size_t scale_bytes(qj_scale_layout layout, int64_t rows, int64_t width) {
  size_t bytes = 0;
  check(qj_scale_bytes(layout, rows, width, &bytes));
  return bytes;
}

inline std::vector<float> reference_decode(qj_format format, const void* blocks, int64_t count) {
  std::vector<float> values(static_cast<size_t>(count));
  check(qj_reference_decode(format, blocks, count, values.data()));
  return values;
}

inline std::vector<std::byte> sample_weights(qj_format format, uint64_t seed, int64_t count) {
  std::vector<std::byte> blocks(weight_bytes(format, count));
  check(qj_sample_weights(format, seed, count, blocks.data()));
  return blocks;
}

// ---- Handles. They may be destroyed in any order. A copy of a Library, Device or Kernel shares its handle.

class Library {
 public:
  // Pairs such as {"QUANTJIT_CACHE_DIR", path}, which override the environment.
  using Settings = std::vector<std::pair<std::string, std::string>>;

  Library() : Library(Settings{}) {}
  Library(std::initializer_list<Settings::value_type> settings) : Library(Settings(settings)) {}

  // `options` supplies the callbacks; its own settings are replaced by `settings`.
  explicit Library(const Settings& settings, qj_library_options options = {}) {
    std::vector<qj_setting> list;
    list.reserve(settings.size());
    for (const auto& [name, value] : settings) list.push_back({name.c_str(), value.c_str()});
    options.size = sizeof options;
    options.settings = list.data();
    options.setting_count = list.size();
    qj_library* library = nullptr;
    check(qj_library_create(&options, &library));
    handle_.reset(library, qj_library_destroy);
  }

  [[nodiscard]] qj_library* get() const { return handle_.get(); }

  [[nodiscard]] std::string describe() const {
    std::string json;
    check(qj_library_describe(get(), detail::append_text, &json));
    return json;
  }

  [[nodiscard]] int32_t gpu_count() const {
    int32_t count = 0;
    check(qj_gpu_count(get(), &count));
    return count;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): filling the cache is the point, and the report is optional.
  qj_prewarm_report prewarm(const std::string& target, std::span<const Problem> problems,
                            bool check_only = false) const {
    const std::vector<qj_problem> list = detail::to_c(problems);
    qj_prewarm_report report{sizeof report, 0, 0, 0};
    check(qj_prewarm(get(), target.c_str(), list.data(), list.size(), check_only ? 1 : 0, &report));
    return report;
  }

  [[nodiscard]] std::vector<std::string> plans(const std::string& target, const Problem& problem,
                                               int64_t tokens) const {
    const qj_problem converted = detail::to_c(problem);
    std::vector<std::string> lines;
    check(qj_target_plans(get(), target.c_str(), &converted, tokens, detail::append_line, &lines));
    return lines;
  }

  struct Fusion {
    bool fuses = false;
    std::string reason{};  // why not
  };

  [[nodiscard]] Fusion will_fuse(const std::string& target, const Problem& problem) const {
    const qj_problem converted = detail::to_c(problem);
    int32_t fuses = 0;
    std::string reason;
    check(qj_will_fuse(get(), target.c_str(), &converted, &fuses, detail::append_text, &reason));
    return {fuses != 0, std::move(reason)};
  }

  [[nodiscard]] std::string emit(const std::string& target, const Problem& problem, int64_t tokens,
                                 qj_code_form form) const {
    const qj_problem converted = detail::to_c(problem);
    std::string code;
    check(qj_emit(get(), target.c_str(), &converted, tokens, form, detail::append_text, &code));
    return code;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): as for prewarm.
  std::string manage_cache(qj_cache_action action, const std::string& archive = {}, int64_t keep_bytes = -1) const {
    const qj_cache_request request{sizeof request, action, archive.empty() ? nullptr : archive.c_str(), keep_bytes};
    std::string json;
    check(qj_cache_manage(get(), &request, detail::append_text, &json));
    return json;
  }

 private:
  std::shared_ptr<qj_library> handle_;
};

class Kernel {
 public:
  Kernel() = default;
  explicit Kernel(qj_kernel* owned) : handle_(owned, qj_kernel_destroy) {}

  [[nodiscard]] qj_kernel* get() const { return handle_.get(); }

  [[nodiscard]] size_t packed_bytes() const {
    size_t bytes = 0;
    check(qj_packed_bytes(get(), &bytes));
    return bytes;
  }

  [[nodiscard]] size_t workspace_bytes(int64_t max_tokens) const {
    size_t bytes = 0;
    check(qj_workspace_bytes(get(), max_tokens, &bytes));
    return bytes;
  }

  [[nodiscard]] std::string plan(int64_t tokens) const {
    const char* line = nullptr;
    check(qj_kernel_plan(get(), tokens, &line));
    return line;
  }

  void matmul(const MatmulArgs& args, qj_stream stream = nullptr) const {
    const qj_matmul_args converted = detail::to_c(args);
    check(qj_matmul(get(), &converted, stream));
  }

  void matmul_slice(const MatmulArgs& args, int32_t stage, int32_t slice, int32_t slices) const {
    const qj_matmul_args converted = detail::to_c(args);
    check(qj_matmul_slice(get(), &converted, stage, slice, slices));
  }

  void pack(const void* unpacked, void* packed, qj_stream stream = nullptr) const {
    pack_with_scales(unpacked, nullptr, packed, stream);
  }

  void pack_with_scales(const void* unpacked, const void* scales, void* packed, qj_stream stream = nullptr) const {
    check(qj_pack(get(), unpacked, scales, packed, stream));
  }

  void unpack(const void* packed, void* unpacked, qj_stream stream = nullptr) const {
    unpack_with_scales(packed, unpacked, nullptr, stream);
  }

  void unpack_with_scales(const void* packed, void* unpacked, void* scales, qj_stream stream = nullptr) const {
    check(qj_unpack(get(), packed, unpacked, scales, stream));
  }

  void dequantize(const DequantizeArgs& args, qj_stream stream = nullptr) const {
    const qj_dequantize_args converted{sizeof converted, args.weights,   args.y,          args.y_stride,
                                       args.rows,        args.row_count, args.multiplier, args.weight_scales};
    check(qj_dequantize(get(), &converted, stream));
  }

  void quantize(const QuantizeArgs& args, qj_stream stream = nullptr) const {
    const qj_quantize_args converted{sizeof converted, args.x,        args.y,       args.y_scales,
                                     args.tokens,      args.x_stride, args.y_stride};
    check(qj_quantize(get(), &converted, stream));
  }

 private:
  std::shared_ptr<qj_kernel> handle_;
};

// Device memory. It keeps its device open.
class Buffer {
 public:
  Buffer() = default;

  Buffer(const std::shared_ptr<qj_device>& device, size_t bytes) : memory_(nullptr, Free{device}), bytes_(bytes) {
    void* memory = nullptr;
    if (bytes > 0) check(qj_alloc(device.get(), bytes, &memory));
    memory_.reset(static_cast<std::byte*>(memory));
  }

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] size_t size() const { return memory_ ? bytes_ : 0; }

  // `from` and `to` may be in host or device memory. Both calls wait for the NULL stream, then for the copy.
  void write(const void* from, size_t bytes, size_t offset = 0) const {
    if (bytes > 0) check(qj_copy(device(), range(offset, bytes), from, bytes));
  }

  void read(void* to, size_t bytes, size_t offset = 0) const {
    if (bytes > 0) check(qj_copy(device(), to, range(offset, bytes), bytes));
  }

  template <class T = std::byte>
  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> values(size() / sizeof(T));
    read(values.data(), values.size() * sizeof(T));
    return values;
  }

 private:
  struct Free {
    std::shared_ptr<qj_device> device;
    void operator()(std::byte* memory) const { qj_free(device.get(), memory); }
  };

  [[nodiscard]] qj_device* device() const { return memory_.get_deleter().device.get(); }

  [[nodiscard]] std::byte* range(size_t offset, size_t bytes) const {
    if (offset > size() || bytes > size() - offset) throw Error(QJ_INVALID_ARGUMENT, "the copy overruns its buffer");
    return data() + offset;
  }

  std::unique_ptr<std::byte, Free> memory_;
  size_t bytes_ = 0;
};

class Device {
 public:
  // `name` is "cpu", "cuda:N", or empty for the first GPU that has kernels, or else the CPU.
  explicit Device(const Library& library, const std::string& name = {}) {
    qj_device* device = nullptr;
    check(qj_device_open(library.get(), name.empty() ? nullptr : name.c_str(), &device));
    handle_.reset(device, qj_device_close);
  }

  static Device from_context(const Library& library, void* context) {
    qj_device* device = nullptr;
    check(qj_device_open_context(library.get(), context, &device));
    return Device(device);
  }

  [[nodiscard]] qj_device* get() const { return handle_.get(); }

  [[nodiscard]] qj_device_info info() const {
    qj_device_info described{};
    described.size = sizeof described;
    check(qj_device_describe(get(), &described));
    return described;
  }

  [[nodiscard]] std::vector<Kernel> prepare(std::span<const Problem> problems) const {
    const std::vector<qj_problem> list = detail::to_c(problems);
    std::vector<qj_kernel*> handles(list.size());
    check(qj_prepare(get(), list.data(), list.size(), handles.data()));
    return {handles.begin(), handles.end()};
  }

  [[nodiscard]] Kernel prepare(const Problem& problem) const { return prepare(std::span(&problem, 1)).front(); }

  [[nodiscard]] std::vector<std::string> plans(const Problem& problem, int64_t tokens) const {
    const qj_problem converted = detail::to_c(problem);
    std::vector<std::string> lines;
    check(qj_plans(get(), &converted, tokens, detail::append_line, &lines));
    return lines;
  }

  struct Footprint {
    size_t packed_bytes = 0;
    size_t workspace_bytes = 0;
  };

  [[nodiscard]] Footprint footprint(const Problem& problem, int64_t max_tokens) const {
    const qj_problem converted = detail::to_c(problem);
    Footprint sizes;
    check(qj_footprint(get(), &converted, max_tokens, &sizes.packed_bytes, &sizes.workspace_bytes));
    return sizes;
  }

  [[nodiscard]] uint64_t free_bytes() const {
    uint64_t bytes = 0;
    check(qj_free_bytes(get(), &bytes));
    return bytes;
  }

  [[nodiscard]] Buffer alloc(size_t bytes) const { return {handle_, bytes}; }

  // A new buffer with a copy of a vector, a span or any other contiguous range.
  template <class Range>
  [[nodiscard]] Buffer upload(const Range& values) const {
    const auto bytes = std::as_bytes(std::span(values));
    Buffer buffer = alloc(bytes.size());
    buffer.write(bytes.data(), bytes.size());
    return buffer;
  }

  void copy(void* to, const void* from, size_t bytes) const { check(qj_copy(get(), to, from, bytes)); }

  void sweep(const void* memory, size_t bytes, qj_stream stream = nullptr) const {
    check(qj_sweep(get(), memory, bytes, stream));
  }

  // The median seconds of the launches that `work(stream)` queues. What it throws is thrown from here.
  template <class Work>
  [[nodiscard]] double time(Work work) const {
    struct Call {
      Work& work;
      std::exception_ptr thrown;
    } call{work, nullptr};
    const auto run = [](void* user, qj_stream stream) {
      Call& self = *static_cast<Call*>(user);
      try {
        self.work(stream);
        return QJ_OK;
      } catch (...) {
        self.thrown = std::current_exception();
        return QJ_INTERNAL_ERROR;
      }
    };
    double seconds = 0;
    const qj_status status = qj_time(get(), run, &call, &seconds);
    if (call.thrown) std::rethrow_exception(call.thrown);
    check(status);
    return seconds;
  }

 private:
  explicit Device(qj_device* owned) : handle_(owned, qj_device_close) {}

  std::shared_ptr<qj_device> handle_;
};

}  // namespace quantjit
