// The C API of host_experts.h.
#include <quantjit/host_experts.h>

#include <algorithm>
#include <array>

#include "runtime/api/boundary.hpp"
#include "runtime/api/handles.hpp"
#include "runtime/api/structs.hpp"
#include "runtime/offload/matmul.hpp"

using namespace qj;
using namespace qj::api;

// These are found through their arguments' namespace. See structs.hpp.
constexpr Origin origin_of(const qj_host_experts_options* /*type*/) { return {"qj_host_experts_options", 32}; }
constexpr Origin origin_of(const qj_host_experts_report* /*type*/) { return {"qj_host_experts_report", 40}; }

struct qj_host_experts {
  std::shared_ptr<offload::Station> station;
};

namespace {

const cuda::Gpu& gpu_behind(const qj_device* device) {
  const cuda::Gpu* const gpu = cuda::gpu_of(*given(device, "gpu").device);
  require(gpu != nullptr, "this call needs a GPU, and was given the CPU");
  return *gpu;
}

CpuShare share_of(const qj_host_experts_options& options, const Settings& settings) {
  require_range(static_cast<int>(options.cpu_share), QJ_SHARE_SETTING, QJ_SHARE_FRACTION, "cpu_share");
  require(options.fraction >= 0 && options.fraction <= 1, "fraction is {}, and must be from 0 to 1", options.fraction);
  require(options.fraction == 0 || options.cpu_share == QJ_SHARE_FRACTION,
          "fraction is set, and cpu_share is not QJ_SHARE_FRACTION");
  if (options.cpu_share == QJ_SHARE_SETTING) return settings.cpu_share;
  return {.automatic = options.cpu_share == QJ_SHARE_AUTO, .fraction = options.fraction};
}

struct Launch {
  const qj_kernel& kernel;
  const offload::Matmul& matmul;
  qj_matmul_args args;

  [[nodiscard]] offload::Step step() const { return {matmul.code(), args}; }
};

Launch read_launch(const qj_kernel* kernel, const qj_matmul_args* from) {
  const auto* const matmul = dynamic_cast<const offload::Matmul*>(given(kernel, "kernel").kernel.get());
  require(matmul != nullptr, "this call needs a kernel from qj_host_experts_prepare");
  const qj_matmul_args args = read_matmul_args(*kernel, from);
  // In parts, each would copy the weights again.
  const std::size_t needed = args.tokens > 0 ? matmul->workspace_bytes(args.tokens) : 0;
  require(args.workspace_bytes >= needed, "the workspace has {} bytes, and {} tokens of {} need {}",
          args.workspace_bytes, args.tokens, kernel->description, needed);
  return {*kernel, *matmul, args};
}

void require_block(const Launch& up, const Launch& down) {
  const Problem& first = up.kernel.problem;
  const Problem& second = down.kernel.problem;
  require(&up.matmul.station() == &down.matmul.station(), "a block's kernels must come from one qj_host_experts");
  require(!first.combine && first.n == second.k && first.output == second.input && first.experts == second.experts &&
              first.top_k == second.top_k,
          "{} cannot read each slot's result of {}", down.kernel.description, up.kernel.description);
  require(up.args.tokens == down.args.tokens && up.args.ids == down.args.ids,
          "a block's matmuls must have the same tokens and ids");
  require(up.args.y == down.args.x && up.args.y_stride == down.args.x_stride && up.args.beta == 0 &&
              (down.args.flags & QJ_INPUT_PER_SLOT) != 0,
          "a block's second x must be its first y, with the same stride, QJ_INPUT_PER_SLOT, and a first beta of 0");
}

}  // namespace

qj_status qj_host_experts_create(qj_device* gpu, const qj_host_experts_options* options, qj_host_experts** experts) {
  return guard([&] {
    qj_host_experts*& handle = result(experts, "experts");
    const cuda::ContextScope scope = gpu_behind(gpu).enter();
    const qj_host_experts_options chosen = options != nullptr ? read_struct(options) : qj_host_experts_options{};
    handle = new qj_host_experts{std::make_shared<offload::Station>(
        gpu->library, gpu->device, share_of(chosen, gpu->library->settings()), chosen.staging_bytes)};
  });
}

void qj_host_experts_destroy(qj_host_experts* experts) { delete experts; }

qj_status qj_host_experts_prepare(qj_host_experts* experts, const qj_problem* problems, size_t count,
                                  qj_kernel** kernels) {
  return guard([&] {
    if (count > 0) std::fill_n(&given(kernels, "kernels"), count, nullptr);
    const std::shared_ptr<offload::Station>& station = given(experts, "experts").station;
    const std::span handles(kernels, count);
    prepare_handles({station->library, station->device}, problems, handles,
                    [&](auto requests) { return offload::Matmul::prepare(station, requests); });
    for (qj_kernel* handle : handles) {
      handle->weight_alignment = alignment_of(*handle->problem.format, false);
      if (handle->up_bytes > 0) handle->up_alignment = alignment_of(*handle->problem.up_format, false);
    }
  });
}

qj_status qj_host_experts_matmul(const qj_kernel* kernel, const qj_matmul_args* args, qj_stream stream,
                                 qj_host_experts_report* report) {
  return guard([&] {
    if (report != nullptr) write_struct(report, {});
    const Launch launch = read_launch(kernel, args);
    if (launch.args.tokens == 0) return;
    const auto done = launch.matmul.run(std::array{launch.step()}, static_cast<CUstream>(stream));
    if (report != nullptr) write_struct(report, done);
  });
}

qj_status qj_host_experts_block(const qj_kernel* up, const qj_matmul_args* up_args, const qj_kernel* down,
                                const qj_matmul_args* down_args, qj_stream stream, qj_host_experts_report* report) {
  return guard([&] {
    if (report != nullptr) write_struct(report, {});
    const Launch first = read_launch(up, up_args);
    const Launch second = read_launch(down, down_args);
    require_block(first, second);
    if (first.args.tokens == 0) return;
    const auto done = second.matmul.run(std::array{first.step(), second.step()}, static_cast<CUstream>(stream));
    if (report != nullptr) write_struct(report, done);
  });
}

qj_status qj_mark_pool_busy(qj_library* library, int32_t busy) {
  return guard([&] { given(library, "library").library->mark_pool_busy(busy != 0); });
}

qj_status qj_alloc_pinned(qj_device* gpu, size_t bytes, void** memory) {
  return guard([&] {
    void*& address = result(memory, "memory");
    const cuda::Gpu& owner = gpu_behind(gpu);
    if (bytes > 0) address = offload::allocate(owner, offload::Space::pinned, bytes);
  });
}

void qj_free_pinned(qj_device* gpu, void* memory) {
  if (const cuda::Gpu* const owner = gpu != nullptr ? cuda::gpu_of(*gpu->device) : nullptr)
    offload::release(*owner, offload::Space::pinned, memory);
}
