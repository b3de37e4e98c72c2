#include "runtime/cuda/gpu.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>
#include <utility>

#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::cuda {
namespace {

int attribute(CUdevice device, CUdevice_attribute which) { return driver().device_attribute.get<int>(which, device); }

std::pair<int, int> capability(CUdevice device) {
  return {attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
          attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)};
}

const Architecture& choose_architecture(CUdevice device, const DeviceInfo& info, const std::string& setting) {
  const auto [major, minor] = capability(device);
  const std::string card = fmt::format("{} ({}, compute capability {}.{})", info.name, info.model, major, minor);
  if (const Architecture* asked = find_architecture(setting)) {
    const bool runs =
        asked->major == major && (asked->name.ends_with('a') ? asked->minor == minor : asked->minor <= minor);
    if (!runs) throw Error(QJ_UNSUPPORTED, fmt::format("{} cannot run code for {} (QUANTJIT_TARGET)", card, setting));
    return *asked;
  }
  if (const Architecture* own = find_architecture(major, minor)) return *own;
  throw Error(QJ_UNSUPPORTED, fmt::format("there are no kernels for {}, only for {} and the CPU", card,
                                          fmt::join(target_names(), ", ")));
}

/// Setting an attribute also loads the function, which the driver would otherwise do at its first launch.
void configure(CUfunction function, const Program& program) {
  driver().set_function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, program.shared_bytes);
  // Two kernels share a multiprocessor only if they divide its memory between L1 and shared in the same way.
  driver().set_function_attribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                  CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
}

}  // namespace

GpuFacts describe_gpu(CUdevice device) {
  std::array<char, 256> model{};
  driver().device_name(model.data(), model.size() - 1, device);
  const auto [major, minor] = capability(device);
  const Architecture* architecture = find_architecture(major, minor);
  return {.info = {.name = fmt::format("cuda:{}", device),
                   .model = model.data(),
                   .target = std::string(architecture != nullptr ? architecture->name : ""),
                   .is_gpu = true,
                   .processors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                   .cache_bytes = static_cast<std::uint64_t>(attribute(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)),
                   .memory_bytes = driver().device_memory.get<std::size_t>(device)},
          .capability = fmt::format("{}.{}", major, minor)};
}

Gpu::Gpu(std::shared_ptr<Library> library, CUdevice device, CUcontext context)
    : library_(std::move(library)),
      device_(device),
      info_(describe_gpu(device).info),
      architecture_(choose_architecture(device, info_, library_->settings().target)),
      compiler_(*library_, architecture_, driver_version()),
      context_(context),
      holds_primary_context_(context == nullptr) {
  info_.target = architecture_.name;
  const BesideCapture beside_capture;
  if (holds_primary_context_) driver().retain_primary_context(&context_, device);
}

Gpu::~Gpu() {
  const BesideCapture beside_capture;
  binaries_.clear();
  if (holds_primary_context_) driver().release_primary_context.attempt(device_);
}

std::vector<Function> Gpu::load(std::span<const Program> programs) const {
  std::vector<Function> functions;
  std::vector<std::size_t> missing;
  std::vector<Recipe> recipes;
  for (const Program& program : programs) {
    const std::scoped_lock lock(mutex_);
    const auto found = functions_.find(digest(program.source));
    if (found == functions_.end()) {
      missing.push_back(functions.size());
      recipes.push_back(compiler_.recipe(program));
    }
    functions.push_back({found == functions_.end() ? nullptr : found->second, program.threads, program.shared_bytes});
  }
  if (missing.empty()) return functions;

  const ContextScope scope = enter();
  const BesideCapture beside_capture;
  const std::vector<std::string> binaries =
      library_->build(recipes, [this](const std::string& binary) { return can_load(binary); });
  for (std::size_t i = 0; i < missing.size(); ++i) {
    const Program& program = programs[missing[i]];
    auto* const handle = driver().module_function.get<CUfunction>(load_binary(binaries[i]), program.name.c_str());
    const std::scoped_lock lock(mutex_);
    const std::string key = digest(program.source);
    if (!functions_.contains(key)) {
      configure(handle, program);
      functions_.emplace(key, handle);
    }
    functions[missing[i]].handle = functions_.at(key);
  }
  return functions;
}

CUmodule Gpu::load_binary(const std::string& binary) const {
  const std::scoped_lock lock(mutex_);
  Owned<CUlibrary>& library = binaries_[digest(binary)];
  if (!library)
    library.reset(driver().load_library.get<CUlibrary>(binary.data(), nullptr, nullptr, 0U, nullptr, nullptr, 0U));
  return driver().library_module.get<CUmodule>(library.get());
}

bool Gpu::can_load(const std::string& binary) const try {
  return load_binary(binary) != nullptr;
} catch (const Error& error) {
  if (error.status() == QJ_OUT_OF_MEMORY) throw;
  library_->log().debug(fmt::format("passing over a cached kernel: {}", error.what()));
  return false;
}

void launch(const Function& function, int blocks, const void* argument, CUstream stream, bool overlap) {
  CUlaunchAttribute overlapping{};
  overlapping.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlapping.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(function.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(function.shared_bytes),
                              .hStream = stream,
                              .attrs = &overlapping,
                              .numAttrs = overlap ? 1U : 0U};
  void* parameter = const_cast<void*>(argument);
  driver().launch(&config, function.handle, &parameter, nullptr);
}

gpu::TensorMap encode_map(const void* halves, std::int64_t columns, std::int64_t rows, std::int64_t row_stride,
                          int box_rows) {
  constexpr cuuint32_t kBoxColumns = gpu::kChunkK;  // one span of the swizzle
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = row_stride * sizeof(gpu::Half);
  const cuuint32_t box[] = {kBoxColumns, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  driver().encode_tensor_map(&map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, const_cast<void*>(halves), extents, &row_bytes,
                             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<gpu::TensorMap>(map);
}

}  // namespace qj::cuda
