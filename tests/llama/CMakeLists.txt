# What the tests of the llama.cpp backend load, all in build/llama: the host, the backend, and two stand-ins.
set(QUANTJIT_TEST_LLAMA_CPP "" CACHE PATH "The llama.cpp source tree that the backend is tested against")
if(NOT QUANTJIT_TEST_LLAMA_CPP)
  return()
endif()
set(tree ${QUANTJIT_TEST_LLAMA_CPP})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/llama)

# Only ggml is built here, and hardly optimized. The full tests go on to build the programs.
include(ExternalProject)
ExternalProject_Add(qj_llama_host
  SOURCE_DIR ${tree} BINARY_DIR ${PROJECT_BINARY_DIR}/llama/host
  CMAKE_ARGS --log-level=WARNING -DBUILD_SHARED_LIBS=ON -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS_RELEASE=-O1
             -DCMAKE_CXX_FLAGS_RELEASE=-O0 -DGGML_LLAMAFILE=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
             -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_ALL_WARNINGS=OFF -DCMAKE_SUPPRESS_REGENERATION=ON
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --target ggml
  INSTALL_COMMAND "")

qj_add_llama_backend(qj_llama_backend ${tree})

add_library(qj_llama_cuda MODULE cuda_stand_in.cpp)
target_include_directories(qj_llama_cuda SYSTEM PRIVATE ${tree}/ggml/include ${tree}/ggml/src)
target_link_libraries(qj_llama_cuda PRIVATE qj::cuda_headers qj_emulated_driver Threads::Threads)
target_compile_options(qj_llama_cuda PRIVATE -O0)
add_dependencies(qj_llama_cuda qj_emulation)

add_library(qj_llama_other_release MODULE other_release.c)
