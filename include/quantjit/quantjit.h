/* The C API of quantjit: quantized matmul kernels, written at run time for one device, weight format and shape.
 *
 *   Y[tokens, n] = multiplier * X[tokens, k] * W[n, k]^T + bias + beta * Y
 *
 * Preparing is separate from launching. A launch never compiles, allocates, synchronizes or reads the environment, so
 * it is safe under CUDA graph capture. Every function may be called from any thread, and a kernel may be launched from
 * many threads at once if each launch has its own workspace. Handles may be destroyed in any order.
 *
 * A struct that the caller allocates begins with `size`: set it to sizeof the struct, and zero the fields not in use.
 */
#ifndef QUANTJIT_QUANTJIT_H
#define QUANTJIT_QUANTJIT_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define QJ_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors */

typedef enum qj_status {
  QJ_OK = 0,
  QJ_INVALID_ARGUMENT = 1,
  QJ_UNSUPPORTED = 2, /* a format or device that this build has no kernels for */
  QJ_NO_DEVICE = 3,   /* no driver, or no such GPU */
  QJ_NOT_CACHED = 4,  /* a kernel is not in the cache, and compiling is forbidden or there is no compiler */
  QJ_COMPILE_FAILED = 5,
  QJ_OUT_OF_MEMORY = 6,
  QJ_DEVICE_ERROR = 7,
  QJ_IO_ERROR = 8,
  QJ_INTERNAL_ERROR = 9
} qj_status;

/* The cause of this thread's latest failure. Valid until its next one. */
QJ_API const char* qj_last_error(void);
QJ_API const char* qj_version(void);

/* Receives a result of any length. `data` is valid during the call, and is followed by a NUL. */
typedef void (*qj_sink)(void* user, const char* data, size_t bytes);

/* ---- Weight formats */

typedef int32_t qj_format; /* the type id that GGUF files use */

/* GGUF has no id for it. As weights, input or output, MXFP8 is a matrix of one-byte E4M3 codes, and an array of
 * one-byte E8M0 scales, each for 32 codes of a row. */
enum { QJ_FORMAT_MXFP8 = 1000 };

/* With C scales to a row and T = ceil(C / 4), the scale of row m and column c is at: */
typedef enum qj_scale_layout {
  QJ_SCALES_LINEAR = 0, /* m * C + c */
  QJ_SCALES_128X4 = 1   /* ((m / 128) * T + c / 4) * 512 + (m % 32) * 16 + (m / 32 % 4) * 4 + c % 4 */
} qj_scale_layout;

/* The size of the scales of `rows` rows of `width` codes. Its padding is never written, and may hold anything. */
QJ_API qj_status qj_scale_bytes(qj_scale_layout layout, int64_t rows, int64_t width, size_t* bytes);

typedef struct qj_format_info {
  qj_format id;
  const char* name;
  int32_t block_weights; /* k must be a multiple of this */
  int32_t block_bytes;   /* a scale that is kept apart included */
} qj_format_info;

/* Each returns static data, or NULL if there is no such format. Names ignore case. */
QJ_API const qj_format_info* qj_format_at(size_t index);
QJ_API const qj_format_info* qj_format_by_id(qj_format id);
QJ_API const qj_format_info* qj_format_by_name(const char* name);

/* Decodes `count` weights of GGUF bytes in host memory with the scalar reference: exact, slow, and never compiled.
 * For this call and the next, MXFP8 is `count` codes followed by their linear scales. */
QJ_API qj_status qj_reference_decode(qj_format format, const void* blocks, int64_t count, float* values);

/* Fills host memory with `count` seeded weights, of about a trained layer's size and spread, as GGUF bytes. */
QJ_API qj_status qj_sample_weights(qj_format format, uint64_t seed, int64_t count, void* blocks);

/* ---- The library handle: settings, the cache and callbacks */

typedef struct qj_library qj_library;

typedef enum qj_log_level { QJ_LOG_DEBUG = 0, QJ_LOG_INFO = 1, QJ_LOG_WARN = 2, QJ_LOG_ERROR = 3 } qj_log_level;

typedef struct qj_setting {
  const char* name; /* as in the environment: "QUANTJIT_CACHE_DIR" */
  const char* value;
} qj_setting;

