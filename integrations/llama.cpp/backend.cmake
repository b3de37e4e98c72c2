# qj_add_llama_backend(TARGET TREE) builds libggml-quantjit.so for the programs of a llama.cpp tree, or of a ggml tree.
function(qj_add_llama_backend target tree)
  find_path(ggml src/ggml-backend-impl.h PATHS ${tree}/ggml ${tree} NO_DEFAULT_PATH NO_CACHE)
  if(NOT ggml)
    message(FATAL_ERROR "${tree} is not the source of llama.cpp: it has no ggml/src/ggml-backend-impl.h")
  endif()

  # As the tree's own build finds what ggml_version() and ggml_commit() give.
  file(STRINGS ${ggml}/CMakeLists.txt version REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM version REPLACE "[^0-9]" "")
  list(JOIN version . version)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${ggml}
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT commit)
    set(commit unknown)
  endif()

  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${here}/*.cpp)
  add_library(${target} MODULE ${sources})
  target_include_directories(${target} PRIVATE ${here})
  target_include_directories(${target} SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
  target_compile_definitions(${target} PRIVATE QJ_GGML_VERSION="${version}" QJ_GGML_COMMIT="${commit}")
  # ggml is not linked. Its symbols come from the program, so a mismatch can never load a second copy of it.
  target_link_libraries(${target} PRIVATE quantjit::quantjit nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
  # ggml's devices keep pointers to our functions, even if the program unloads us.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ggml-quantjit)
endfunction()
