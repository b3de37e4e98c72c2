# One Catch2 program per folder, built from all its sources, and pytest for every test_*.py. See docs/testing.md.
find_package(Catch2 REQUIRED)
find_program(QUANTJIT_TEST_PYTHON python3 HINTS ${PROJECT_BINARY_DIR}/venv/bin DOC "A Python with the test packages")

add_library(qj_test_support STATIC support/main.cpp)
target_include_directories(qj_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(qj_test_support PUBLIC Catch2::Catch2 qj::fmt Threads::Threads ${CMAKE_DL_LIBS})
# Catch2's macros take several times as long to optimize as the tests take to run.
target_compile_options(qj_test_support PUBLIC -O0)

# qj_add_test(NAME [ENVIRONMENT VAR=value...] COMMAND program args...) runs with no settings but those given, and with
# an empty cache. A test that can skip as a whole says SKIPPABLE.
function(qj_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "SKIPPABLE" "" "ENVIRONMENT;COMMAND")
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/tests/support/isolated ${arg_ENVIRONMENT} ${arg_COMMAND})
  if(arg_SKIPPABLE)
    set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 4)
  endif()
endfunction()

if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(emulation)
endif()

add_subdirectory(llama)

function(qj_add_test_program folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE qj_test_support nlohmann_json::nlohmann_json)
  foreach(layer IN LISTS ARGN)
    if(TARGET ${layer})
      target_link_libraries(test_${folder} PRIVATE ${layer})
    endif()
  endforeach()
  target_compile_definitions(test_${folder} PRIVATE QJ_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                                                    QJ_BINARY_DIR="${PROJECT_BINARY_DIR}")
  qj_add_test(${folder} COMMAND $<TARGET_FILE:test_${folder}>)
endfunction()

qj_add_test_program(platform qj_platform)
qj_add_test_program(cache qj_cache qj_platform)
qj_add_test_program(codegen qj_codegen)
qj_add_test_program(runtime qj_runtime qj_codegen qj_cache qj_platform)
target_sources(test_runtime PRIVATE operations/harness/mxfp8.cpp)
set_source_files_properties(runtime/arm_emulator.cpp PROPERTIES COMPILE_DEFINITIONS QJ_LLC="${LLVM_TOOLS_BINARY_DIR}/llc")
add_library(qj_kernel_server OBJECT EXCLUDE_FROM_ALL arm/kernel_server.c)  # for the linter; its test builds it for Arm
qj_add_test_program(tools qj_tools quantjit::quantjit)
qj_add_test_program(operations quantjit::quantjit qj_codegen)  # the descriptions say where test weights keep scales
# The two large programs precompile their common headers, unless ccache or its like is in use, which would then cache
# nothing. A file with options of its own just reads the headers.
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  foreach(program test_runtime test_operations)
    target_precompile_headers(${program} PRIVATE
      support/catch.hpp <filesystem> <functional> <map> <optional> <set> <span> <fmt/format.h>)
    target_compile_options(${program} PRIVATE -Wno-error=invalid-pch)
  endforeach()
endif()

# The operations run on each kind of device. Their harness does the arithmetic, and includes no Catch2.
file(GLOB harness CONFIGURE_DEPENDS operations/harness/*.cpp)
set_source_files_properties(${harness} PROPERTIES
  COMPILE_OPTIONS "-O2;-ffp-contract=off;${QJ_HOST_VECTORS}" SKIP_PRECOMPILE_HEADERS ON)
set_tests_properties(operations PROPERTIES ENVIRONMENT QUANTJIT_TEST_DEVICE=cpu)
qj_add_test(operations-gpu SKIPPABLE ENVIRONMENT QUANTJIT_TEST_DEVICE=cuda:0 COMMAND $<TARGET_FILE:test_operations>)
if(QJ_EMULATION_ENVIRONMENT)
  add_dependencies(test_operations qj_emulation)
  add_dependencies(test_runtime qj_emulation)
  include(emulation/runs.cmake)
endif()

file(GLOB_RECURSE scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
list(FILTER scripts EXCLUDE REGEX ^python/)
foreach(script IN LISTS scripts)
  qj_add_test(${script}
    ENVIRONMENT QUANTJIT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/quantjit QUANTJIT_TEST_PYTHON=${QUANTJIT_TEST_PYTHON}
                QUANTJIT_TEST_LIBRARY=$<TARGET_FILE:quantjit> QUANTJIT_TEST_SANITIZER=${sanitizer}
    COMMAND ${QUANTJIT_TEST_PYTHON} -B -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${script})
endforeach()

# The Python package's tests share one process, and its children share its bytecode, since torch is slow to import.
qj_add_test(python
  ENVIRONMENT QUANTJIT_LIBRARY=$<TARGET_FILE:quantjit> QUANTJIT_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/quantjit
              QUANTJIT_TEST_EMULATION=${PROJECT_BINARY_DIR}/emulation PYTHONPATH=${PROJECT_SOURCE_DIR}/integrations/python
              PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/bytecode
  COMMAND ${QUANTJIT_TEST_PYTHON} -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/python)
set_tests_properties(python PROPERTIES COST 100)
