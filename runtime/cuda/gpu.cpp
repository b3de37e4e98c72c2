#include "runtime/cuda/gpu.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <utility>

#include "runtime/error.hpp"
#include "runtime/library.hpp"
#include "runtime/parallel.hpp"

namespace qj::cuda {
namespace {

constexpr int kFirstWithCarveout = 7;  // before Volta, L1 and shared memory are apart

int attribute(CUdevice device, CUdevice_attribute which) { return driver().device_attribute.get<int>(which, device); }

/// The driver does not say how much it wanted, which is about the code's size.
std::string need_of(const std::string& binary) { return "a kernel needs about " + mebibytes(binary.size()); }

std::string model_of(CUdevice device) {
  std::array<char, 256> model{};
  driver().device_name(model.data(), model.size() - 1, device);
  return model.data();
}

}  // namespace

Hardware query_hardware(CUdevice device) {
  return {.name = fmt::format("cuda:{}", device),
          .model = model_of(device),
          .major = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
          .minor = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          // Cards before Volta have nothing to opt in to.
          .shared_bytes = std::max(attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK),
                                   attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN))};
}

DeviceInfo query_info(CUdevice device) {
  return {.name = fmt::format("cuda:{}", device),
          .model = model_of(device),
          .target = {},
          .is_gpu = true,
          .processors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .cache_bytes = static_cast<std::uint64_t>(attribute(device, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)),
          .memory_bytes = driver().device_memory.get<std::size_t>(device)};
}

Gpu::Gpu(std::shared_ptr<Library> library, CUdevice device, CUcontext context)
    : library_(std::move(library)),
      device_(device),
      info_(query_info(device)),
      hardware_(query_hardware(device)),
      choice_(choose_target(library_->settings(), hardware_, driver_version())),
      compiler_(*library_, choice_.code, driver_version()),
      context_(context),
      holds_primary_context_(context == nullptr) {
  info_.target = choice_.code.name();
  info_.card_class = choice_.card->name;
  if (!choice_.warning.empty()) library_->log().warn_once(choice_.warning);
  const BesideCapture beside_capture;
  if (holds_primary_context_)
    driver().retain_primary_context.needing(device, "a CUDA context needs a few hundred MiB", &context_, device);
}

Gpu::~Gpu() {
  const BesideCapture beside_capture;
  binaries_.clear();
  if (holds_primary_context_) driver().release_primary_context.attempt(device_);
}

std::vector<Function> Gpu::load(std::span<const Program> programs) const {
  std::vector<std::string> keys;
  std::set<std::string> seen;
  std::vector<std::size_t> missing;  // the index of each recipe's program
  std::vector<Recipe> recipes;
  for (std::size_t i = 0; i < programs.size(); ++i) {
    const std::string& key = keys.emplace_back(digest(programs[i].source));
    if (const std::scoped_lock lock(mutex_); functions_.contains(key) || !seen.insert(key).second) continue;
    missing.push_back(i);
    recipes.push_back(compiler_.recipe(programs[i]));
  }

  const std::vector<std::string> binaries = build(recipes);
  // The driver takes as long over PTX as NVRTC does, and next to no time over a cubin.
  for_each_in_parallel(missing.size(), choice_.code.is_ptx ? library_->settings().threads : 1, [&](std::size_t i) {
    auto* const handle = load_function(programs[missing[i]], binaries[i]);
    const std::scoped_lock lock(mutex_);
    functions_.emplace(keys[missing[i]], handle);
  });

  const std::scoped_lock lock(mutex_);
  std::vector<Function> functions;
  functions.reserve(programs.size());
  for (std::size_t i = 0; i < programs.size(); ++i)
    functions.push_back({.handle = functions_.at(keys[i]),
                         .threads = programs[i].threads,
                         .shared_bytes = programs[i].shared_bytes,
                         .awaits_previous = architecture().has().overlapped_launches});
  return functions;
}

