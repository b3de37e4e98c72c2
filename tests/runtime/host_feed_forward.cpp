// Gated matmuls and experts on the host: each instruction set, the activation's accuracy, slices and their balance.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>

#include "codegen/reference.hpp"
#include "codegen/sample.hpp"
#include "host_levels.hpp"
#include "runtime/host/schedule.hpp"
#include "support/catch.hpp"

namespace qj::host {
namespace {

using enum Activation;
using enum FloatType;

constexpr qj_clamp kClamp{.limit = 1.5F, .alpha = 1.25F, .offset = 0.5F};

/// What the sigmoid is taken of. (1 + tanh(z)) / 2 is sigmoid(2 z).
double steepened(Activation activation, double gate) {
  if (activation == geglu) return 2 * std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate);
  return activation == swiglu ? gate : kClamp.alpha * gate;
}

double activate(Activation activation, double gate, double up) {
  if (activation == swiglu_clamped) {
    gate = std::min<double>(gate, kClamp.limit);
    up = std::clamp<double>(up, -kClamp.limit, kClamp.limit) + kClamp.offset;
  }
  return gate / (1 + std::exp(-steepened(activation, gate))) * up;
}

/// Has activations that int8 holds exactly. Half of its slots go to expert 1, and none to expert 0; a few have no
/// expert.
class Layer {
 public:
  Layer(const Problem& problem, std::int64_t tokens, bool per_slot, bool adds)
      : problem_(problem), tokens_(tokens), per_slot_(per_slot), adds_(adds) {
    test::Random random(5);
    const std::int64_t rows = problem.matrices() * problem.matrix_rows();
    for (int index = 0; index < (problem.gated() && !problem.fused_weight ? 2 : 1); ++index) {
      const Format& format = index == 0 ? *problem.format : *problem.up_format;
      Weight& weight = weights_[index];
      weight.blocks.resize(format.bytes(rows * problem.k));
      weight.values.resize(rows * problem.k);
      sample_weights(format, index + 1, rows * problem.k, weight.blocks.data());
      reference_decode(format, weight.blocks.data(), rows * problem.k, weight.values.data());
      std::generate_n(std::back_inserter(weight.bias), rows, [&] { return random.bell(); });
      std::generate_n(std::back_inserter(weight.multipliers), problem.matrices(), [&] { return 2 * random.bell(); });
    }
    for (std::int64_t i = 0; i < (per_slot ? slots_ : tokens) * problem.k; ++i) {
      x_.push_back(static_cast<float>(i % problem.k % 32 == 0 ? 127 : random.between(-127, 127)) / 64);
    }
    const std::array strays{-1, problem.experts, std::numeric_limits<std::int32_t>::min()};
    for (std::int64_t slot = 0; slot < slots_ && problem.experts > 0; ++slot) {
      const bool is_stray = slot % 7 == 4;
      ids_.push_back(is_stray        ? random.among(strays)
                     : slot % 2 == 0 ? 1
                                     : static_cast<int>(random.between(2, problem.experts - 1)));
      slot_weights_.push_back(is_stray ? NAN : random.bell());
    }
    for (std::size_t at = 0; adds && at < old_y_.size(); at += bytes_of(problem.output))
      test::store(public_type(problem.output), &old_y_[at], random.bell());
  }

  [[nodiscard]] Bytes run(const Kernel& kernel, int slices = 0) const {
    Bytes y = old_y_;
    run_matmul(kernel,
               {.weights = weights_[0].blocks.data(),
                .x = x_.data(),
                .y = y.data(),
                .tokens = tokens_,
                .x_stride = problem_.k,
                .y_stride = problem_.n,
                .bias = weights_[0].bias.data(),
                .beta = adds_ ? 1.0F : 0.0F,
                .flags = per_slot_ ? std::uint32_t{QJ_INPUT_PER_SLOT} : 0,
                .multiplier = weights_[0].multipliers.data(),
                .up_weights = weights_[1].blocks.data(),
                .up_bias = weights_[1].bias.data(),
                .up_multiplier = weights_[1].multipliers.data(),
                .clamp = &kClamp,
                .ids = ids_.data(),
                .slot_weights = slot_weights_.data()},
               slices);
    return y;
  }

