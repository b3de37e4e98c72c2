// What a kernel is written for. Token count, strides, bias and beta are launch arguments, and are not part of it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/format.hpp"
#include "templates/mxfp8.cuh"

namespace qj {

enum class Operation : std::uint8_t { matmul, pack, unpack, dequantize, quantize };

enum class Activation : std::uint8_t { none, swiglu, geglu, swiglu_clamped };

/// The largest k, rows of a matrix, and count of tokens or slots. Each fits 32 bits with room for rounding up; their
/// products need 64.
inline constexpr std::int64_t kMaxExtent = std::int64_t{1} << 24;

/// A further weight on a matmul's input.
struct Sibling {
  const Format* format;
  std::int64_t n;

  bool operator==(const Sibling&) const = default;
};

/// Fields that the operation does not use keep their defaults, so that equal work compares equal.
struct Problem {
  Operation operation = Operation::matmul;
  const Format* format = nullptr;  // null to quantize
  std::int64_t k = 0;
  std::int64_t n = 0;
  bool packed = false;
  FloatType input = FloatType::f32;
  FloatType output = FloatType::f32;

  // A gated matmul has `n` rows of gate and `n` of up.
  Activation activation = Activation::none;
  const Format* up_format = nullptr;  // if gated: equal to `format`, unless they are mixed
  bool fused_weight = false;

  int experts = 0;
  int top_k = 0;
  bool combine = false;

  // Of whatever is MXFP8.
  bool tiled_weight_scales = false;
  bool tiled_input_scales = false;
  bool tiled_output_scales = false;
  /// Unpacked, but with each matrix's scales after its codes. It is what a backend may make of a packed problem.
  bool joined = false;

  std::vector<Sibling> siblings{};

  [[nodiscard]] bool gated() const { return activation != Activation::none; }
  [[nodiscard]] bool mixed() const { return gated() && up_format != format; }
  /// In each weight, and the rows of each.
  [[nodiscard]] int matrices() const { return experts > 0 ? experts : 1; }
  [[nodiscard]] std::int64_t matrix_rows() const { return fused_weight ? 2 * n : n; }
  /// Of each token, and the rows of y that it has.
  [[nodiscard]] int slots() const { return top_k > 0 ? top_k : 1; }
  [[nodiscard]] int output_rows() const { return combine ? 1 : slots(); }

  [[nodiscard]] bool scaled_input() const { return input == FloatType::e4m3; }
  [[nodiscard]] bool scaled_output() const { return output == FloatType::e4m3; }
  [[nodiscard]] gpu::ScaleOrder weight_scales() const { return {scale_columns(k), tiled_weight_scales}; }
  [[nodiscard]] gpu::ScaleOrder input_scales() const { return {scale_columns(k), tiled_input_scales}; }
  [[nodiscard]] gpu::ScaleOrder output_scales() const {
    return {scale_columns(operation == Operation::quantize ? k : n), tiled_output_scales};
  }
  static int scale_columns(std::int64_t width) { return static_cast<int>(width / gpu::kScaledCodes); }

  /// Unpacked, and without scales that are kept apart.
  [[nodiscard]] std::int64_t row_bytes() const { return format->bytes_in_line(k); }
  /// Likewise, of the first weight with all its experts.
  [[nodiscard]] std::int64_t weight_bytes() const { return matrices() * matrix_rows() * row_bytes(); }
  /// Of one matrix of the first weight: the scales that are kept apart, and all that it takes when joined.
  [[nodiscard]] std::int64_t scale_bytes() const {
    return format->scales_apart ? weight_scales().bytes(static_cast<int>(matrix_rows())) : 0;
  }
  [[nodiscard]] std::int64_t joined_bytes() const { return (matrix_rows() * row_bytes() + scale_bytes() + 15) & -16; }
  bool operator==(const Problem&) const = default;
};

enum class Accumulate : std::uint8_t { automatic, f32, f16 };

/// What the user asks of a planner.
struct Preferences {
  Accumulate accumulate = Accumulate::automatic;  // the sums of f16 MMA
  bool int8 = true;                               // activations may be rounded to 8 bits
  int max_token_tile = 0;                         // 0, or a cap that no plan fits, is no cap
  bool checked = false;                           // the families that need `quantjit check` have passed it

  bool operator==(const Preferences&) const = default;
};

constexpr int bytes_of(FloatType type) { return type == FloatType::f32 ? 4 : type == FloatType::e4m3 ? 1 : 2; }
std::string_view name_of(FloatType type);
std::string_view name_of(Operation operation);
std::string_view name_of(Activation activation);
/// "matmul Q4_K 4096x12288 packed f32->f32", "matmul Q4_K+Q6_K 2048x768x128x8 packed f32->f16 swiglu combine"
/// Siblings follow the shape, as in "4096x4096 +Q4_K:1024 +Q6_K:1024".
std::string describe(const Problem& problem);
/// Whether a plan's line has every word of an override, in any order.
bool plan_matches(std::string_view line, std::string_view wanted);

template <class Integer>
constexpr Integer ceil_div(Integer count, std::type_identity_t<Integer> size) {
  return (count + size - 1) / size;
}

template <class Integer>
constexpr Integer round_up(Integer count, std::type_identity_t<Integer> size) {
  return ceil_div(count, size) * size;
}

}  // namespace qj
