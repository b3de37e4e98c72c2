# Links a target so that it needs only glibc and libgcc_s, in versions as old as this toolchain allows. With a libstdc++
# of its own, the library also loads into a process that has an older one, as a Conda Python often does.
function(qj_link_portably target)
  target_link_options(${target} PRIVATE
    -static-libstdc++ LINKER:--gc-sections,--wrap=arc4random,--undefined=__wrap_arc4random)
  target_link_libraries(${target} PRIVATE qj_platform gcc)  # older libgcc_s have no conversions for f16
endfunction()
