# Which emulated cards run the operations. See docs/emulation.md.

# One for each set of instructions, and so for each form of the kernels. They share the cases out among themselves,
# but each runs all of those for AddressSanitizer.
set(sharing_cards
  "6.0:4:Tesla P100" "6.1:4:Tesla P40" "7.5:4:GeForce RTX 2080 Ti" "8.6:4:GeForce RTX 3090" "9.0:6:H100"
  "12.0:4:GeForce RTX 5090")
# These differ from one of those in their rates and limits, and so in their plans.
set(other_cards
  "7.0:4:Tesla V100" "7.5:4:GeForce GTX 1660" "8.0:4:A100" "8.7:4:Orin" "8.9:4:L40S" "10.0:4:B200" "10.3:4:B300"
  "11.0:4:Thor" "12.1:4:GB10")

# qj_add_emulated_run(KIND CARD COST FILTER [VAR=value...]). Those of higher cost start first.
# The threads wait for the stand-in NVRTC, which compiles like kernels together if it is asked for them at once.
function(qj_add_emulated_run kind card cost filter)
  string(REGEX REPLACE "^([0-9]+)\\.([0-9]).*" "${kind}-sm_\\1\\2" name ${card})
  qj_add_test(${name} ENVIRONMENT ${QJ_EMULATION_ENVIRONMENT} QUANTJIT_TEST_EMULATED=1 QUANTJIT_THREADS=128 ${ARGN}
                      COMMAND $<TARGET_FILE:test_operations> ${filter})
  set_tests_properties(${name} PROPERTIES COST ${cost})
endfunction()

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE sanitizer
                OUTPUT_STRIP_TRAILING_WHITESPACE)
target_compile_definitions(test_runtime PRIVATE QJ_SANITIZER="${sanitizer}")

list(JOIN sharing_cards , all)
foreach(card IN LISTS sharing_cards)
  list(FIND sharing_cards ${card} ordinal)
  qj_add_emulated_run(emulated ${card} 100 ~[sanitizer] QJ_EMULATED_GPUS=${all} QUANTJIT_TEST_DEVICE=cuda:${ordinal})
  qj_add_emulated_run(sanitized ${card} 10 [sanitizer] QJ_EMULATED_GPUS=${card} QUANTJIT_TEST_DEVICE=cuda:0
                      LD_PRELOAD=${sanitizer} ASAN_OPTIONS=detect_leaks=0)
endforeach()
qj_add_emulated_run(tcgen05 "10.0:4:B200" 10 [tcgen05] QJ_EMULATED_GPUS=10.0:4:B200 QUANTJIT_TEST_DEVICE=cuda:0)
foreach(card IN LISTS other_cards)
  qj_add_emulated_run(smoke ${card} 1 [smoke] QJ_EMULATED_GPUS=${card} QUANTJIT_TEST_DEVICE=cuda:0)
endforeach()
