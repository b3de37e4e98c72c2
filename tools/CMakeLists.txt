# The command sees the library as any other program does: through the shared library and its public headers.
qj_add_layer()
find_package(CLI11 REQUIRED)
target_link_libraries(qj_tools
  PUBLIC quantjit::quantjit qj_platform
  PRIVATE CLI11::CLI11 qj::fmt nlohmann_json::nlohmann_json)

# The command carries the completion scripts.
set(entries "")
foreach(shell bash zsh fish)
  set(script ${CMAKE_CURRENT_SOURCE_DIR}/completion/quantjit.${shell})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
  file(READ ${script} text)
  string(APPEND entries "Script{\"${shell}\", R\"qj_script(${text})qj_script\"},\n")
endforeach()
file(CONFIGURE OUTPUT scripts.inc CONTENT @entries@ @ONLY)
set_property(SOURCE completion/shells.cpp PROPERTY INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})

get_target_property(sources qj_tools SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
set_target_properties(qj_tools PROPERTIES SOURCES "${sources}")

add_executable(quantjit_command main.cpp)
target_link_libraries(quantjit_command PRIVATE qj_tools CLI11::CLI11)
qj_link_portably(quantjit_command)
set_target_properties(quantjit_command PROPERTIES OUTPUT_NAME quantjit)
# CLI11 takes a long time to optimize, and runs once.
set_source_files_properties(main.cpp completion/complete.cpp PROPERTIES COMPILE_OPTIONS -O0)
