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

/// A share that is only to measure: small, but not so small that the time to wake the threads is all that it shows.
int trial_share(int routed) { return std::max(routed / 8, std::min((routed + 1) / 2, 4)); }

double cpu_work(int experts, std::int64_t slots) { return kSlotsPerExpert * experts + static_cast<double>(slots); }

}  // namespace

void Rate::record(double seconds, double units) {
  std::shift_right(samples_.begin(), samples_.end(), 1);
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
}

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

Decision Balance::decide(const Census& census, int combined_slots) {
  constexpr std::string_view kMeasuringCopies = "auto is measuring the copies";
  constexpr std::string_view kMeasuringCpu = "auto is measuring the CPU";
  const int trial = trial_share(census.routed());
  if (!alone_.is_known()) return {0, kMeasuringCopies};
  if (!cpu_.is_known() || !merge_.is_known()) return {trial, kMeasuringCpu};

  const auto expected = [&](int cpu_experts) { return expected_seconds(census, combined_slots, cpu_experts); };
  const double alone = expected(0);
  Decision best{0, "auto finds that no share pays", alone, alone};
  for (int cpu_experts = 1; cpu_experts <= census.routed(); ++cpu_experts)
    if (const double seconds = expected(cpu_experts); seconds < std::min(best.seconds, (1 - kLeastGain) * alone))
      best = {cpu_experts, "auto finds that the fastest", seconds, alone};

  const int other = best.cpu_experts == 0 || (best.cpu_experts < trial && !tried_cpu_last_) ? trial : 0;
  spent_seconds_ += best.seconds;
  if (++calls_ < kCallsBetweenMeasuring || expected(other) - best.seconds > kMeasuringBudget * spent_seconds_)
    return best;
  calls_ = 0;
  spent_seconds_ = 0;
  tried_cpu_last_ = other > 0;
  if (tried_cpu_last_)
    for (Rate* rate : {&beside_, &cpu_, &merge_}) rate->expire();
  return {other, other == 0 ? kMeasuringCopies : kMeasuringCpu, expected(other), alone};
}

}  // namespace qj::offload
