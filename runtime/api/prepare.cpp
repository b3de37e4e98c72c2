// The C API's way from problems to kernels: loaded on a device, left in the cache, or shown as code.
#include <algorithm>
#include <iterator>

#include "codegen/siblings.hpp"
#include "runtime/api/boundary.hpp"
#include "runtime/api/handles.hpp"
#include "runtime/api/request.hpp"
#include "runtime/api/structs.hpp"
#include "runtime/error.hpp"

using namespace qj;
using namespace qj::api;

namespace {

std::size_t up_bytes_of(const Device& device, const Problem& problem) {
  const Problem up{.operation = Operation::pack,
                   .format = problem.up_format,
                   .k = problem.k,
                   .n = problem.n,
                   .experts = problem.experts};
  return problem.packed ? device.outline({up})->packed_bytes() : up.weight_bytes();
}

Request read_matmul(const Library& library, const qj_problem* problem, std::int64_t tokens) {
  Request request = read_requests(library.settings(), problem, 1).front();
  require(request.problem.operation == Operation::matmul, "only a matmul has plans, and this is {}",
          describe(request.problem));
  require_tokens(request.problem, tokens, 1, "tokens");
  return request;
}

std::unique_ptr<qj_kernel> make_handle(const qj_device& owner, const Problem& problem,
                                       std::unique_ptr<const Kernel> kernel) {
  const bool is_gpu = owner.device->info().is_gpu;
  const bool has_weights = problem.format != nullptr;
  const std::size_t packed_bytes = kernel->packed_bytes();
  const bool has_up = problem.gated() && !problem.fused_weight;
  auto handle = std::make_unique<qj_kernel>(
      qj_kernel{.owner = owner,
                .kernel = std::move(kernel),
                .problem = problem,
                .description = describe(problem),
                .unpacked_bytes = static_cast<std::size_t>(has_weights ? problem.weight_bytes() : 0),
                .packed_bytes = packed_bytes,
                .weight_alignment = has_weights ? alignment_of(*problem.format, is_gpu) : 0,
                .up_bytes = has_up ? up_bytes_of(*owner.device, problem) : 0,
                .up_alignment = has_up ? alignment_of(*problem.up_format, is_gpu) : 0,
                .is_gpu = is_gpu});
  const std::vector<Problem> weights = each_alone(problem);
  for (const Problem& own : std::span(weights).subspan(1)) {
    const Problem packing{.operation = Operation::pack, .format = own.format, .k = own.k, .n = own.n};
    handle->siblings.push_back(std::move(*make_handle(owner, own, owner.device->outline({packing}))));
  }
  return handle;
}

}  // namespace

std::size_t api::alignment_of(const Format& format, bool is_gpu) {
  return is_gpu ? QJ_ALIGNMENT : format.block_weights == 1 ? format.block_bytes : 1;
}

void api::prepare_handles(
    const qj_device& owner, const qj_problem* problems, std::span<qj_kernel*> kernels,
    const std::function<std::vector<std::unique_ptr<Kernel>>(std::span<const Request>)>& prepare) {
  std::vector<Request> requests = read_requests(owner.library->settings(), problems, kernels.size());
  apply_plan_setting(owner.library, owner.device->info().target, requests, owner.device.get());
  std::vector<std::unique_ptr<Kernel>> prepared = prepare(requests);

  std::vector<std::unique_ptr<qj_kernel>> handles(kernels.size());
  for (std::size_t i = 0; i < kernels.size(); ++i)
    handles[i] = make_handle(owner, requests[i].problem, std::move(prepared[i]));
  std::ranges::transform(handles, kernels.begin(), [](auto& handle) { return handle.release(); });
}

qj_status qj_will_fuse(qj_library* library, const char* target, const qj_problem* problem, int32_t* fuses, qj_sink sink,
                       void* user) {
  return guard([&] {
    std::int32_t& answer = result(fuses, "fuses");
    const std::shared_ptr<Library>& shared = given(library, "library").library;
    const std::unique_ptr<Toolchain> toolchain = open_toolchain(shared, &given(target, "target"));
    const Problem read = read_requests(shared->settings(), problem, 1).front().problem;
    require(read.gated(), "only a gated matmul can fuse, and this is {}", describe(read));
    const std::string reason = toolchain->why_not_fused(read);
    answer = reason.empty() ? 1 : 0;
    if (!reason.empty() && sink != nullptr) Sink(sink, user)(reason);
  });
}