  [[nodiscard]] int count_wrong(const Kernel& kernel, const Bytes& y) const {
    const double rounding = weight_rounding(kernel.plan(tokens_ * problem_.matrices()));  // if one expert has all
    const double unit = std::array{0x1p-24, 0x1p-11, 0x1p-8}.at(static_cast<std::size_t>(problem_.output));
    const int summed = problem_.combine ? problem_.top_k : 1;
    int wrong = 0;
    for (std::int64_t at = 0; at < slots_ / summed * problem_.n; ++at) {
      double sum = adds_ ? element(old_y_, problem_.output, at) : 0;
      double error = 0;
      for (std::int64_t slot = at / problem_.n * summed, end = slot + summed; slot < end; ++slot) {
        const int expert = ids_.empty() ? 0 : ids_[slot];
        if (expert < 0 || expert >= problem_.matrices()) continue;
        const Sum result = result_of(slot, expert, at % problem_.n, rounding);
        const double weight = problem_.combine ? slot_weights_[slot] : 1;
        sum += weight * result.value;
        error += std::abs(weight) * result.error;
      }
      wrong += !(std::abs(element(y, problem_.output, at) - sum) <= error + unit * std::abs(sum));
    }
    return wrong;
  }

 private:
  struct Weight {
    Bytes blocks;
    std::vector<float> values, bias, multipliers;
  };

  struct Sum {
    double value, error;
  };

  [[nodiscard]] Sum product(const Weight& weight, std::int64_t slot, int expert, std::int64_t row,
                            double rounding) const {
    row += expert * problem_.matrix_rows();
    const float* x = &x_[(per_slot_ ? slot : slot / problem_.slots()) * problem_.k];
    const float* w = &weight.values[row * problem_.k];
    const double multiplier = weight.multipliers[expert];
    double sum = 0;
    double size = 0;  // of the terms, counting those that a biased code or a minimum cancels
    double rounded = 0;
    for (std::int64_t k = 0; k < problem_.k; ++k) {
      rounded += rounding * std::abs(multiplier * x[k] * w[k]);
      sum += static_cast<double>(x[k]) * w[k];
      size += std::abs(x[k]) * (std::abs(w[k]) + 0.05);
    }
    return {multiplier * sum + weight.bias[row], 0x1p-20 * (std::abs(multiplier) * size + 8) + rounded};
  }

  [[nodiscard]] Sum result_of(std::int64_t slot, int expert, std::int64_t row, double rounding) const {
    const Sum gate = product(weights_[0], slot, expert, row, rounding);
    if (!problem_.gated()) return gate;
    const Sum up = problem_.fused_weight ? product(weights_[0], slot, expert, problem_.n + row, rounding)
                                         : product(weights_[1], slot, expert, row, rounding);
    // No activation has a slope of 1.2 in the gate.
    return {activate(problem_.activation, gate.value, up.value),
            1.2 * gate.error * (std::abs(up.value) + up.error + kClamp.offset) + up.error * std::abs(gate.value)};
  }

  Problem problem_;
  std::int64_t tokens_;
  bool per_slot_;
  bool adds_;
  std::int64_t slots_ = tokens_ * problem_.slots();
  std::array<Weight, 2> weights_;
  std::vector<float> x_;
  std::vector<std::int32_t> ids_;
  std::vector<float> slot_weights_;
  Bytes old_y_ = Bytes(tokens_ * problem_.output_rows() * problem_.n * bytes_of(problem_.output), test::kPoison);
};

/// Between them: formats whose records are alike, unlike and floats, every kind of weight, and every way out.
std::vector<Request> layers(std::int64_t n) {
  const auto layer = [&](const char* format, const char* up, Activation activation, int experts, bool combine,
                         FloatType output) {
    return Request{{.format = find_format(format),
                    .k = 288,
                    .n = n,
                    .output = output,
                    .activation = activation,
                    .up_format = activation == none ? nullptr : find_format(up ? up : format),
                    .fused_weight = activation != none && !up,
                    .experts = experts,
                    .top_k = experts > 0 ? 3 : 0,
                    .combine = combine}};
  };
  return {layer("Q4_1", "Q4_1", swiglu, 0, false, f32),
          layer("Q4_1", nullptr, none, 9, true, f16),
          layer("Q4_1", nullptr, swiglu_clamped, 9, false, bf16),
          layer("Q4_1", "Q8_0", geglu, 9, true, f32),
          layer("F16", "Q8_0", swiglu, 9, false, f16),
          layer("Q8_0", "F16", geglu, 9, false, f32)};
}

}  // namespace

TEST_CASE("Every level gates and routes", "[host][gated][experts]") {
  const std::vector<Request> requests = layers(83);
  int turn = 0;
  for (const std::shared_ptr<Device>& device : every_level()) {
    const auto kernels = device->prepare(requests);
    ++turn;
    for (std::size_t i = 0; i < requests.size(); ++i)
      for (const int tokens : {1, has_tiles(*device) ? 44 : 14}) {
        const Problem& problem = requests[i].problem;
        INFO(device->info().target << ": " << describe(problem) << ", " << tokens << " tokens");
        const Layer layer(problem, tokens, problem.experts > 0 && (turn + i) % 2 == 0, (turn / 2 + tokens) % 2 == 0);
        CHECK(layer.count_wrong(*kernels[i], layer.run(*kernels[i])) == 0);
        CHECK(kernels[i]->plan(tokens) == device->plans(requests[i], tokens).front());
        CHECK(!kernels[i]->plan(tokens).ends_with("with=f32"));  // though one of a mixed pair is F16
      }
  }
}

