#include "runtime/offload/balance.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace qj::offload {
namespace {

/// Reading and decoding an expert takes the CPU about as long as multiplying it by this many slots. It only shapes the
/// estimate between shares; the scale is measured.
constexpr double kSlotsPerExpert = 16;
/// A smaller gain is within the estimates' error, and is not worth every core.
constexpr double kLeastGain = 0.03;
/// The side that is not in use is measured again, for this part of the time at most.
constexpr double kMeasuringBudget = 0.01;
constexpr int kCallsBetweenMeasuring = 16;
/// A rate that is not measured again may have been unlucky. After this many calls, a trial is a small part of their
/// time.
constexpr int kMostLoans = 4096;

/// A share that is only to measure: small, but not so small that the time to wake the threads is all that it shows.
int trial_share(int routed) { return std::max(routed / 8, std::min((routed + 1) / 2, 4)); }

double cpu_work(int experts, std::int64_t slots) { return kSlotsPerExpert * experts + static_cast<double>(slots); }

}  // namespace

void Rate::record(double seconds, double units) {
  std::ranges::rotate(samples_, samples_.end() - 1);
  samples_.front() = seconds / units;
  ++count_;
  if (std::exchange(is_stale_, false) || count_ == 1) samples_.fill(samples_.front());
  if (count_ == 2) samples_.fill(least_seconds(1));
}

double Rate::seconds(double units) const {
  const auto [low, high] = std::minmax(samples_[0], samples_[1]);
  return std::clamp(samples_[2], low, high) * units;
}

double Rate::least_seconds(double units) const { return std::ranges::min(samples_) * units; }

void Balance::record_gpu(double seconds, int experts, bool beside_cpu) {
  (beside_cpu ? beside_ : alone_).record(seconds, experts);
}

void Balance::record_cpu(double seconds, int experts, std::int64_t slots) {
  cpu_.record(seconds, cpu_work(experts, slots));
  // With fewer slots, fixed costs make the CPU seem slower than it would be on more.
  loans_left_ = static_cast<double>(slots) >= kSlotsPerExpert * experts ? kMostLoans : 0;
}

bool Balance::has_rates_to_lend() const { return loans_left_ > 0 && cpu_.is_known() && merge_.is_known(); }

double Balance::expected_seconds(const Census& census, int combined_slots, int cpu_experts) const {
  // A share has to beat the GPU at its best, or noise alone would make one seem to pay.
  if (cpu_experts == 0) return alone_.least_seconds(census.routed());
  const std::int64_t slots = census.slots_of_first(cpu_experts);
  const auto all_slots = static_cast<double>(census.slots_of_first(census.routed()));
  const double rows =
      all_slots / combined_slots * (1 - std::pow(1 - static_cast<double>(slots) / all_slots, combined_slots));
  const double gpu = (beside_.is_known() ? beside_ : alone_).seconds(census.routed() - cpu_experts);
  return std::max(gpu, cpu_.seconds(cpu_work(cpu_experts, slots))) + merge_.seconds(rows);
}

Decision Balance::fastest(const Census& census, int combined_slots) const {
  const double alone = expected_seconds(census, combined_slots, 0);
  Decision best{0, "auto finds that no share pays", alone, alone};
  for (int cpu_experts = 1; cpu_experts <= census.routed(); ++cpu_experts)
    if (const double seconds = expected_seconds(census, combined_slots, cpu_experts);
        seconds < std::min(best.seconds, (1 - kLeastGain) * alone))
      best = {cpu_experts, "auto finds that the fastest", seconds, alone};
  return best;
}

Decision Balance::with_rates_of(Balance& smaller, const Census& census, int combined_slots) const {
  --smaller.loans_left_;
  Balance guess = *this;
  guess.cpu_ = smaller.cpu_;
  guess.merge_ = smaller.merge_;
  return guess.fastest(census, combined_slots);
}

Decision Balance::decide(const Census& census, int combined_slots, Balance* smaller) {
  constexpr std::string_view kMeasuringCopies = "auto is measuring the copies";
  constexpr std::string_view kMeasuringCpu = "auto is measuring the CPU";
  const int trial = trial_share(census.routed());
  if (lacks_memory_) return {0, "auto ran out of memory for a share"};
  if (!alone_.is_known()) return {0, kMeasuringCopies};
  if (!cpu_.is_known() || !merge_.is_known()) {
    if (smaller != nullptr && with_rates_of(*smaller, census, combined_slots).cpu_experts == 0)
      return {0, "auto finds from fewer tokens that no share pays"};
    return {trial, kMeasuringCpu};
  }

  const Decision best = fastest(census, combined_slots);
  // A side that has too little to be measured takes turns with the GPU alone.
  int other = 0;
  if (best.cpu_experts == 0 || (best.cpu_experts < trial && !tried_cpu_last_))
    other = trial;
  else if (best.cpu_experts == census.routed() && !tried_cpu_last_)
    other = census.routed() - trial;
  const double other_seconds = expected_seconds(census, combined_slots, other);
  spent_seconds_ += best.seconds;
  if (++calls_ < kCallsBetweenMeasuring || other_seconds - best.seconds > kMeasuringBudget * spent_seconds_)
    return best;
  calls_ = 0;
  spent_seconds_ = 0;
  tried_cpu_last_ = other > 0;
  if (tried_cpu_last_) beside_.expire();
  if (other < best.cpu_experts) return {other, kMeasuringCopies, other_seconds, best.seconds_alone};
  cpu_.expire();
  merge_.expire();
  return {other, kMeasuringCpu, other_seconds, best.seconds_alone};
}

}  // namespace qj::offload
