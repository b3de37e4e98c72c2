# A build that pip has started: it names all the missing system libraries at once, and takes CUDA's headers from the
# wheels among its build requirements.
file(STRINGS ${CMAKE_CURRENT_LIST_DIR}/libraries.txt libraries REGEX "^[^#]")
file(GLOB llvm_includes /usr/lib/llvm-19/include /usr/lib/llvm-[2-9][0-9]/include)
set(missing "")
foreach(library IN LISTS libraries)
  separate_arguments(library UNIX_COMMAND "${library}")
  list(POP_FRONT library package header)
  unset(folder)
  find_path(folder ${header} PATHS ${llvm_includes} ${LLVM_DIR}/../../../include NO_CACHE)
  if(NOT folder)
    list(APPEND missing ${package})
  endif()
endforeach()
if(missing)
  list(JOIN missing " " missing)
  message(FATAL_ERROR "Building quantjit from source needs system libraries that are missing. On Debian or Ubuntu:\n"
                      "  sudo apt-get install ${missing}\n"
                      "Elsewhere, install their equivalents. A wheel of quantjit needs none of them.")
endif()

if(NOT QUANTJIT_CUDA_INCLUDE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "from importlib.metadata import distribution; print(distribution('nvidia-cuda-nvrtc').locate_file('nvidia'))"
    OUTPUT_VARIABLE wheels OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # Without build isolation there may be no such wheel, and a toolkit then serves.
  set(QUANTJIT_CUDA_INCLUDE "${wheels}")
endif()
