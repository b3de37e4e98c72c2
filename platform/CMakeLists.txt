qj_add_layer()
target_link_libraries(qj_platform PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
