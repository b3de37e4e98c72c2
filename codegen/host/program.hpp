// The host's kernels as LLVM IR, and how they are called. None depends on N, so shapes of one K share them.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "codegen/host/isa.hpp"
#include "codegen/host/plan.hpp"
#include "codegen/problem.hpp"
#include "templates/activation.cuh"

namespace qj::host {

// The kernels' arguments. Strides count bytes. With experts, a kernel's tokens are slots.

/// The scales of whatever is MXFP8. Either order is a set of strides, so one kernel serves both.
struct Scales {
  Scales(const void* start, gpu::ScaleOrder order, std::int64_t first = 0)
      : bytes(start),
        first_row(first),
        per_row(order.of_row(1)),
        per_32_rows(order.of_row(32)),
        per_128_rows(order.of_row(128)),
        per_4_blocks(order.of_column(4)) {}
  Scales() = default;

  const void* bytes = nullptr;
  std::int64_t first_row = 0;  // which the kernel calls row 0
  std::int64_t per_row = 0, per_32_rows = 0, per_128_rows = 0, per_4_blocks = 0;
};

/// Of a matrix of weights.
struct Rows {
  const std::byte* blocks;
  Scales scales;
};

struct ActivationsArgs {
  const void* x;
  std::int64_t x_stride;
  Scales scales;
  void* records;        // see steps.hpp
  std::int64_t inputs;  // records in a step
};

/// The range's sums go to a row of `sums` for each token, from its start.
struct MultiplyArgs {
  Rows weights;
  const void* next_weights;  // the rows of the next call, which a panel fetches ahead
  const void* records;
  std::int64_t inputs;
  const std::int64_t* sources;  // with experts: each token's row of x, but tiles have a record for each slot
  float* sums;
  std::int64_t sums_stride;  // a panel fills whole vectors, past the last row too; and tiles, past the last token
};

/// The sums of one matrix, and what is applied to them.
struct Projection {
  const float* sums;
  const float* bias;
  float multiplier;
};

struct Output {
  void* y;
  std::int64_t stride;
  std::int64_t adds;  // to what is there
  Scales scales{};
};

struct EpilogueArgs {
  std::array<Projection, 2> projections;  // gate and up, or the first alone
  std::int64_t sums_stride;
  gpu::GateFormula formula;
  const std::int64_t* places;  // null, or each token's row of y
  Output output;
};

struct CombineArgs {
  const float* slots;  // [tokens, top_k, n]
  const std::int32_t* ids;
  const float* slot_weights;
  std::int64_t experts;
  std::int64_t top_k;
  std::int64_t n;
  Output output;
};

struct QuantizeArgs {
  const void* x;
  std::int64_t x_stride;
  Output output;
};

struct DequantizeArgs {
  Rows weights;
  void* y;
  float multiplier;
};

/// Every kernel does the part of its job that lies in a range of rows and a range of tokens. One that writes MXFP8
/// takes whole blocks of rows.
using Entry = void (*)(const void* args, std::int64_t first_row, std::int64_t end_row, std::int64_t first_token,
                       std::int64_t end_token);

struct Program {
  /// Of its function. For one instruction set, programs of the same name are the same.
  std::string name;
  std::function<std::string()> write;
};

/// From x to records. Its first row is the place of its first token's record.
Program activations_program(const Problem& problem, const Isa& isa, Rounding rounding);
/// From records to sums. Any plan but a stream takes at most its own rows, and kPanelTokens tokens, in a call.
Program multiply_program(const Problem& problem, const Isa& isa, const Plan& plan);
/// From sums to y, or to f32 slots if they are to be combined.
Program epilogue_program(const Problem& problem, const Isa& isa);
/// From slots to y.
Program combine_program(const Problem& problem, const Isa& isa);
/// From x to MXFP8. Its rows are places along K.
Program quantize_program(const Problem& problem, const Isa& isa);
/// Writes the first row of its range, alone, to y.
Program dequantize_program(const Problem& problem, const Isa& isa);

}  // namespace qj::host
