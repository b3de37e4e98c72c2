// Runs on AArch64, under qemu, and calls kernels for a test on x86: see tests/runtime/arm_emulator.hpp.
// Its standard input is a socket, and its standard output the shared memory.
#include "kernel_server.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

extern void (*const kernels[])(const void*, int64_t, int64_t, int64_t, int64_t);

int main(void) {
  void* const wanted = (void*)kSharedAddress;
  if (mmap(wanted, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, STDOUT_FILENO, 0) != wanted) return 1;
  for (struct KernelCall call; recv(STDIN_FILENO, &call, sizeof call, MSG_WAITALL) == sizeof call;) {
    kernels[call.kernel](call.args, call.first_row, call.end_row, call.first_token, call.end_token);
    if (send(STDIN_FILENO, "", 1, 0) != 1) return 1;
  }
  return 0;
}
