// What the C API's handles hold. Each shares all that it needs, so they may be destroyed in any order.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/library.hpp"

struct qj_library {
  std::shared_ptr<qj::Library> library;
};

struct qj_device {
  std::shared_ptr<qj::Library> library;
  std::shared_ptr<qj::Device> device;
};

struct qj_kernel {
  qj_device owner;
  std::unique_ptr<const qj::Kernel> kernel;
  // The rest is worked out when preparing, so that a launch only compares numbers.
  qj::Problem problem;
  std::string description;
  std::size_t unpacked_bytes;
  std::size_t packed_bytes;
  std::size_t weight_alignment;
  // Of a second weight, as the matmul reads it.
  std::size_t up_bytes;
  std::size_t up_alignment;
  bool is_gpu;
  /// Each as a plain matmul, for its sizes. These are never launched.
  std::vector<qj_kernel> siblings{};
};

namespace qj::api {

/// What qj_prepare does around `prepare`. It writes all of `kernels`, or none.
void prepare_handles(const qj_device& owner, const qj_problem* problems, std::span<qj_kernel*> kernels,
                     const std::function<std::vector<std::unique_ptr<Kernel>>(std::span<const Request>)>& prepare);
/// That of unpacked weights.
std::size_t alignment_of(const Format& format, bool is_gpu);
/// Checks them as qj_matmul does, and fills in their strides. The kernel has no siblings.
qj_matmul_args read_matmul_args(const qj_kernel& kernel, const qj_matmul_args* args);

}  // namespace qj::api