TEST_CASE("Gated and routed results have the same bits for any slices and threads", "[host][gated][experts]") {
  const auto alone = open_device(library_for("cpu"));
  const auto pooled = open_device(library_for("cpu", "5"));
  for (Request request : layers(131))
    for (const char* plan : {"", "host-stream", "host-panel"}) {
      request.plan = plan;
      const Problem& problem = request.problem;
      const auto kernel = std::move(alone->prepare(std::span(&request, 1)).front());
      for (const int tokens : {1, 7, 261}) {
        INFO(describe(problem) << ", '" << plan << "', " << tokens << " tokens");
        const Layer layer(problem, tokens, false, true);
        const Bytes expected = layer.run(*kernel);
        if (tokens < 10 || (problem.combine && !problem.gated())) CHECK(layer.count_wrong(*kernel, expected) == 0);
        CHECK((layer.run(*pooled->prepare(std::span(&request, 1)).front()) == expected));
        for (const int slices : {2, 3, 16, 1000}) CHECK((layer.run(*kernel, slices) == expected));
      }
    }
}

// With K = 1 and an x of 1, gate and up are the weights.
TEST_CASE("Every level's activation is within two ulps, and passes NaN on", "[host][gated]") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> gates{NAN, 1, kInfinity, 1, 0, 3e38F, -3e38F, 1e20F, -1e20F, -88, -200};
  std::vector<float> ups{1, NAN, 1, -kInfinity, 0, 1, 1, 1, 1, 1, 1};
  test::Random random(6);
  while (gates.size() < 50003) {
    gates.push_back(std::ldexp(random.bell(), static_cast<int>(random.between(-10, 5))));
    ups.push_back(random.bell());
  }
  const float x = 1;
  const std::int64_t n = std::ssize(gates);
  const Format* floats = find_format("F32");
  for (const std::shared_ptr<Device>& device : every_level())
    for (const Activation activation : {swiglu, geglu, swiglu_clamped}) {
      const std::array request{
          Request{{.format = floats, .k = 1, .n = n, .activation = activation, .up_format = floats}, "host-stream"}};
      INFO(device->info().target << ": " << describe(request[0].problem));
      std::vector<float> y(n);
      run_matmul(*device->prepare(request).front(), {.weights = gates.data(),
                                                     .x = &x,
                                                     .y = y.data(),
                                                     .tokens = 1,
                                                     .x_stride = 1,
                                                     .y_stride = n,
                                                     .up_weights = ups.data(),
                                                     .clamp = &kClamp});
      double worst = 0;
      for (std::int64_t i = 0; i < n; ++i) {
        const double exact = activate(activation, gates[i], ups[i]);
        if (!std::isfinite(exact) || !std::isfinite(y[i])) {
          CHECK(std::isfinite(exact) == std::isfinite(y[i]));
          continue;
        }
        // But in SwiGLU the sigmoid's argument is rounded, and its lower tail magnifies that.
        const double tail = activation == swiglu ? 0 : std::clamp(-steepened(activation, gates[i]), 0.0, 100.0);
        const double ulp = std::max(0x1p-23 * std::abs(exact), 1e-35);  // the exponential has no subnormals
        worst = std::max(worst, std::abs(y[i] - exact) / ulp / (1 + tail));
      }
      CHECK(worst <= 2);
    }
}