typedef struct qj_library_options {
  size_t size;
  const qj_setting* settings; /* these override the environment; an invalid one is an error */
  size_t setting_count;
  /* Callbacks may come from any thread, one at a time, until qj_library_destroy returns. Without `log`, messages go to
   * stderr. */
  void (*log)(void* user, qj_log_level level, const char* message);
  void (*progress)(void* user, size_t compiled, size_t to_compile);
  void* user;
} qj_library_options;

/* Reads the environment, once. Touches neither the driver nor the disk. `options` may be NULL. */
QJ_API qj_status qj_library_create(const qj_library_options* options, qj_library** library);
QJ_API void qj_library_destroy(qj_library* library);

/* One JSON object: the version, formats, devices, targets, compilers, cache and settings (see docs/api.md). */
QJ_API qj_status qj_library_describe(qj_library* library, qj_sink sink, void* user);

/* ---- Devices */

typedef struct qj_device qj_device;
typedef void* qj_stream; /* a CUstream or cudaStream_t. The CPU ignores it, and is done when the call returns. */

typedef struct qj_device_info {
  size_t size;
  const char* name;   /* "cpu" or "cuda:0"; these strings live as long as the device */
  const char* model;  /* "NVIDIA H100 80GB HBM3" */
  const char* target; /* what its kernels are compiled for: "sm_90a", "cpu" */
  int32_t is_gpu;
  int32_t processors;   /* multiprocessors, or the pool's threads */
  uint64_t cache_bytes; /* the last-level cache */
  uint64_t memory_bytes;
  const char* card_class; /* which of the target's classes of card it is planned as; empty for the CPU */
} qj_device_info;

/* The number of CUDA devices; 0 without a driver. */
QJ_API qj_status qj_gpu_count(qj_library* library, int32_t* count);

/* `name` is "cpu" or "cuda:N", which uses that GPU's primary context. NULL is the first GPU that has kernels, or else
 * the CPU. Calls run in the device's context whichever is current, and leave the current one as it was. */
QJ_API qj_status qj_device_open(qj_library* library, const char* name, qj_device** device);
/* The GPU behind a CUcontext that the caller owns. */
QJ_API qj_status qj_device_open_context(qj_library* library, void* context, qj_device** device);
/* GPU code stays loaded until the device and all its kernels are gone: keep one of them while a graph may replay. */
QJ_API void qj_device_close(qj_device* device);
QJ_API qj_status qj_device_describe(const qj_device* device, qj_device_info* info);
/* The memory that is free now. A GPU's context has taken its share already. */
QJ_API qj_status qj_free_bytes(qj_device* device, uint64_t* bytes);

/* ---- Preparing */

typedef struct qj_kernel qj_kernel;

typedef enum qj_operation {
  QJ_MATMUL = 0,
  QJ_PACK = 1,
  QJ_UNPACK = 2,
  QJ_DEQUANTIZE = 3,
  QJ_QUANTIZE = 4 /* activations to MXFP8. Its problem has only k, input and output_scales. */
} qj_operation;

/* The last is for a matmul's input or output, whose rows are then a multiple of 32 long. */
typedef enum qj_type { QJ_F32 = 0, QJ_F16 = 1, QJ_BF16 = 2, QJ_MXFP8 = 3 } qj_type;

typedef enum qj_layout {
  QJ_UNPACKED = 0, /* rows of blocks, as in a GGUF file */
  QJ_PACKED = 1    /* as qj_pack wrote them for this device: faster on a GPU, the same bytes on the CPU */
} qj_layout;

/* With any but the first, a matmul is gated: y = activation(gate, up), where each of the two is x times a weight of n
 * rows, times its multiplier, plus its bias. All of this is in f32. */
typedef enum qj_activation {
  QJ_NOT_GATED = 0,
  QJ_SWIGLU = 1,        /* gate * sigmoid(gate) * up */
  QJ_GEGLU = 2,         /* gelu(gate) * up, with the tanh form of gelu, as in ggml */
  QJ_SWIGLU_CLAMPED = 3 /* see qj_clamp */
} qj_activation;

typedef enum qj_gated_weights {
  QJ_TWO_WEIGHTS = 0,   /* both in `format` */
  QJ_MIXED_WEIGHTS = 1, /* the second in `up_format` */
  QJ_FUSED_WEIGHT = 2   /* one of 2 n rows: gate's, then up's */
} qj_gated_weights;

