/* Mixtures of experts on a GPU whose weights stay in host memory. See docs/host-experts.md.
 *
 * A call copies only the experts that its ids name, a batch at a time while the batch before is multiplied, and can
 * give some of them to the CPU. Unlike the launches of quantjit.h, it SYNCHRONIZES with its stream and may allocate.
 */
#ifndef QUANTJIT_HOST_EXPERTS_H
#define QUANTJIT_HOST_EXPERTS_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */
#include <quantjit/quantjit.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What all such matmuls on one GPU share: a staging buffer, pinned memory, streams and threads. Calls take turns. */
typedef struct qj_host_experts qj_host_experts;

typedef enum qj_cpu_share {
  QJ_SHARE_SETTING = 0, /* as QUANTJIT_CPU_SHARE says */
  QJ_SHARE_OFF = 1,
  QJ_SHARE_AUTO = 2,    /* from the rates that earlier calls measured, so results do not repeat bit for bit */
  QJ_SHARE_FRACTION = 3 /* of the routed experts, those with the fewest slots first */
} qj_cpu_share;

typedef struct qj_host_experts_options {
  size_t size;
  qj_cpu_share cpu_share;
  double fraction;      /* of QJ_SHARE_FRACTION: from 0 to 1 */
  size_t staging_bytes; /* on the GPU. It must hold two experts; 0 is 64 MiB, or two experts if that is more. */
} qj_host_experts_options;

/* `options` may be NULL. */
QJ_API qj_status qj_host_experts_create(qj_device* gpu, const qj_host_experts_options* options,
                                        qj_host_experts** experts);
QJ_API void qj_host_experts_destroy(qj_host_experts* experts);

/* As qj_prepare, for matmuls with unpacked experts and nothing in MXFP8. The kernels are for the calls below,
 * qj_workspace_bytes and qj_kernel_plan. A kernel keeps what `auto` has measured, so let like layers share one. */
QJ_API qj_status qj_host_experts_prepare(qj_host_experts* experts, const qj_problem* problems, size_t count,
                                         qj_kernel** kernels);

typedef struct qj_host_experts_report {
  size_t size;
  int32_t routed_experts; /* that have a slot */
  int32_t cpu_experts;    /* of those */
  int64_t cpu_slots;
  uint64_t copied_bytes; /* of weights */
  int32_t pinned;        /* whether the weights were, or else went through the ring */
} qj_host_experts_report;

/* As qj_matmul, but that all which belongs to experts is in host memory: both weights, their biases and their
 * multipliers. All which belongs to tokens is on the GPU, as is the workspace, which must be whole.
 *
 * It waits for the work already in the stream, so it refuses a stream that is capturing. When it returns, the rest of
 * its work is in the stream, and until that is done the weights must not change. `report` may be NULL. */
QJ_API qj_status qj_host_experts_matmul(const qj_kernel* kernel, const qj_matmul_args* args, qj_stream stream,
                                        qj_host_experts_report* report);

/* A whole feed-forward block, as those two calls would run it: `down` reads the y of `up` for each slot, under the same
 * ids. It is faster, since the CPU keeps its experts' values between the two. So that y is left holding anything. */
QJ_API qj_status qj_host_experts_block(const qj_kernel* up, const qj_matmul_args* up_args, const qj_kernel* down,
                                       const qj_matmul_args* down_args, qj_stream stream,
                                       qj_host_experts_report* report);

/* While the mark is set, the library's CPU threads are the program's, and calls give the CPU no share. Every call reads
 * it, and any thread may set it at any time. */
QJ_API qj_status qj_mark_pool_busy(qj_library* library, int32_t busy);

/* Host memory that a GPU copies at the link's full speed, for programs with no CUDA code of their own. */
QJ_API qj_status qj_alloc_pinned(qj_device* gpu, size_t bytes, void** memory);
QJ_API void qj_free_pinned(qj_device* gpu, void* memory);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