TEST_CASE("Slices cover each result once, and share the work evenly under any routing", "[host][experts]") {
  const Format& format = *find_format("Q4_K");
  Isa isa = isa_levels().back();
  isa.has_tiles = GENERATE(false, true);
  constexpr std::int64_t kRows = 2050;
  const std::array shapes{Shape({.format = &format, .k = 256, .n = kRows}, usual_plans(format, isa))};
  constexpr int kSlices = 8;
  const std::vector<std::vector<std::int64_t>> routings{
      {0, 1, 0, 0}, {1, 1, 0, 1}, {0, 0, 700}, {300, 1, 0, 2, 40, 5}, {0, 0}};
  for (const std::vector<std::int64_t>& counts : routings) {
    std::vector<std::int64_t> starts{0};
    std::partial_sum(counts.begin(), counts.end(), std::back_inserter(starts));
    INFO(starts.back() << " slots");
    std::vector<char> visits(starts.back() * kRows);
    std::int64_t rows_read = 0;
    for (int slice = 0; slice < kSlices; ++slice) {
      std::int64_t results = 0;
      Schedule schedule(shapes, starts, slice, kSlices);
      while (const std::optional<Piece> piece = schedule.next()) {
        REQUIRE((piece->tokens.first >= starts[piece->matrix] && piece->tokens.end <= starts[piece->matrix + 1]));
        REQUIRE(piece->stride * piece->tokens.size() <= kPieceSums);
        for (std::int64_t token = piece->tokens.first; token < piece->tokens.end; ++token)
          for (std::int64_t row = piece->rows.first; row < piece->rows.end; ++row) ++visits[token * kRows + row];
        results += piece->rows.size() * piece->tokens.size();
        rows_read += piece->rows.size();
      }
      // Tiles make a result cheaper, so beside other families the counts no longer show the work.
      if (!isa.has_tiles || counts.size() < 5) CHECK(results <= std::ssize(visits) / kSlices * 5 / 4);
    }
    CHECK(std::ranges::count(visits, 1) == std::ssize(visits));
    std::int64_t passes = 0;
    for (const std::int64_t count : counts) passes += ceil_div(count, kPanelTokens);
    CHECK(rows_read == passes * kRows);
  }
}

TEST_CASE("Rows of x that no expert needs are not read", "[host][experts]") {
  constexpr int kTokens = 70;
  constexpr int kTopK = 2;
  constexpr std::int64_t kRowBytes = 64 << 10;  // whole pages
  const Problem problem{.format = find_format("Q8_0"), .k = 64, .n = 40, .experts = 2, .top_k = kTopK};
  const auto device = open_device(library_for("cpu"));
  const auto kernel = prepare(*device, {problem});
  Bytes weights(problem.weight_bytes());
  sample_weights(*problem.format, 1, problem.experts * problem.n * problem.k, weights.data());
  std::vector<std::int32_t> ids(std::size_t{kTokens} * kTopK, -1);
  for (std::size_t slot = 1; slot < ids.size(); slot += 3) ids[slot] = 1;

  for (const int slots_per_row : {1, kTopK}) {
    const std::size_t bytes = ids.size() * kRowBytes;
    void* x = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(x != MAP_FAILED);
    for (std::size_t slot = 1; slot < ids.size(); slot += 3) {
      float* row = static_cast<float*>(x) + slot / slots_per_row * (kRowBytes / 4);
      REQUIRE(mprotect(row, kRowBytes, PROT_READ | PROT_WRITE) == 0);
      row[0] = 127;
    }
    std::vector<float> y(ids.size() * problem.n, NAN);
    run_matmul(*kernel, {.weights = weights.data(),
                         .x = x,
                         .y = y.data(),
                         .tokens = kTokens,
                         .x_stride = kRowBytes / 4,
                         .y_stride = problem.n,
                         .flags = slots_per_row == 1 ? std::uint32_t{QJ_INPUT_PER_SLOT} : 0,
                         .ids = ids.data()});
    std::vector<float> first_block(32);
    reference_decode(*problem.format, &weights[problem.n * problem.row_bytes()], 32, first_block.data());
    const double wanted = 127.0 * first_block[0];
    const double error = (weight_rounding(kernel->plan(kTokens)) + 0x1p-20) * std::abs(wanted);
    for (std::size_t slot = 0; slot < ids.size(); ++slot)
      CHECK(std::abs(y[slot * problem.n] - (ids[slot] < 0 ? 0 : wanted)) <= error);
    munmap(x, bytes);
  }
}

TEST_CASE("Experts that lie beyond 4 GiB are reached", "[host][experts]") {
  const Format* floats = find_format("F32");
  const Problem problem{.format = floats,
                        .k = 4096,
                        .n = 64,
                        .activation = swiglu,
                        .up_format = floats,
                        .fused_weight = true,
                        .experts = 4096,
                        .top_k = 1};
  const std::size_t bytes = problem.weight_bytes();
  void* weights = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(weights != MAP_FAILED);
  float* end = static_cast<float*>(weights) + bytes / 4;
  end[-1 - problem.n * problem.k] = 64;  // where the sigmoid is 1
  end[-1] = 3;

  const std::vector<float> x(problem.k, 1);
  std::vector<float> y(problem.n, NAN);
  const std::int32_t last = problem.experts - 1;
  run_matmul(*open_device(library_for("cpu"))->prepare(std::array{Request{problem}}).front(), {.weights = weights,
                                                                                               .x = x.data(),
                                                                                               .y = y.data(),
                                                                                               .tokens = 1,
                                                                                               .x_stride = problem.k,
                                                                                               .y_stride = problem.n,
                                                                                               .ids = &last});
  CHECK(y.front() == 0);
  CHECK(y.back() == 192);
  munmap(weights, bytes);
}

}  // namespace qj::host
