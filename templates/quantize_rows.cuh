// Quantizes activations to MXFP8.
#pragma once

#include "block.cuh"
#include "inputs.cuh"
#include "scaled_store.cuh"

namespace qj::gpu {

/// Plan: In, kK and kThreads. A job is a stretch of one row.
template <class Plan>
QJ_DEVICE void quantize_rows(const QuantizeArguments& arguments) {
  constexpr int kWidth = 8;
  constexpr int kVectors = kQuantizedPerThread / kWidth;
  constexpr int kRowJobs = divide_up(Plan::kK, kQuantizedPerThread * Plan::kThreads);
  const auto offset = [](int i) { return i * kWidth * Plan::kThreads; };
  allow_next_kernel();
  await_previous_kernel();

  for (i64 job = block_index(); job < i64{arguments.x.tokens} * kRowJobs; job += block_count()) {
    const int token = static_cast<int>(job / kRowJobs);
    const int first = static_cast<int>(job % kRowJobs) * offset(kVectors) + thread_index() * kWidth;
    Loaded<typename Plan::In, kWidth> held[kVectors];
    load_input<Plan::kK, true>(held, arguments.x, token, first, offset);
    QJ_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      Vector<float, kWidth> values;
      QJ_UNROLL
      for (int j = 0; j < kWidth; ++j) values.at[j] = widen(held[i].values().at[j]);
      store_scaled(arguments.y, token, first + offset(i), values, first + offset(i) < Plan::kK);
    }
  }
}

}  // namespace qj::gpu
