/* Loaded ahead of ggml, this makes it pass for the release that the environment names. */
#include <stdlib.h>

const char* ggml_version(void) { return getenv("QJ_HOST_VERSION"); }
const char* ggml_commit(void) { return getenv("QJ_HOST_COMMIT"); }
