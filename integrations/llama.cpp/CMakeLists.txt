# The backend for llama.cpp. See docs/llama-cpp.md.
include(backend.cmake)

set(QUANTJIT_LLAMA_CPP "" CACHE PATH "A llama.cpp source tree to build the backend for")
if(QUANTJIT_LLAMA_CPP)
  qj_add_llama_backend(ggml-quantjit ${QUANTJIT_LLAMA_CPP})
endif()
