// QUANTJIT_CPU_SHARE=auto, on simulated machines whose best share is found by trying them all.
#include <algorithm>
#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "runtime/offload/balance.hpp"
#include "support/catch.hpp"

namespace qj::test {
namespace {

constexpr int kExperts = 128;

/// In microseconds. The CPU's costs have another shape than the balance assumes.
struct Machine {
  double copy = 40;  // an expert
  double cpu_expert = 20;
  double cpu_slot = 0.6;
  double cpu_start = 60;
  double merge_row = 0.07;

  [[nodiscard]] double gpu(int experts) const { return experts > 0 ? 30 + copy * experts : 0; }
  [[nodiscard]] double cpu(int experts, double slots) const {
    return experts > 0 ? cpu_start + cpu_expert * experts + cpu_slot * slots : 0;
  }
  [[nodiscard]] double time(const offload::Census& census, int taken) const {
    const auto slots = static_cast<double>(census.slots_of_first(taken));
    return std::max(gpu(census.routed() - taken), cpu(taken, slots)) + merge_row * slots;
  }
};

offload::Census routed_at_random(int slots) {
  std::mt19937 random(1);
  std::vector<std::int32_t> ids(slots);
  std::ranges::generate(ids, [&] { return static_cast<std::int32_t>(std::min(random() % kExperts, random() % 200)); });
  return {ids, kExperts};
}

/// The mean time of these calls, over that of the best share.
double run(offload::Balance& balance, const Machine& machine, const offload::Census& census, int calls) {
  double total = 0;
  for (int call = 0; call < calls; ++call) {
    const int taken = balance.decide(census, 1).cpu_experts;
    const std::int64_t slots = census.slots_of_first(taken);
    const double held_up = call % 10 == 0 ? 5 : 1;
    if (const int left = census.routed() - taken; left > 0) balance.record_gpu(machine.gpu(left), left, taken > 0);
    if (taken > 0) {
      balance.record_cpu(held_up * machine.cpu(taken, static_cast<double>(slots)), taken, slots);
      balance.record_merge(machine.merge_row * static_cast<double>(slots), slots);
    }
    total += machine.time(census, taken);
  }
  double best = INFINITY;
  for (int taken = 0; taken <= census.routed(); ++taken) best = std::min(best, machine.time(census, taken));
  return total / calls / best;
}

TEST_CASE("Auto settles near the best share, which may be none or all", "[share]") {
  const int slots = GENERATE(8, 1024, 8192, 65536);
  const Machine machine = GENERATE(Machine{}, Machine{.cpu_expert = 400, .cpu_slot = 40}, Machine{.copy = 600},
                                   Machine{.copy = 60, .cpu_expert = 5, .cpu_start = 260});
  INFO(slots << " slots; copy " << machine.copy << ", CPU " << machine.cpu_expert);
  const offload::Census census = routed_at_random(slots);
  offload::Balance balance;
  run(balance, machine, census, 16);
  CHECK(run(balance, machine, census, 1000) < 1.04);
}

TEST_CASE("Auto follows a CPU that others take, and give back", "[share]") {
  const offload::Census census = routed_at_random(4096);
  const Machine taken{.cpu_expert = 20, .cpu_start = 8000};
  offload::Balance balance;
  for (const Machine& machine : {Machine{}, taken, Machine{}}) {
    run(balance, machine, census, 400);
    CHECK(run(balance, machine, census, 400) < 1.04);
  }
}

TEST_CASE("Auto gives the GPU experts again, once copies beside the CPU are no longer slow", "[share]") {
  const offload::Census census = routed_at_random(1024);
  offload::Balance balance;
  run(balance, Machine{}, census, 16);
  for (int call = 0; call < 3; ++call) balance.record_gpu(5000, 1, true);
  REQUIRE(balance.decide(census, 1).cpu_experts == census.routed());
  run(balance, Machine{}, census, 4000);
  CHECK(run(balance, Machine{}, census, 400) < 1.04);
}

TEST_CASE("Auto tries the CPU unless its rates on fewer tokens rule a share out", "[share]") {
  const auto [machine, pays] = GENERATE(std::pair{Machine{}, true}, std::pair{Machine{.cpu_slot = 8}, false});
  offload::Balance tiny;
  run(tiny, machine, routed_at_random(8), 16);
  CHECK_FALSE(tiny.has_rates_to_lend());  // its time is nearly all fixed costs
  offload::Balance smaller;
  run(smaller, machine, routed_at_random(8192), 16);
  REQUIRE(smaller.has_rates_to_lend());

  const offload::Census census = routed_at_random(65536);
  offload::Balance balance;
  run(balance, machine, census, 2);
  CHECK(balance.decide(census, 1).cpu_experts > 0);
  int trials = 0;
  for (int call = 0; call < 10000 && smaller.has_rates_to_lend(); ++call)
    trials += balance.decide(census, 1, &smaller).cpu_experts > 0 ? 1 : 0;
  CHECK((trials > 0) == pays);
  CHECK_FALSE(smaller.has_rates_to_lend());  // until it measures them again
}

}  // namespace
}  // namespace qj::test