std::vector<std::string> Gpu::build(std::span<const Recipe> recipes) const {
  std::string refusal;
  const auto can_load = [&](const std::string& binary) {
    try {
      const ContextScope scope = enter();
      const BesideCapture beside_capture;
      return load_binary(binary) != nullptr;
    } catch (const Error& error) {
      if (error.status() == QJ_OUT_OF_MEMORY) throw;
      library_->log().debug(fmt::format("passing over a cached kernel: {}", error.what()));
      const std::scoped_lock lock(mutex_);
      refusal = error.what();
      return false;
    }
  };
  try {
    return library_->build(recipes, can_load);
  } catch (const Error& error) {
    if (error.status() != QJ_NOT_CACHED || refusal.empty()) throw;
    throw Error(QJ_NOT_CACHED, fmt::format("{}. The driver, of CUDA {}, refuses code that the cache has: {}",
                                           error.what(), version_text(driver_version()), refusal));
  }
}

/// The lock is not held while the driver compiles.
CUmodule Gpu::load_binary(const std::string& binary) const {
  const std::string key = digest(binary);
  std::unique_lock lock(mutex_);
  if (!binaries_.contains(key)) {
    lock.unlock();
    CUlibrary loaded = nullptr;
    driver().load_library.needing(device_, need_of(binary), &loaded, binary.c_str(), nullptr, nullptr, 0, nullptr,
                                  nullptr, 0);
    lock.lock();
    binaries_.emplace(key, Owned<CUlibrary>(loaded));
  }
  auto* const library = binaries_.at(key).get();
  lock.unlock();
  CUmodule module = nullptr;
  driver().library_module.needing(device_, need_of(binary), &module, library);
  return module;
}

CUfunction Gpu::load_function(const Program& program, const std::string& binary) const {
  const ContextScope scope = enter();
  const BesideCapture beside_capture;
  CUfunction function = nullptr;
  driver().module_function.needing(device_, need_of(binary), &function, load_binary(binary), program.name.c_str());
  // Setting an attribute also loads the function, which the driver would otherwise do at its first launch.
  driver().set_function_attribute.needing(device_, need_of(binary), function,
                                          CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, program.shared_bytes);
  // Two kernels share a multiprocessor only if they divide its memory between L1 and shared in the same way.
  if (hardware_.major >= kFirstWithCarveout)
    driver().set_function_attribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  return function;
}

void launch(const Function& function, int blocks, const void* argument, CUstream stream, bool overlap, bool paired) {
  std::array<CUlaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (overlap && function.awaits_previous) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (paired) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {2, 1, 1};
  }
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(function.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(function.shared_bytes),
                              .hStream = stream,
                              .attrs = attributes.data(),
                              .numAttrs = count};
  void* parameter = const_cast<void*>(argument);
  driver().launch(&config, function.handle, &parameter, nullptr);
}

gpu::TensorMap encode_map(const Boxes& matrix) {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(matrix.columns), static_cast<cuuint64_t>(matrix.rows)};
  const auto row_bytes = static_cast<cuuint64_t>(matrix.row_bytes);
  const cuuint32_t box[] = {static_cast<cuuint32_t>(matrix.box_columns), static_cast<cuuint32_t>(matrix.box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  driver().encode_tensor_map(&map, matrix.type, 2, const_cast<void*>(matrix.first), extents, &row_bytes, box, steps,
                             CU_TENSOR_MAP_INTERLEAVE_NONE, matrix.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<gpu::TensorMap>(map);
}

gpu::TensorMap encode_map(const void* halves, std::int64_t columns, std::int64_t rows, std::int64_t row_stride,
                          int box_rows) {
  return encode_map({.type = CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                     .first = halves,
                     .columns = columns,
                     .rows = rows,
                     .row_bytes = row_stride * std::int64_t{sizeof(gpu::Half)},
                     .box_columns = gpu::kChunkK,  // one span of the swizzle
                     .box_rows = box_rows,
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_128B});
}

}  // namespace qj::cuda
