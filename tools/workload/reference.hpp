// What a projection should give for the sample tokens: float64 arithmetic on the scalar reference decoder's weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <quantjit/quantjit.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tools/workload/operands.hpp"
#include "tools/workload/projection.hpp"

namespace qj::tools {

/// The sample tokens would seldom reach the usual limit of 7.
inline constexpr qj_clamp kCheckedClamp{.limit = 1, .alpha = 1.5F, .offset = 0.5F};

/// The most NMSE that a right matmul has, if it runs that plan and is not gated.
double nmse_limit(const quantjit::Problem& problem, std::string_view plan);

/// What a case asks of a matmul beside its products.
struct Extras {
  bool affine = false;  // each matrix has the biases and multipliers of its DecodedRows
  int times = 1;        // that the result is summed in y
};

/// Some rows of a matrix, counted down all its experts, and their products with the sample tokens.
class DecodedRows {
 public:
  /// `bytes` holds the whole matrix, or its first rows if they repeat. Of a long one, a spread of rows is decoded: the
  /// same in each run of `outputs` rows, so that an output has its row in every expert, in both gate and up.
  DecodedRows(const Matrix& matrix, std::span<const std::byte> bytes, std::int64_t outputs, std::uint32_t seed);

  [[nodiscard]] const std::vector<std::int32_t>& rows() const { return rows_; }
  /// Empty if the row was left out.
  [[nodiscard]] std::span<const float> weights(std::int64_t row) const;
  /// Made up, for each row, and well below the size of its products.
  [[nodiscard]] const std::vector<float>& biases() const { return biases_; }
  /// Made up, for each expert.
  [[nodiscard]] const std::vector<float>& multipliers() const { return multipliers_; }

  struct Product {
    double value;  // with any multiplier and bias
    double scale;  // the usual size of this row's products
    double bias = 0;
  };

  /// Chooses the type that the sample tokens are rounded to, and whether biases and multipliers apply.
  void use(qj_type input, bool affine);
  /// None if the row was left out.
  [[nodiscard]] std::optional<Product> product(std::int64_t token, std::int64_t row) const;

 private:
  std::int64_t k_;
  std::int64_t n_;
  std::vector<std::int32_t> rows_;
  std::vector<std::int32_t> index_of_row_;  // into the decoded rows, or -1
  std::vector<float> weights_;
  std::vector<double> scales_;
  std::vector<float> biases_;
  std::vector<float> multipliers_;
  bool affine_ = false;
  std::map<qj_type, std::vector<double>> products_;  // [token][decoded row], by input type
  std::span<const double> in_use_;
};

class Reference {
 public:
  /// `rows` has the bytes of each of the projection's matrices. `seed` is that of their biases and multipliers.
  Reference(const Projection& projection, const std::vector<std::span<const std::byte>>& rows, std::uint32_t seed = 0);

  [[nodiscard]] const DecodedRows& first_matrix() const { return matrices_.front(); }
  [[nodiscard]] const DecodedRows& last_matrix() const { return matrices_.back(); }

  /// Sums of a comparison, which may span several launches.
  struct Errors {
    double squared_error = 0;
    double squared_expected = 0;  // without plain biases, which would excuse more error
    double squared_response = 0;
    std::int64_t compared = 0;
    std::string fault{};  // the first output that is far off by itself

    [[nodiscard]] double nmse() const { return squared_error == 0 ? 0 : squared_error / squared_expected; }
    /// What the activation multiplies the NMSE of gate and up by: about 2, as both add theirs. 1 if there is none.
    [[nodiscard]] double gain() const {
      return squared_response > squared_expected ? squared_response / squared_expected : 1;
    }
  };

  /// `y` holds whole rows of outputs, for inputs that are the sample tokens from `first_token` on.
  void compare(const quantjit::Problem& problem, std::span<const std::byte> y, std::int64_t first_token,
               const Routes& routes, double limit, Errors& errors, Extras extras = {});

 private:
  struct Expected {
    double value = 0;
    double tolerance = 0;         // no right output is further off
    double squared_response = 0;  // of a gated output, to errors in gate and up of their own usual sizes
    double bias = 0;              // its part of a value that is not gated
  };

  /// Each gives none if a row that it needs was left out. Products may be off by `tolerance` times their scale.
  [[nodiscard]] std::optional<Expected> of_expert(std::int64_t expert, std::int64_t token, std::int64_t column,
                                                  double tolerance) const;
  [[nodiscard]] std::optional<Expected> of_output(std::int64_t row, std::int64_t column, std::int64_t first_token,
                                                  const Routes& routes, double tolerance) const;

  Shape shape_;
  Form form_;
  std::vector<DecodedRows> matrices_;
};

}  // namespace qj::tools
