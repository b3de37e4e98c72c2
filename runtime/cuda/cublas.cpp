#include "runtime/cuda/cublas.hpp"

#include <fmt/format.h>

#include <map>
#include <stdexcept>
#include <utility>

#include "runtime/cuda/search.hpp"
#include "runtime/error.hpp"
#include "runtime/library.hpp"

namespace qj::cuda {
namespace {

constexpr int kFirstBlackwell = 100;
constexpr std::pair kFirstForBlackwell{12, 8};

void require_version(const platform::SharedLibrary& file, int capability) {
  auto* const property = file.function<cublas::GetProperty>("cublasGetProperty");
  std::pair<int, int> version;
  property(cublas::kMajorVersion, &version.first);
  property(cublas::kMinorVersion, &version.second);
  if (version < (capability >= kFirstBlackwell ? kFirstForBlackwell : std::pair{12, 0}) ||
      (version.first > 12 && needs_cuda_12(capability, driver_version())))
    throw std::runtime_error(
        fmt::format("cuBLAS {}.{} does not serve compute capability {}.{} with a driver of CUDA {}", version.first,
                    version.second, capability / 10, capability % 10, version_text(driver_version())));
}

const Cublas* find(const Gpu& gpu) {
  const Hardware hardware = query_hardware(gpu.device());
  const int capability = 10 * hardware.major + hardware.minor;
  const bool needs_12 = needs_cuda_12(capability, driver_version());
  const Search search{.name = "cuBLAS",
                      .stem = "libcublas",
                      .package = "nvidia-cublas",
                      .wheel = "cublas",
                      .variable = "QUANTJIT_CUBLAS",
                      .setting = gpu.library().settings().cublas,
                      .first = gpu.library().settings().cuda_search,
                      .if_missing = QJ_UNSUPPORTED,
                      .needs_12 = needs_12,
                      .skips_13 = needs_12};
  const Cublas* found = nullptr;
  open_first(search, [&](const std::string& file) { found = new Cublas(platform::SharedLibrary(file), capability); });
  return found;
}

}  // namespace

const Cublas& Cublas::of(const Gpu& gpu) {
  static std::mutex mutex;
  // Unlike its address, a context's id is never used again.
  static auto& opened = *new std::map<std::pair<std::filesystem::path, unsigned long long>, const Cublas*>;
  const ContextScope scope = gpu.enter();
  const BesideCapture beside_capture;
  unsigned long long context = 0;
  driver().context_id(nullptr, &context);

  const std::scoped_lock lock(mutex);
  const Cublas*& cublas = opened[{gpu.library().settings().cublas, context}];
  if (cublas == nullptr) cublas = find(gpu);
  return *cublas;
}

Cublas::Cublas(const platform::SharedLibrary& file, int capability)
    : status_name_(file.function<cublas::GetStatusName>("cublasGetStatusName")),
      set_stream_(file.function<cublas::SetStream>("cublasSetStream_v2")),
      set_workspace_(file.function<cublas::SetWorkspace>("cublasSetWorkspace_v2")),
      gemm_(file.function<cublas::GemmEx>("cublasGemmEx")) {
  require_version(file, capability);
  check("cublasCreate", file.function<cublas::Create>("cublasCreate_v2")(&handle_));
}

void Cublas::check(const char* call, cublas::Status status) const {
  if (status == cublas::kAllocFailed)
    fail_for_memory(driver().context_device.get<CUdevice>(),
                    "cuBLAS needs more (QUANTJIT_PREFILL_MODE=mmq does without it)");
  if (status != cublas::kSuccess)
    throw Error(QJ_DEVICE_ERROR, fmt::format("{} failed with {}; QUANTJIT_PREFILL_MODE=mmq does without cuBLAS", call,
                                             status_name_(status)));
}

void Cublas::multiply(const Gemm& gemm, CUstream stream) const {
  const bool halves = gemm.operands == FloatType::f16;
  const cublas::DataType type = halves ? cublas::kF16 : cublas::kF32;
  // Sums that are split along k are added up in the output's type, which is why that is f32. Only the pedantic type
  // keeps f32 operands from TF32 whatever the environment says, and it would keep f16 ones from the tensor cores.
  const cublas::ComputeType compute = halves ? cublas::kCompute32F : cublas::kCompute32FPedantic;
  const float one = 1;
  const float zero = 0;
  const BesideCapture beside_capture;  // cuBLAS loads each of its kernels when it first runs it
  const std::scoped_lock lock(mutex_);
  check("cublasSetStream", set_stream_(handle_, stream));  // and this forgets the workspace
  check("cublasSetWorkspace", set_workspace_(handle_, gemm.workspace, gemm.workspace_bytes));
  // Its matrices are column-major, so it sees the transposes of ours.
  check("cublasGemmEx", gemm_(handle_, cublas::kTransposed, cublas::kAsItIs, gemm.rows, gemm.tokens, gemm.k, &one,
                              gemm.weights, type, gemm.operand_stride, gemm.activations, type, gemm.operand_stride,
                              &zero, gemm.sums, cublas::kF32, gemm.sum_stride, compute, cublas::kDefaultAlgorithm));
}

}  // namespace qj::cuda
