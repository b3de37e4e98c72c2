# Outside libraries. All are linked statically or used as headers, so the one shared library clashes with nothing.
find_package(Threads REQUIRED)
find_package(nlohmann_json REQUIRED)

# qj::fmt
find_package(fmt REQUIRED)
add_library(qj_fmt STATIC ${CMAKE_CURRENT_LIST_DIR}/fmt.cpp)
add_library(qj::fmt ALIAS qj_fmt)
target_include_directories(qj_fmt SYSTEM PUBLIC $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)

# qj::spdlog. Its own header-only target would link the shared fmt.
find_path(SPDLOG_INCLUDE spdlog/spdlog.h REQUIRED)
add_library(qj::spdlog INTERFACE IMPORTED)
target_include_directories(qj::spdlog INTERFACE ${SPDLOG_INCLUDE})
target_compile_definitions(qj::spdlog INTERFACE SPDLOG_FMT_EXTERNAL)
target_link_libraries(qj::spdlog INTERFACE qj::fmt Threads::Threads)

# qj::xxhash
find_path(XXHASH_INCLUDE xxhash.h REQUIRED)
add_library(qj::xxhash INTERFACE IMPORTED)
target_include_directories(qj::xxhash INTERFACE ${XXHASH_INCLUDE})
target_compile_definitions(qj::xxhash INTERFACE XXH_INLINE_ALL)

# qj::llvm. Debian and Ubuntu keep each version in /usr/lib/llvm-N; elsewhere, set LLVM_DIR.
set(oldest_llvm 19)
file(GLOB llvm_prefixes /usr/lib/llvm-19 /usr/lib/llvm-[2-9][0-9])
find_package(LLVM REQUIRED CONFIG HINTS ${llvm_prefixes})
if(LLVM_VERSION_MAJOR LESS oldest_llvm)
  message(FATAL_ERROR "Found LLVM ${LLVM_PACKAGE_VERSION}; install llvm-${oldest_llvm}-dev, or set LLVM_DIR to a newer one")
endif()
llvm_map_components_to_libnames(llvm_libraries linker orcjit passes nativecodegen)

# LLVMSupport names shared libraries: Z3, which nothing here calls, and two compressors, which have static versions.
find_library(ZLIB_ARCHIVE libz.a REQUIRED)
find_library(ZSTD_ARCHIVE libzstd.a REQUIRED)
get_target_property(support_libraries LLVMSupport INTERFACE_LINK_LIBRARIES)
list(FILTER support_libraries EXCLUDE REGEX "z3|ZLIB|zstd")
set_target_properties(LLVMSupport PROPERTIES
  INTERFACE_LINK_LIBRARIES "${support_libraries};${ZLIB_ARCHIVE};${ZSTD_ARCHIVE}")

add_library(qj::llvm INTERFACE IMPORTED)
target_include_directories(qj::llvm INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(qj::llvm INTERFACE ${llvm_libraries})

# qj::cuda_headers: cuda.h and nvrtc.h. The libraries behind them are opened at run time, and never linked.
set(QUANTJIT_CUDA_INCLUDE "" CACHE PATH "A folder with cuda.h and nvrtc.h somewhere below it, if there is no toolkit")
add_library(qj::cuda_headers INTERFACE IMPORTED)
foreach(header cuda nvrtc)
  if(QUANTJIT_CUDA_INCLUDE)
    file(GLOB_RECURSE found ${QUANTJIT_CUDA_INCLUDE}/${header}.h)
    list(TRANSFORM found REPLACE "/[^/]+$" "")
    find_path(${header}_folder ${header}.h PATHS ${found} NO_DEFAULT_PATH NO_CACHE)
  else()
    find_path(${header}_folder ${header}.h HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda
              PATH_SUFFIXES include NO_CACHE)
  endif()
  if(NOT ${header}_folder)
    message(FATAL_ERROR "${header}.h was not found. Install a CUDA toolkit, or NVIDIA's PyPI wheels nvidia-cuda-runtime "
                        "and nvidia-cuda-nvrtc, and pass their folder as -DQUANTJIT_CUDA_INCLUDE.")
  endif()
  target_include_directories(qj::cuda_headers INTERFACE ${${header}_folder})
endforeach()
