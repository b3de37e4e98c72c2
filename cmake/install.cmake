# Installs the library, its headers, the command with its completion, a CMake package and a pkg-config file.
# The tree may then be moved.
include(CMakePackageConfigHelpers)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_BINDIR} OUTPUT_VARIABLE bin_to_lib)
set_target_properties(quantjit_command PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
install(TARGETS quantjit EXPORT quantjit)
install(TARGETS quantjit_command)
install(DIRECTORY include/quantjit TYPE INCLUDE)
install(FILES LICENSE NOTICE TYPE DOC)
install(FILES tools/completion/quantjit.bash RENAME quantjit
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES tools/completion/quantjit.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
install(FILES tools/completion/quantjit.zsh RENAME _quantjit DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions)

# The library has no dependency that its users must find, so its exported target is the whole package.
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/quantjit)
install(EXPORT quantjit NAMESPACE quantjit:: FILE quantjitConfig.cmake DESTINATION ${package})
write_basic_package_version_file(quantjitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/quantjitConfigVersion.cmake DESTINATION ${package})

cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE lib_to_include)
configure_file(cmake/quantjit.pc.in quantjit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/quantjit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
