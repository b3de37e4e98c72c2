// NEON with dot products, under qemu. On Arm itself, it is among the levels that the other tests run.
#ifdef __x86_64__

#include "arm_emulator.hpp"
#include "host_cases.hpp"
#include "support/catch.hpp"

namespace qj::host {

TEST_CASE("NEON multiplies every format, for few tokens and for many", "[arm]") {
  std::vector<Request> requests = every_format(Operation::matmul, 83);
  for (const char* format : {"Q5_1", "Q6_K", "IQ2_S"})
    requests.push_back({{Operation::matmul, find_format(format), 512, 83}, "", {.int8 = false}});
  // Rows of one block, which leave the least room for a load.
  for (const char* format : {"Q5_0", "MXFP4"}) requests.push_back({{Operation::matmul, find_format(format), 32, 83}});

  int turn = 0;
  with_emulated_kernels(arm_levels().back(), requests, [&](const Request& request, const Kernel& kernel) {
    CHECK(kernel.plan(4).starts_with("host-stream"));
    CHECK(kernel.plan(17).starts_with("host-panel"));
    for (const int tokens : {1, 2, 3, 4, 17 + turn++ % 3}) {
      INFO(describe(request.problem) << ", " << tokens << " tokens, " << kernel.plan(tokens));
      const Trial matmul(request.problem, tokens);
      CHECK(matmul.count_wrong(kernel, matmul.run(kernel)) == 0);
    }
  });
}

TEST_CASE("NEON decodes any bits as the reference does", "[arm]") {
  test::Random random(3);
  with_emulated_kernels(arm_levels().back(), every_format(Operation::dequantize, 128),
                        [&](const Request& request, const Kernel& kernel) {
                          INFO(describe(request.problem));
                          CHECK(count_misdecoded(kernel, request.problem, any_bits(request.problem, random)) == 0);
                        });
}

}  // namespace qj::host

#endif
