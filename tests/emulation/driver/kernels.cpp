// The stand-in driver's loading and launching of kernels, and its tensor maps, with a real driver's limits.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <span>

#include "driver/state.hpp"
#include "image.hpp"
#include "machine/faults.hpp"
#include "machine/sanitizer.hpp"

using namespace qj::emulation;

struct CUfunc_st {
  CUcontext context;
  const KernelImage* kernel;
  int capability;
  int max_shared_bytes = kUsualSharedBytes;  // until it opts in to more
};

struct CUmod_st {
  CUcontext context;
  void* object;
  int capability;  // that it was compiled for
  std::map<std::string, CUfunc_st> functions;
};

struct CUlib_st {
  Image image;
  std::string path;
  void* object;
  std::map<CUcontext, CUmod_st> modules;
};

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr unsigned kMaxClusterBlocks = 8;
constexpr int kRegistersPerQuarter = 16384;  // a multiprocessor's warps are dealt to four quarters

CUlibrary load(Image image) {
  const std::string bytes = std::move(image.object);
  std::string path = std::filesystem::temp_directory_path() / "quantjit-kernel-XXXXXX";
  const int file = mkstemp(path.data());
  if (file < 0 || write(file, bytes.data(), bytes.size()) != std::ssize(bytes)) fail("cannot write " + path);
  close(file);
  void* const object = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!sanitizing()) unlink(path.c_str());  // the sanitizer's reports take their line numbers from it
  if (object == nullptr) fail(dlerror());
  return new CUlib_st{std::move(image), path, object, {}};
}

void apply(const CUlaunchAttribute& attribute, Launch& launch) {
  if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
    launch.overlaps_previous = attribute.value.programmaticStreamSerializationAllowed != 0;
    return;
  }
  require(attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CUDA_ERROR_NOT_SUPPORTED);
  const auto [x, y, z] = attribute.value.clusterDim;
  require(x >= 1 && x <= kMaxClusterBlocks && y == 1 && z == 1 && launch.blocks % x == 0,
          CUDA_ERROR_INVALID_CLUSTER_SIZE);
  launch.cluster_blocks = static_cast<int>(x);
}

int bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32: return 4;
    default: throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
  }
}

/// A cubin serves the later cards of its own generation, and PTX every later card, unless it is specific to one.
bool runs_on(const Image& image, const Card& card) {
  if (image.arch_specific != 0) return card.capability() == image.capability;
  return card.capability() >= image.capability && (image.is_ptx != 0 || card.major == image.capability / 10);
}

}  // namespace

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  return call(__func__, [&] {
    require_no_capture_forbids();
    const std::optional<Image> image = Image::decode(static_cast<const char*>(code));
    require(image.has_value(), CUDA_ERROR_INVALID_IMAGE);
    require(image->is_ptx == 0 || image->cuda_version <= state().version, CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
    require(image->cuda_version / 1000 <= state().version / 1000, CUDA_ERROR_INVALID_IMAGE);
    *library = load(*image);
  });
}

CUresult cuLibraryUnload(CUlibrary library) {
  return call(__func__, [&] {
    require_no_capture_forbids();
    run_queue();
    dlclose(library->object);
    if (sanitizing()) unlink(library->path.c_str());
    delete library;
  });
}

