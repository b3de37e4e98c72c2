# The command sees the library as any other program does: through the shared library and its public headers.
qj_add_layer()
find_package(CLI11 REQUIRED)
target_link_libraries(qj_tools
  PUBLIC quantjit::quantjit qj_platform
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)

get_target_property(sources qj_tools SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
set_target_properties(qj_tools PROPERTIES SOURCES "${sources}")

add_executable(quantjit_command main.cpp)
target_link_libraries(quantjit_command PRIVATE qj_tools CLI11::CLI11)
set_target_properties(quantjit_command PROPERTIES OUTPUT_NAME quantjit)
# CLI11 takes a long time to optimize, and runs once.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
