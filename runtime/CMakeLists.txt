qj_add_layer()
target_include_directories(qj_runtime PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(qj_runtime PRIVATE QUANTJIT_VERSION="${PROJECT_VERSION}")
# The last places to look for NVRTC are beside the code. In the build tree they lead to the wheels that gave the headers,
# and to those that tools/dev fetched for old cards. So no path of this machine is compiled in, to be loaded on another.
foreach(folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  file(MAKE_DIRECTORY ${folder})
  file(REMOVE ${folder}/nvidia)
  if(QUANTJIT_CUDA_INCLUDE)
    file(CREATE_LINK ${QUANTJIT_CUDA_INCLUDE} ${folder}/nvidia SYMBOLIC)
  endif()
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/cuda-12/nvidia ${folder}/nvidia-cu12 SYMBOLIC)
endforeach()
# Its sums lie on the stack, and so large a frame must not step over the guard page.
set_property(SOURCE host/matmul.cpp PROPERTY COMPILE_OPTIONS -fstack-clash-protection)
target_link_libraries(qj_runtime
  PUBLIC qj_codegen qj_cache qj_platform qj::cuda_headers
  PRIVATE qj::llvm qj::spdlog nlohmann_json::nlohmann_json)

add_library(quantjit SHARED $<TARGET_OBJECTS:qj_runtime>)
add_library(quantjit::quantjit ALIAS quantjit)
target_link_libraries(quantjit PRIVATE qj_runtime)
qj_link_portably(quantjit)
target_include_directories(quantjit INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# With nodelete, dlclose leaves the code in place for the threads and thread-local destructors that still need it.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(quantjit PRIVATE
  LINKER:--version-script=${exports},--no-undefined,--as-needed,-z,nodelete)
set_target_properties(quantjit PROPERTIES LINK_DEPENDS ${exports} SOVERSION ${PROJECT_VERSION_MAJOR})