CUresult cuLibraryGetModule(CUmodule* pMod, CUlibrary library) {
  return call(__func__, [&] {
    auto* const context = current_context();
    require_no_capture_forbids();
    require(runs_on(library->image, card(context->device)), CUDA_ERROR_NO_BINARY_FOR_GPU);
    require(free_bytes(context->device) > 0, CUDA_ERROR_OUT_OF_MEMORY);
    *pMod = &library->modules.try_emplace(context, CUmod_st{context, library->object, library->image.capability, {}})
                 .first->second;
  });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  return call(__func__, [&] {
    require(hmod->context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    const auto* const kernel = static_cast<const KernelImage*>(dlsym(hmod->object, name));
    require(kernel != nullptr, CUDA_ERROR_NOT_FOUND);
    *hfunc = &hmod->functions.try_emplace(name, CUfunc_st{hmod->context, kernel, hmod->capability}).first->second;
  });
}

CUresult cuFuncSetAttribute(CUfunction hfunc, CUfunction_attribute attrib, int value) {
  return call(__func__, [&] {
    if (attrib == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      require(value >= 0 && value <= card(hfunc->context->device).most_shared_bytes());
      hfunc->max_shared_bytes = value;
    } else {
      require(attrib == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CUDA_ERROR_NOT_SUPPORTED);
      require(value >= -1 && value <= 100);
    }
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** kernelParams, void** extra) {
  return call(__func__, [&] {
    require(f != nullptr && f->context == current_context(), CUDA_ERROR_INVALID_HANDLE);
    require(config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1 && extra == nullptr,
            CUDA_ERROR_NOT_SUPPORTED);
    require(config->gridDimX >= 1 && config->gridDimX <= INT32_MAX);
    require(config->blockDimX >= 1 && config->blockDimX <= kMaxThreads);
    require(config->sharedMemBytes <= static_cast<unsigned>(f->max_shared_bytes));
    require(f->kernel->argument_bytes <= kMaxArgumentBytes);
    Launch launch{.kernel = f->kernel,
                  .blocks = static_cast<int>(config->gridDimX),
                  .threads = static_cast<int>(config->blockDimX),
                  .shared_bytes = static_cast<int>(config->sharedMemBytes)};
    // A real kernel may need fewer registers than its cap, but nothing says that it will.
    const int warps_per_quarter = (launch.threads + 127) / 128;
    require(warps_per_quarter * qj::gpu::kWarpSize * ((f->kernel->registers + 7) / 8 * 8) <= kRegistersPerQuarter,
            CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      // A newer card would overlap an older kernel too, which has no instruction to wait with.
      require(f->capability >= 90, CUDA_ERROR_NOT_SUPPORTED);
      apply(attribute, launch);
    }
    std::memcpy(launch.argument.data(), kernelParams[0], f->kernel->argument_bytes);
    submit(launch, config->hStream);
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* tensorMap, CUtensorMapDataType tensorDataType, cuuint32_t tensorRank,
                                void* globalAddress, const cuuint64_t* globalDim, const cuuint64_t* globalStrides,
                                const cuuint32_t* boxDim, const cuuint32_t* elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill oobFill) {
  return call(__func__, [&] {
    require(card(current_context()->device).major >= 9, CUDA_ERROR_NOT_SUPPORTED);
    const int element_bytes = bytes_of(tensorDataType);
    const bool swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B && boxDim[0] * element_bytes == 128;
    require(tensorRank == 2 && elementStrides[0] == 1 && elementStrides[1] == 1 &&
                interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && (swizzled || swizzle == CU_TENSOR_MAP_SWIZZLE_NONE) &&
                oobFill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            CUDA_ERROR_NOT_SUPPORTED);
    require(reinterpret_cast<std::uintptr_t>(tensorMap) % 64 == 0);
    require(globalAddress != nullptr && reinterpret_cast<std::uintptr_t>(globalAddress) % 16 == 0);
    for (const cuuint64_t extent : std::span(globalDim, 2)) require(extent >= 1 && extent <= 1ULL << 32);
    require(globalStrides[0] % 16 == 0 && globalStrides[0] < 1ULL << 40 &&
            globalStrides[0] >= globalDim[0] * element_bytes);
    for (const cuuint32_t extent : std::span(boxDim, 2)) require(extent >= 1 && extent <= 256);
    require(boxDim[0] * element_bytes % 16 == 0);
    // The fault that NVIDIA's notes to release 595.71.05 describe.
    const cuuint64_t used_bytes = globalDim[0] * element_bytes;
    const bool faults = card(current_context()->device).major >= 10 && used_bytes < globalStrides[0] &&
                        (globalDim[1] - 1) * globalStrides[0] + used_bytes < 128 << 10;
    *tensorMap = {};
    new (tensorMap) TensorLayout{.flags = faults ? TensorLayout::kBit85 : 0,
                                 .first = static_cast<const qj::gpu::u8*>(globalAddress),
                                 .columns = static_cast<qj::gpu::i64>(globalDim[0]),
                                 .rows = static_cast<qj::gpu::i64>(globalDim[1]),
                                 .row_bytes = static_cast<qj::gpu::i64>(globalStrides[0]),
                                 .element_bytes = element_bytes,
                                 .box_columns = static_cast<int>(boxDim[0]),
                                 .box_rows = static_cast<int>(boxDim[1]),
                                 .swizzled = swizzled};
  });
}