enum { QJ_MAX_EXPERTS = 4096, QJ_MAX_TOP_K = 256, QJ_MAX_SIBLINGS = 3 };

/* A further weight on a matmul's input, with an output of its own: K or V beside Q. */
typedef struct qj_sibling {
  qj_format format;
  int64_t n;
} qj_sibling;

typedef struct qj_problem {
  size_t size;
  qj_operation operation;
  qj_format format;
  int64_t k, n;     /* weights per row, and rows */
  qj_layout layout; /* of the weights that a matmul or dequantize reads */
  qj_type input;    /* of a matmul */
  qj_type output;   /* of a matmul or dequantize */
  const char* plan; /* NULL, or words of a qj_plans line: a matmul uses only plans that have them all */

  /* To pack or unpack a gated problem is to convert its `weights`: the gate's, or all 2 n rows of a fused one. An up
   * weight is packed as any matrix of its format is. */
  qj_activation activation;
  qj_gated_weights gated_weights;
  qj_format up_format; /* of QJ_MIXED_WEIGHTS */

  int32_t experts; /* 0, or how many matrices lie one after another in each weight; for matmul, pack and unpack */
  int32_t top_k;   /* of a matmul with experts: each token has this many slots, and each slot an expert */
  int32_t combine; /* then y is [tokens, n], the weighted sum of a token's slots in order; else [tokens, top_k, n] */

  /* Of whatever is MXFP8. Packed weights hold their own scales. Each expert's scales follow the last one's whole. */
  qj_scale_layout weight_scales, input_scales, output_scales;

  /* Of a matmul that is not gated and has no experts. All share its k, layout and types. */
  int32_t sibling_count;
  const qj_sibling* siblings;
} qj_problem;

/* Whether a gated matmul on this target is one kernel, with neither gate nor up ever in the workspace whole. If not,
 * `sink` (which may be NULL) gets the reason, and the matmul gives the same result in several. Needs no device and no
 * weights. */
QJ_API qj_status qj_will_fuse(qj_library* library, const char* target, const qj_problem* problem, int32_t* fuses,
                              qj_sink sink, void* user);

/* Loads the kernels of `count` problems for every token count, compiling in parallel those that the cache lacks.
 * On failure no kernel is returned. */
QJ_API qj_status qj_prepare(qj_device* device, const qj_problem* problems, size_t count, qj_kernel** kernels);
QJ_API void qj_kernel_destroy(qj_kernel* kernel);

/* The size of the problem's `weights` once packed, with all their experts. `up_weights` have the same size, unless
 * they are mixed: then ask a problem of their format. */
QJ_API qj_status qj_packed_bytes(const qj_kernel* kernel, size_t* bytes);
/* Enough workspace for every matmul of up to `max_tokens` tokens. */
QJ_API qj_status qj_workspace_bytes(const qj_kernel* kernel, int64_t max_tokens, size_t* bytes);
/* What the two calls above would give, without preparing: nothing is compiled, loaded or allocated. */
QJ_API qj_status qj_footprint(qj_device* device, const qj_problem* problem, int64_t max_tokens, size_t* packed_bytes,
                              size_t* workspace_bytes);
/* The plan that a matmul of `tokens` tokens runs, as one line. It lives as long as the kernel. */
QJ_API qj_status qj_kernel_plan(const qj_kernel* kernel, int64_t tokens, const char** plan);
/* Calls `sink` with each plan that the planner weighs for `tokens` tokens, best first. The first word is its family. */
QJ_API qj_status qj_plans(qj_device* device, const qj_problem* problem, int64_t tokens, qj_sink sink, void* user);

/* A bad kernel poisons its whole process, so a family that its authors have run on no card ("tcgen05") is weighed only
 * where it has passed `quantjit check`. A problem's `plan` may name it regardless. */
typedef enum qj_verdict {
  QJ_NO_CHECK = 0, /* the device has no such family */
  QJ_UNCHECKED = 1,
  QJ_PASSED = 2,
  QJ_FAILED = 3
} qj_verdict;

/* A verdict is kept in the cache, and holds for one model of card, driver, compiler and version of the family's code.
 * It is read when a problem is prepared. Only the last two can be recorded. */