qj_status qj_prepare(qj_device* device, const qj_problem* problems, size_t count, qj_kernel** kernels) {
  return guard([&] {
    if (count > 0) std::fill_n(&given(kernels, "kernels"), count, nullptr);
    const qj_device& owner = given(device, "device");
    prepare_handles(owner, problems, {kernels, count}, [&](auto requests) { return owner.device->prepare(requests); });
  });
}

void qj_kernel_destroy(qj_kernel* kernel) { delete kernel; }

qj_status qj_footprint(qj_device* device, const qj_problem* problem, int64_t max_tokens, size_t* packed_bytes,
                       size_t* workspace_bytes) {
  return guard([&] {
    std::size_t& packed = result(packed_bytes, "packed_bytes");
    std::size_t& workspace = result(workspace_bytes, "workspace_bytes");
    const qj_device& owner = given(device, "device");
    std::vector<Request> requests = read_requests(owner.library->settings(), problem, 1);
    require_tokens(requests.front().problem, max_tokens, 0, "max_tokens");
    apply_plan_setting(owner.library, owner.device->info().target, requests, owner.device.get());
    const std::unique_ptr<const Kernel> kernel = owner.device->outline(requests.front());
    packed = kernel->packed_bytes();
    if (requests.front().problem.operation == Operation::matmul && max_tokens > 0)
      workspace = kernel->workspace_bytes(max_tokens);
  });
}

qj_status qj_plans(qj_device* device, const qj_problem* problem, int64_t tokens, qj_sink sink, void* user) {
  return guard([&] {
    const Sink deliver(sink, user);
    const qj_device& owner = given(device, "device");
    const Request request = read_matmul(*owner.library, problem, tokens);
    for (const std::string& plan : owner.device->plans(request, tokens)) deliver(plan);
  });
}

qj_status qj_target_plans(qj_library* library, const char* target, const qj_problem* problem, int64_t tokens,
                          qj_sink sink, void* user) {
  return guard([&] {
    const Sink deliver(sink, user);
    const std::shared_ptr<Library>& shared = given(library, "library").library;
    const std::unique_ptr<Toolchain> toolchain = open_toolchain(shared, &given(target, "target"));
    for (const std::string& plan : toolchain->plans(read_matmul(*shared, problem, tokens), tokens)) deliver(plan);
  });
}

qj_status qj_prewarm(qj_library* library, const char* target, const qj_problem* problems, size_t count,
                     int32_t check_only, qj_prewarm_report* report) {
  return guard([&] {
    const std::shared_ptr<Library>& shared = given(library, "library").library;
    if (report != nullptr) write_struct(report, {});
    require(report != nullptr || check_only == 0, "report is NULL, and a check gives nothing else");
    const std::unique_ptr<Toolchain> toolchain = open_toolchain(shared, &given(target, "target"));
    std::vector<Request> requests = read_requests(shared->settings(), problems, count);
    apply_plan_setting(shared, target, requests);

    // A model repeats a few problems in every layer, and writing source is the main cost of a warm start.
    std::vector<Recipe> recipes;
    for (auto request = requests.begin(); request != requests.end(); ++request)
      if (std::find(requests.begin(), request, *request) == request)
        std::ranges::move(toolchain->recipes(*request), std::back_inserter(recipes));
    const Tally tally = shared->prewarm(recipes, check_only != 0);
    if (report != nullptr) write_struct(report, {0, tally.compiled, tally.cached, tally.missing});
  });
}

qj_status qj_emit(qj_library* library, const char* target, const qj_problem* problem, int64_t tokens, qj_code_form form,
                  qj_sink sink, void* user) {
  return guard([&] {
    const Sink deliver(sink, user);
    const std::shared_ptr<Library>& shared = given(library, "library").library;
    const std::unique_ptr<Toolchain> toolchain = open_toolchain(shared, &given(target, "target"));
    std::vector<Request> requests = read_requests(shared->settings(), problem, 1);
    if (const Problem& read = requests.front().problem; read.operation == Operation::matmul)
      require_tokens(read, tokens, 1, "tokens");
    require_range(static_cast<int>(form), QJ_SOURCE, QJ_LLVM_IR, "form");
    if (shared->settings().no_compile && (form == QJ_PTX || form == QJ_CUBIN))
      throw Error(QJ_NOT_CACHED, "QUANTJIT_NO_COMPILE forbids compiling, which emitting PTX or a cubin needs");
    apply_plan_setting(shared, target, requests);
    deliver(toolchain->emit(requests.front(), tokens, form));
  });
}
