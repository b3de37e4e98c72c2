/* One token times Q4_K weights on the CPU, straight from GGUF bytes.
 * cc matmul.c $(pkg-config --cflags --libs quantjit) */
#include <quantjit/quantjit.h>
#include <stdio.h>
#include <stdlib.h>

enum { K = 512, N = 64 };

static void check(qj_status status) {
  if (status == QJ_OK) return;
  fprintf(stderr, "%s\n", qj_last_error());
  exit(1);
}

int main(void) {
  qj_library* library = NULL;
  qj_device* cpu = NULL;
  check(qj_library_create(NULL, &library));
  check(qj_device_open(library, "cpu", &cpu));

  /* Once, when the model loads: compile the kernel or find it in the cache, and set aside its workspace. */
  const qj_format_info* format = qj_format_by_name("Q4_K");
  const qj_problem problem = {.size = sizeof problem, .operation = QJ_MATMUL, .format = format->id, .k = K, .n = N};
  qj_kernel* kernel = NULL;
  check(qj_prepare(cpu, &problem, 1, &kernel));
  qj_matmul_args args = {.size = sizeof args, .tokens = 1};
  check(qj_workspace_bytes(kernel, args.tokens, &args.workspace_bytes));
  check(qj_alloc(cpu, args.workspace_bytes, &args.workspace));

  /* A real program points at a tensor in its mapped GGUF file. */
  void* weights = NULL;
  check(qj_alloc(cpu, (size_t)K * N / format->block_weights * format->block_bytes, &weights));
  check(qj_sample_weights(format->id, 1, (int64_t)K * N, weights));

  /* For every token. This one picks out the first weight of each row. */
  const float x[K] = {1};
  float y[N];
  args.weights = weights;
  args.x = x;
  args.y = y;
  check(qj_matmul(kernel, &args, NULL));

  float row[K];
  check(qj_reference_decode(format->id, weights, K, row));
  printf("cpu: y[0] = %g, and the first weight is %g\n", y[0], row[0]);

  qj_free(cpu, weights);
  qj_free(cpu, args.workspace);
  qj_kernel_destroy(kernel);
  qj_device_close(cpu);
  qj_library_destroy(library);
  return 0;
}
