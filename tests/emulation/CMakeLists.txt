# Stand-ins for the driver, NVRTC and cuBLAS that run GPU kernels on the CPU. See docs/emulation.md.
# The target qj_emulation builds them, and the variables in QJ_EMULATION_ENVIRONMENT select them.
find_package(Boost REQUIRED CONFIG COMPONENTS context)
set(folder ${PROJECT_BINARY_DIR}/emulation)

# Without instructions for f16 and FMA, emulation is several times slower.
include(CheckCXXSourceRuns)
check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("x86-64-v3"); }]] QJ_HOST_HAS_AVX2)
set(host_architecture -march=native)
if(QJ_HOST_HAS_AVX2)
  set(host_architecture -march=x86-64-v3)
  set(QJ_HOST_VECTORS ${host_architecture} PARENT_SCOPE)
endif()

file(GLOB sources CONFIGURE_DEPENDS driver/*.cpp machine/*.cpp)
add_library(qj_emulated_driver SHARED ${sources})
target_include_directories(qj_emulated_driver PRIVATE . ${PROJECT_SOURCE_DIR}/templates)
target_link_libraries(qj_emulated_driver PRIVATE Boost::context fmt::fmt qj::cuda_headers ${CMAKE_DL_LIBS})
target_compile_options(qj_emulated_driver PRIVATE
  ${host_architecture} -fno-plt -fno-strict-aliasing -fno-semantic-interposition -Wno-psabi)
set_target_properties(qj_emulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${folder})

# The stand-in's minor version is a digest of all that shapes its output, and is far above any real one.
set(shaping primitives.cuh tcgen05_primitives.cuh machine/instructions.hpp machine/tcgen05_instructions.hpp
            image.hpp host_compiler.cpp nvrtc.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shaping})
set(digest "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${host_architecture}")
foreach(file IN LISTS shaping)
  file(READ ${file} text)
  string(SHA1 digest "${digest}${text}")
endforeach()
string(SUBSTRING ${digest} 0 7 digest)
math(EXPR minor "0x1${digest} * 2")
math(EXPR sanitized_minor "${minor} + 1")

# Two major versions, to test the choice between them. Like the real one, each needs its builtins beside it.
add_custom_target(qj_emulation DEPENDS qj_emulated_driver)
foreach(major 12 13)
  add_library(qj_emulated_nvrtc_${major} MODULE nvrtc.cpp host_compiler.cpp)
  target_link_libraries(qj_emulated_nvrtc_${major} PRIVATE qj::cuda_headers)
  target_compile_options(qj_emulated_nvrtc_${major} PRIVATE -O0)
  target_compile_definitions(qj_emulated_nvrtc_${major} PRIVATE
    QJ_MAJOR=${major} QJ_MINOR=${minor} QJ_HOST_COMPILER="${CMAKE_CXX_COMPILER}"
    QJ_HOST_ARCHITECTURE="${host_architecture}"
    QJ_EMULATION_SOURCES="${CMAKE_CURRENT_SOURCE_DIR}" QJ_EMULATION_DRIVER="${folder}/libcuda.so.1")
  set_target_properties(qj_emulated_nvrtc_${major} PROPERTIES
    OUTPUT_NAME nvrtc SUFFIX .so.${major} LIBRARY_OUTPUT_DIRECTORY ${folder}/nvrtc)
  foreach(version ${major}.${minor} ${major}.${sanitized_minor})
    add_custom_command(TARGET qj_emulated_nvrtc_${major} POST_BUILD
      COMMAND ${CMAKE_COMMAND} -E create_symlink libnvrtc.so.${major} ${folder}/nvrtc/libnvrtc-builtins.so.${version})
  endforeach()

  add_library(qj_emulated_cublas_${major} MODULE cublas.cpp)
  target_link_libraries(qj_emulated_cublas_${major} PRIVATE qj::cuda_headers qj_emulated_driver)
  target_include_directories(qj_emulated_cublas_${major} PRIVATE ${PROJECT_SOURCE_DIR}/templates)
  target_compile_definitions(qj_emulated_cublas_${major} PRIVATE QJ_MAJOR=${major})
  set_target_properties(qj_emulated_cublas_${major} PROPERTIES
    OUTPUT_NAME cublas SUFFIX .so.${major} LIBRARY_OUTPUT_DIRECTORY ${folder})
  add_dependencies(qj_emulation qj_emulated_nvrtc_${major} qj_emulated_cublas_${major})
endforeach()

set(QJ_EMULATION_ENVIRONMENT LD_LIBRARY_PATH=${folder} QUANTJIT_NVRTC=${folder}/nvrtc PARENT_SCOPE)
