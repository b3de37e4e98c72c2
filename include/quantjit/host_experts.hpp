// The C++20 face of host_experts.h.
#pragma once

#include <quantjit/host_experts.h>

#include <quantjit/quantjit.hpp>

namespace quantjit {

struct HostExpertsOptions {
  qj_cpu_share cpu_share = QJ_SHARE_SETTING;
  double fraction = 0;
  size_t staging_bytes = 0;
};

class HostExpertsKernel : private Kernel {
 public:
  using Kernel::get;
  using Kernel::Kernel;
  using Kernel::plan;
  using Kernel::workspace_bytes;

  // NOLINTNEXTLINE(modernize-use-nodiscard): the report is optional.
  qj_host_experts_report matmul(const MatmulArgs& args, qj_stream stream = nullptr) const {
    const qj_matmul_args converted = detail::to_c(args);
    qj_host_experts_report report{};
    report.size = sizeof report;
    check(qj_host_experts_matmul(get(), &converted, stream, &report));
    return report;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): likewise.
  qj_host_experts_report block(const MatmulArgs& args, const HostExpertsKernel& down, const MatmulArgs& down_args,
                               qj_stream stream = nullptr) const {
    const qj_matmul_args first = detail::to_c(args);
    const qj_matmul_args second = detail::to_c(down_args);
    qj_host_experts_report report{};
    report.size = sizeof report;
    check(qj_host_experts_block(get(), &first, down.get(), &second, stream, &report));
    return report;
  }
};

class HostExperts {
 public:
  explicit HostExperts(const Device& gpu, const HostExpertsOptions& options = {}) {
    const qj_host_experts_options converted{sizeof converted, options.cpu_share, options.fraction,
                                            options.staging_bytes};
    qj_host_experts* experts = nullptr;
    check(qj_host_experts_create(gpu.get(), &converted, &experts));
    handle_.reset(experts, qj_host_experts_destroy);
  }

  [[nodiscard]] qj_host_experts* get() const { return handle_.get(); }

  [[nodiscard]] std::vector<HostExpertsKernel> prepare(std::span<const Problem> problems) const {
    const std::vector<qj_problem> list = detail::to_c(problems);
    std::vector<qj_kernel*> handles(list.size());
    check(qj_host_experts_prepare(get(), list.data(), list.size(), handles.data()));
    return {handles.begin(), handles.end()};
  }

  [[nodiscard]] HostExpertsKernel prepare(const Problem& problem) const {
    return prepare(std::span(&problem, 1)).front();
  }

 private:
  std::shared_ptr<qj_host_experts> handle_;
};

inline void mark_pool_busy(const Library& library, bool busy) { check(qj_mark_pool_busy(library.get(), busy ? 1 : 0)); }

// It keeps its device open.
inline std::shared_ptr<std::byte> alloc_pinned(const Device& gpu, size_t bytes) {
  void* memory = nullptr;
  check(qj_alloc_pinned(gpu.get(), bytes, &memory));
  return {static_cast<std::byte*>(memory), [gpu](std::byte* owned) { qj_free_pinned(gpu.get(), owned); }};
}

}  // namespace quantjit
