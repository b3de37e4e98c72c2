// Which experts a call's ids name, and the order in which the CPU would take them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "templates/arguments.cuh"

namespace qj::offload {

/// The CPU's time grows with an expert's slots and a copy's does not, so those with the fewest come first.
class Census {
 public:
  Census(std::span<const std::int32_t> ids, int experts) {
    std::vector<std::int64_t> counts(experts);
    for (const std::int32_t id : ids)
      if (gpu::is_expert(id, experts)) ++counts[id];
    for (int expert = 0; expert < experts; ++expert)
      if (counts[expert] > 0) order_.push_back(expert);
    std::ranges::sort(order_, {}, [&](int expert) { return std::pair(counts[expert], expert); });
    for (const int expert : order_) slots_.push_back(slots_.back() + counts[expert]);
  }

  [[nodiscard]] int routed() const { return static_cast<int>(order_.size()); }
  [[nodiscard]] std::span<const int> order() const { return order_; }
  [[nodiscard]] std::int64_t slots_of_first(int experts) const { return slots_[experts]; }

 private:
  std::vector<int> order_;
  std::vector<std::int64_t> slots_{0};
};

}  // namespace qj::offload
