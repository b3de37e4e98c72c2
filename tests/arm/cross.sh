#!/usr/bin/env bash
# cross.sh BUILD [CASES]: builds the library for AArch64 in BUILD/arm, with the CUDA headers of the native
# build in BUILD, and runs test_operations under qemu: on a CPU with dot products, and on one without.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
native=$(realpath "$1")
build=$native/arm
sysroot=$build/sysroot
cases=${2:-[smoke],[first]}

cached() { sed -n "s/^$1:[A-Z]*=//p" "$native/CMakeCache.txt"; }

# All else is headers, which serve any architecture. Catch2's package has a name for each release.
catch2=$(dpkg-query --search "$(cached Catch2_DIR)/Catch2Config.cmake")
"$here/sysroot.sh" "$sysroot" llvm-19{,-dev,-linker-tools,-runtime,-tools} libllvm19 libzstd-dev zlib1g-dev "${catch2%%:*}"

cmake -S "$here/../.." -B "$build" -G Ninja --log-level=WARNING \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_PREFIX_PATH="$sysroot/usr" \
  -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DLLVM_DIR="$sysroot/usr/lib/llvm-19/lib/cmake/llvm" -Dfmt_DIR="$(cached fmt_DIR)" \
  -DQUANTJIT_CUDA_INCLUDE="$(cached QUANTJIT_CUDA_INCLUDE)"
cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target quantjit_command test_operations

emulate() { "$here/../support/isolated" qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$@"; }

# check CPU LEVEL: the library must find that level by itself.
check() {
  local problem=(--format Q4_K --shape 256x16 --tokens 1 --as llvm-ir) found named
  found=$(emulate "$1" "$build/bin/quantjit" emit --target cpu "${problem[@]}")
  named=$(emulate "$1" "$build/bin/quantjit" emit --target "$2" "${problem[@]}")
  if [[ $found != "$named" ]]; then echo "the level on a $1 is not $2" >&2 && return 1; fi
  QUANTJIT_TEST_FULL=0 emulate "$1" "$build/bin/test_operations" "$cases"
}

check neoverse-n1 neon-dot
check cortex-a72 portable