QJ_API qj_status qj_family_verdict(qj_device* device, const char* family, qj_verdict* verdict);
QJ_API qj_status qj_record_verdict(qj_device* device, const char* family, qj_verdict verdict);

/* ---- Launching. Pointers are in the device's memory. Workspace, and weights on a GPU, are aligned to QJ_ALIGNMENT;
 * all else to its element. Strides count elements, and 0 means that rows are contiguous. A pointer or flag that the
 * problem has no use for is refused. */

enum { QJ_ALIGNMENT = 16 };

enum {
  /* No work still pending in the stream writes the weights, so a GPU may fetch them while the previous kernel runs. */
  QJ_CONSTANT_WEIGHTS = 1,
  /* With experts: x is [tokens, top_k, k], a row for each slot. */
  QJ_INPUT_PER_SLOT = 2
};

/* g = min(gate, limit), u = clamp(up, -limit, limit), y = g * sigmoid(alpha * g) * (u + offset) */
typedef struct qj_clamp {
  float limit, alpha, offset; /* the limit is from 0 to infinity, and the others are finite */
} qj_clamp;

/* These mean what they do for the first weight. */
typedef struct qj_sibling_args {
  const void* weights;
  void* y;
  int64_t y_stride;
  const float* bias;
  const float* multiplier;
  const void* weight_scales;
  void* y_scales;
} qj_sibling_args;

typedef struct qj_matmul_args {
  size_t size;
  const void* weights;
  const void* x;  /* [tokens, k] */
  void* y;        /* [tokens, n]; must not overlap the other buffers */
  int64_t tokens; /* times top_k, at most 2^24 */
  int64_t x_stride, y_stride;
  const float* bias; /* NULL, or [n] */
  float beta;        /* 0: y is not read. 1: the product is added to y. */
  uint32_t flags;
  void* workspace;        /* its contents may be anything */
  size_t workspace_bytes; /* with less than qj_workspace_bytes gives, the work is done in parts that fit, more slowly */
  int32_t max_blocks;     /* 0, or a cap on each GPU grid, to leave room for other streams */
  const float* multiplier; /* NULL, or one value that scales the product, such as NVFP4's per-tensor scale */

  /* Gated. With a fused weight these three are NULL: `bias` is then [2 n], and `multiplier` serves both halves. */
  const void* up_weights;
  const float* up_bias;
  const float* up_multiplier;
  const qj_clamp* clamp; /* of QJ_SWIGLU_CLAMPED, in host memory; NULL is {7, 1.702, 1} */

  /* With experts, biases and multipliers are arrays with an entry for each expert, and strides are those of slots
   * where x or y has a row for each. A slot whose id is not an expert's has a result of zero, with no bias. */
  const int32_t* ids;        /* [tokens, top_k], contiguous. They are read by the device alone. */
  const float* slot_weights; /* likewise; to combine */

  /* Of whatever is MXFP8 and not packed, whatever its codes' stride; aligned to QJ_ALIGNMENT. With MXFP8 output, beta
   * is 0. */
  const void* weight_scales;
  const void* up_scales;
  const void* x_scales;
  void* y_scales;

  const qj_sibling_args* siblings; /* one for each of the problem's, in host memory */
} qj_matmul_args;

QJ_API qj_status qj_matmul(const qj_kernel* kernel, const qj_matmul_args* args, qj_stream stream);

/* A CPU matmul on the caller's own threads. For each stage in turn, call every slice in [0, slices), in any order or
 * at once, and let them all return before the next stage. The result has the same bits for any number of slices. The
 * workspace must be as large as qj_workspace_bytes says. */
enum { QJ_STAGES = 3 };
QJ_API qj_status qj_matmul_slice(const qj_kernel* kernel, const qj_matmul_args* args, int32_t stage, int32_t slice,
                                 int32_t slices);

/* `scales` are those of unpacked MXFP8, and else NULL. The buffers must not overlap, except that on the CPU a GGUF
 * format may be converted in place. Never store packed bytes. */
QJ_API qj_status qj_pack(const qj_kernel* kernel, const void* unpacked, const void* scales, void* packed,
                         qj_stream stream);
