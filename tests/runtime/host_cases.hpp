// Problems in every format for the host's kernels, and their judgement against the reference decoder in doubles.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "codegen/field_access.hpp"
#include "codegen/reference.hpp"
#include "codegen/sample.hpp"
#include "host_levels.hpp"

namespace qj::host {

inline std::vector<float> decoded(const Problem& problem, const Bytes& weights) {
  std::vector<float> values(problem.k * problem.n);
  reference_decode(*problem.format, weights.data(), std::ssize(values), values.data());
  return values;
}

inline std::uint8_t* byte_at(Bytes& bytes, std::int64_t offset) {
  return reinterpret_cast<std::uint8_t*>(&bytes[offset]);
}

/// One whole step and the longest tail that the format allows, for every format, with the types in rotation.
inline std::vector<Request> every_format(Operation operation, std::int64_t n, std::size_t turn = 0) {
  std::vector<Request> requests;
  for (const Format& format : formats()) {
    const auto type = [&](std::size_t period) { return static_cast<FloatType>((requests.size() / period + turn) % 3); };
    const std::int64_t k = format.block_weights == 256 ? 512 : 512 - format.block_weights;
    requests.push_back({{operation, &format, k, n, false, type(3), type(1)}, ""});
  }
  return requests;
}

/// A matmul whose activations int8 holds exactly, so that only f32, the output type and tiles round. Its first rows and
/// tokens hold the most extreme codes, which would saturate 16-bit sums.
struct Trial {
  Trial(Problem matmul, std::int64_t token_count) : problem(std::move(matmul)), tokens(token_count) {
    const Format& format = *problem.format;
    sample_weights(format, 1, problem.k * problem.n, weights.data());
    if (!std::holds_alternative<Float>(format.code)) {
      const Field& codes = format.field(code_field(format));
      const int top = 1 << (codes.width() - 1);
      const std::array extremes{0, top - 1, top, 2 * top - 1};
      for (std::int64_t block = 0; block < 4 * problem.k / format.block_weights; ++block)
        FieldAccess(codes).fill(byte_at(weights, block * format.block_bytes),
                                extremes.at(block * format.block_weights / problem.k));
    }
    test::Random random(2);
    for (std::int64_t i = 0; i < tokens * problem.k; ++i) {
      const std::int64_t peak = i / problem.k % 2 == 0 ? 127 : -127;
      const std::int64_t value = i < 2 * problem.k || i % problem.k % 32 == 0 ? peak : random.between(-127, 127);
      test::store(public_type(problem.input), &x[i * bytes_of(problem.input)], static_cast<float>(value) / 64);
    }
    for (float& value : bias) value = random.bell();
    for (std::size_t at = 0; at < old_y.size(); at += bytes_of(problem.output))
      test::store(public_type(problem.output), &old_y[at], random.bell());
  }

  [[nodiscard]] Bytes run(const Kernel& kernel, int slices = 0) const {
    Bytes y = old_y;
    run_matmul(kernel,
               {.weights = weights.data(),
                .x = x.data(),
                .y = y.data(),
                .tokens = tokens,
                .x_stride = problem.k,
                .y_stride = problem.n,
                .bias = bias.data(),
                .beta = 1,
                .multiplier = &multiplier,
                .weight_scales = weights.data() + problem.weight_bytes()},
               slices);
    return y;
  }

  [[nodiscard]] int count_wrong(const Kernel& kernel, const Bytes& y) const {
    const double rounding = weight_rounding(kernel.plan(tokens));
    const std::vector<float> w = decoded(problem, weights);
    const double unit = std::array{0x1p-24, 0x1p-11, 0x1p-8}.at(static_cast<std::size_t>(problem.output));
    int wrong = 0;
    for (std::int64_t token = 0; token < tokens; ++token) {
      std::vector<double> input(problem.k);
      for (std::int64_t k = 0; k < problem.k; ++k) input[k] = element(x, problem.input, token * problem.k + k);
      for (std::int64_t row = 0, at = token * problem.n; row < problem.n; ++row, ++at) {
        double sum = static_cast<double>(bias[row]) + element(old_y, problem.output, at);
        double size = 8;  // of the terms, counting those that a biased code or a minimum cancels
        double rounded = 0;
        for (std::int64_t k = 0; k < problem.k; ++k) {
          rounded += rounding * std::abs(multiplier * input[k] * w[row * problem.k + k]);
          sum += multiplier * input[k] * w[row * problem.k + k];
          size += std::abs(input[k]) * (std::abs(w[row * problem.k + k]) + 0.05);
        }
        wrong += !(std::abs(element(y, problem.output, at) - sum) <=
                   0x1p-20 * size + rounded + unit * (std::abs(sum) + rounded));
      }
    }
    return wrong;
  }

  Problem problem;
  std::int64_t tokens;
  float multiplier = -0.75F;
  Bytes weights = Bytes(problem.format->bytes(problem.n * problem.k));
  Bytes x = Bytes(tokens * problem.k * bytes_of(problem.input));
  Bytes old_y = Bytes(tokens * problem.n * bytes_of(problem.output));
  std::pmr::vector<float> bias = std::pmr::vector<float>(problem.n);
};

/// How many values differ from the reference's, rounded to the output type.
inline int count_misdecoded(const Kernel& kernel, const Problem& problem, const Bytes& weights, float multiplier = 1) {
  Bytes y(problem.k * problem.n * bytes_of(problem.output));
  kernel.dequantize({sizeof(qj_dequantize_args), weights.data(), y.data(), problem.k, nullptr, 0, &multiplier,
                     weights.data() + problem.weight_bytes()},
                    nullptr);
  int wrong = 0;
  std::int64_t i = 0;
  for (const float exact : decoded(problem, weights)) {
    const float wanted = test::rounded(public_type(problem.output), exact * multiplier);
    const float got = element(y, problem.output, i++);
    wrong += std::isnan(wanted) ? !std::isnan(got) : std::bit_cast<int>(got) != std::bit_cast<int>(wanted);
  }
  return wrong;
}

inline Bytes any_bits(const Problem& problem, test::Random& random) {
  const Format& format = *problem.format;
  Bytes weights(format.bytes(problem.n * problem.k));
  std::ranges::generate(weights, [&] { return static_cast<std::byte>(random.bits()); });
  if (format.scale && !format.scales_apart) {  // every value of its top byte, and so both zeros and both infinities
    const Field& scales = format.field(format.scale->real.field);
    for (std::int64_t top = 0; top < 256; ++top)
      FieldAccess(scales).write(byte_at(weights, top * format.block_bytes), 0, top << (scales.width() - 8));
  }
  return weights;
}

}  // namespace qj::host
