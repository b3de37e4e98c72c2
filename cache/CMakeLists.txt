qj_add_layer()
target_link_libraries(qj_cache PUBLIC qj_platform PRIVATE qj::xxhash qj::fmt)