QJ_API qj_status qj_unpack(const qj_kernel* kernel, const void* packed, void* unpacked, void* scales, qj_stream stream);

typedef struct qj_dequantize_args {
  size_t size;
  const void* weights;
  void* y; /* [n, k], or [row_count, k] if rows are chosen */
  int64_t y_stride;
  const int32_t* rows; /* NULL for all rows. An index outside [0, n) gives a row of zeros. */
  int64_t row_count;
  const float* multiplier;   /* NULL, or one value that scales every weight before it is rounded to the output type */
  const void* weight_scales; /* of unpacked MXFP8 */
} qj_dequantize_args;

QJ_API qj_status qj_dequantize(const qj_kernel* kernel, const qj_dequantize_args* args, qj_stream stream);

/* Each 32 values get the scale s = clamp(ceil(log2(amax / 448)) + 127, 0, 254), and the codes E4M3(x * 2^(127 - s)),
 * rounded to nearest even and saturated. A NaN becomes the code 0x7F, and does not count in amax. A matmul's MXFP8
 * output is its f32 result, quantized in the same way. */
typedef struct qj_quantize_args {
  size_t size;
  const void* x; /* [tokens, k] */
  void* y;       /* likewise */
  void* y_scales;
  int64_t tokens;
  int64_t x_stride, y_stride;
} qj_quantize_args;

QJ_API qj_status qj_quantize(const qj_kernel* kernel, const qj_quantize_args* args, qj_stream stream);

/* ---- Ahead of time. `target` names an architecture ("sm_90a", "cpu", ...), and needs no such device. */

typedef struct qj_prewarm_report {
  size_t size;
  size_t compiled, cached, missing; /* distinct kernels; only a check leaves any missing */
} qj_prewarm_report;

/* Puts all that qj_prepare needs for these problems in the cache. With `check_only`, counts and compiles nothing. */
QJ_API qj_status qj_prewarm(qj_library* library, const char* target, const qj_problem* problems, size_t count,
                            int32_t check_only, qj_prewarm_report* report);

/* As qj_plans, on a typical card of the target. Plans that only its other classes of card have come last. */
QJ_API qj_status qj_target_plans(qj_library* library, const char* target, const qj_problem* problem, int64_t tokens,
                                 qj_sink sink, void* user);

typedef enum qj_code_form { QJ_SOURCE = 0, QJ_PTX = 1, QJ_CUBIN = 2, QJ_LLVM_IR = 3 } qj_code_form;

/* The code of the main kernel that serves `tokens` tokens. */
QJ_API qj_status qj_emit(qj_library* library, const char* target, const qj_problem* problem, int64_t tokens,
                         qj_code_form form, qj_sink sink, void* user);

typedef enum qj_cache_action {
  QJ_CACHE_LIST = 0,
  QJ_CACHE_VERIFY = 1,
  QJ_CACHE_PRUNE = 2,
  QJ_CACHE_EXPORT = 3,
  QJ_CACHE_IMPORT = 4
} qj_cache_action;

typedef struct qj_cache_request {
  size_t size;
  qj_cache_action action;
  const char* archive; /* the file to export to or import from */
  int64_t keep_bytes;  /* what pruning leaves; negative for the size cap */
} qj_cache_request;

/* Reports what it found or did as one JSON object (see docs/cache.md). */
QJ_API qj_status qj_cache_manage(qj_library* library, const qj_cache_request* request, qj_sink sink, void* user);

/* ---- Memory and timing, for programs with no CUDA code of their own. These allocate and synchronize. */

QJ_API qj_status qj_alloc(qj_device* device, size_t bytes, void** memory);
QJ_API void qj_free(qj_device* device, void* memory);
/* Copies between any host and device memory, after all work in the NULL stream, and waits for the copy. */
QJ_API qj_status qj_copy(qj_device* device, void* to, const void* from, size_t bytes);

/* Queues a plain kernel that reads `bytes` once and does nothing else: the yardstick for memory-bound work. */
QJ_API qj_status qj_sweep(qj_device* device, const void* memory, size_t bytes, qj_stream stream);

/* The median seconds that the launches queued by `work` take. A GPU captures them in a graph once and replays it. */
QJ_API qj_status qj_time(qj_device* device, qj_status (*work)(void* user, qj_stream stream), void* user,
                         double* seconds);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
