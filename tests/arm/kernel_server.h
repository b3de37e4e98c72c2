// What kernel_server.c and its caller agree on.
#pragma once

#include <stdint.h>  // NOLINT(modernize-deprecated-headers): this is C too

/// Both map the shared memory here, far from all else, so its pointers mean the same to both.
static const uintptr_t kSharedAddress = 0x200000000000;
static const uint64_t kSharedBytes = 1 << 28;

/// It is answered with one byte.
struct KernelCall {
  int64_t kernel;
  const void* args;
  int64_t first_row, end_row, first_token, end_token;
};
