// QUANTJIT_CPU_SHARE=auto: how many experts the CPU takes, from what like calls have measured.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "runtime/offload/census.hpp"

namespace qj::offload {

/// Seconds for each unit of some work, over the last few calls.
class Rate {
 public:
  void record(double seconds, double units);
  /// A first call also pays for page faults and sleeping threads.
  [[nodiscard]] bool is_known() const { return count_ >= 2; }
  /// By the median of the last three, so that one call which was held up changes nothing.
  [[nodiscard]] double seconds(double units) const;
  [[nodiscard]] double least_seconds(double units) const;
  /// The next sample is to stand for all before it.
  void expire() { is_stale_ = true; }

 private:
  std::array<double, 8> samples_{};  // the latest first
  std::size_t count_ = 0;
  bool is_stale_ = false;
};

struct Decision {
  int cpu_experts = 0;
  std::string_view reason;
  // Expected, if they are known.
  double seconds = 0;
  double seconds_alone = 0;
};

/// Serves the calls of one kernel whose token counts are within a factor of two. A call is expected to take as long as
/// the slower of its two sides, and then as long as merging does. Each rate is measured at the share in use, fixed
/// costs and contention for memory included, so the share settles where both sides end together.
class Balance {
 public:
  /// With `combined_slots` above 1, the CPU returns one row for that many slots of a token.
  /// `smaller` is of fewer tokens, and has rates to lend. They spare a trial of the CPU if they rule a share out.
  Decision decide(const Census& census, int combined_slots, Balance* smaller = nullptr);
  [[nodiscard]] bool has_rates_to_lend() const;
  /// No later call takes a share.
  void record_lack_of_memory() { lacks_memory_ = true; }

  void record_gpu(double seconds, int experts, bool beside_cpu);
  void record_cpu(double seconds, int experts, std::int64_t slots);
  void record_merge(double seconds, std::int64_t rows) { merge_.record(seconds, static_cast<double>(rows)); }

 private:
  [[nodiscard]] double expected_seconds(const Census& census, int combined_slots, int cpu_experts) const;
  [[nodiscard]] Decision fastest(const Census& census, int combined_slots) const;
  Decision with_rates_of(Balance& smaller, const Census& census, int combined_slots) const;

  Rate alone_;   // of the GPU, for an expert
  Rate beside_;  // the same, while the CPU works
  Rate cpu_;
  Rate merge_;
  bool lacks_memory_ = false;
  int loans_left_ = 0;           // of the CPU's rates, until they are measured again
  bool tried_cpu_last_ = false;  // of the calls that only measured

  // Since the last of those.
  int calls_ = 0;
  double spent_seconds_ = 0;
};

}  // namespace qj::offload
