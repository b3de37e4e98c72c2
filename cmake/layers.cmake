# Makes the current folder the static library qj_<folder>, of all the sources below it. Its headers are included as
# "<folder>/name.hpp" through a directory that holds only this layer, so including a layer without linking it fails.
function(qj_add_layer)
  get_filename_component(layer ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(qj_${layer} STATIC ${sources} ${ARGN})
  set(root ${PROJECT_BINARY_DIR}/layers/${layer})
  file(MAKE_DIRECTORY ${root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${layer} SYMBOLIC)
  target_include_directories(qj_${layer} PUBLIC ${root})
endfunction()
