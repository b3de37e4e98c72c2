qj_add_layer()
target_link_libraries(qj_codegen PUBLIC qj_templates qj::fmt PRIVATE qj::llvm)
