file(GLOB headers CONFIGURE_DEPENDS *.cuh)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${headers}" -DOUTPUT=${embedded} -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${headers} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)
qj_add_layer(${embedded})
