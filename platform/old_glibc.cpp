// Stands in for arc4random, which came with glibc 2.36. The static LLVM and libstdc++ call it, and would so keep the
// binaries off older systems. cmake/portable.cmake sends those calls here.
#include <sys/random.h>

#include <cstdint>
#include <cstdlib>

extern "C" std::uint32_t __wrap_arc4random() {
  std::uint32_t value = 0;
  if (getentropy(&value, sizeof value) != 0) std::abort();  // as glibc's does
  return value;
}
