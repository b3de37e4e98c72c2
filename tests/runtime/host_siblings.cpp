// Several weights on one input, on the host: their bits, their shared conversions, and the balance of their slices.
#include <algorithm>

#include "codegen/sample.hpp"
#include "host_levels.hpp"
#include "runtime/host/schedule.hpp"
#include "support/catch.hpp"

namespace qj::host {
namespace {

using enum FloatType;

Problem problem_of(const std::vector<Sibling>& weights, FloatType output = f32) {
  return {.format = weights[0].format,
          .k = 288,
          .n = weights[0].n,
          .output = output,
          .tiled_output_scales = output == e4m3,
          .siblings = {weights.begin() + 1, weights.end()}};
}

Sibling weight(const char* format, std::int64_t n) { return {find_format(format), n}; }

/// One weight's buffers. Its rows of y are padded.
struct Operands {
  Operands(const Problem& own, std::int64_t tokens, test::Random& random)
      : problem(own),
        weights(own.format->bytes(own.n * own.k)),
        y(tokens * (own.n + 1) * bytes_of(own.output), std::byte{0x3C}),
        y_scales(own.output_scales().bytes(static_cast<int>(tokens)), test::kPoison),
        bias(own.n),
        multiplier(random.bell()) {
    sample_weights(*own.format, random.bits(), own.n * own.k, weights.data());
    std::ranges::generate(bias, [&] { return random.bell(); });
  }

  qj_sibling_args arguments() {
    return {weights.data(), y.data(), problem.n + 1, bias.data(), &multiplier, weights.data() + problem.weight_bytes(),
            y_scales.data()};
  }

  bool operator==(const Operands&) const = default;

  Problem problem;
  Bytes weights, y, y_scales;
  std::vector<float> bias;
  float multiplier;
};

void run(const Kernel& kernel, std::span<Operands> all, const std::vector<float>& x, int slices = 0) {
  std::vector<qj_sibling_args> each(all.size());
  std::ranges::transform(all, each.begin(), &Operands::arguments);
  const Problem& first = all[0].problem;
  run_matmul(kernel,
             {.weights = each[0].weights,
              .x = x.data(),
              .y = each[0].y,
              .tokens = std::ssize(x) / first.k,
              .x_stride = first.k,
              .y_stride = each[0].y_stride,
              .bias = each[0].bias,
              .beta = first.scaled_output() ? 0.0F : 1.0F,
              .multiplier = each[0].multiplier,
              .weight_scales = each[0].weight_scales,
              .y_scales = each[0].y_scales,
              .siblings = each.data() + 1},
             slices);
}

void check_against_own_matmuls(Device& device, const std::vector<Sibling>& weights, FloatType output,
                               const std::string& plan) {
  const Problem problem = problem_of(weights, output);
  const auto kernel = prepare(device, {problem, plan});
  test::Random random(10);
  for (const int tokens : {1, 6, 70}) {
    INFO(device.info().target << ": " << describe(problem) << ", '" << plan << "', " << tokens << " tokens");
    std::vector<float> x(tokens * problem.k);
    std::ranges::generate(x, [&] { return random.bell(); });
    std::vector<Operands> before;
    before.reserve(weights.size());
    for (const Sibling& own : weights) before.emplace_back(problem_of({own}, output), tokens, random);
    std::vector<Operands> wanted = before;
    for (Operands& own : wanted) run(*prepare(device, {own.problem, plan}), std::span(&own, 1), x);
    for (const int slices : {0, 3, 1000}) {
      std::vector<Operands> got = before;
      run(*kernel, got, x, slices);
      CHECK((got == wanted));
    }
  }
}

}  // namespace

TEST_CASE("Each sibling has the bits of its own matmul, at every level and for any slices", "[host][siblings]") {
  std::vector<std::shared_ptr<Device>> devices = every_level();
  devices.push_back(open_device(library_for("cpu", "3")));
  int turn = 0;
  for (const std::shared_ptr<Device>& device : devices) {
    const std::vector odd{weight("F16", 83), weight("Q4_1", 131), weight("Q8_0", 3), weight("MXFP8", 40)};
    check_against_own_matmuls(*device, odd, f16, "");
    const std::vector blocks{weight("Q8_0", 96), weight("MXFP8", 32), weight("Q8_0", 160)};
    check_against_own_matmuls(*device, blocks, e4m3, std::array{"host-stream", "host-panel", ""}.at(turn++ % 3));
    if (has_tiles(*device))
      check_against_own_matmuls(*device, {weight("Q8_0", 96), weight("Q4_1", 32)}, e4m3, "host-tiles");
  }
}

TEST_CASE("Siblings share each form of the activations", "[host][siblings]") {
  const auto device = open_device(library_for("cpu"));
  const auto workspace = [&](const std::vector<Sibling>& weights) {
    return device->outline({problem_of(weights)})->workspace_bytes(9);
  };
  const Sibling half = weight("F16", 64);
  const Sibling bytes = weight("Q8_0", 64);
  CHECK(workspace({half, weight("MXFP8", 32), weight("BF16", 8)}) == workspace({half}));
  CHECK(workspace({bytes, half, bytes, half}) == workspace({half, bytes}));
  CHECK(workspace({half, bytes}) > workspace({half}));
  CHECK(device->plans({problem_of({half, bytes})}, 1).front().ends_with("with=int8"));
}

TEST_CASE("Slices share the rows of all siblings evenly, in whole blocks of MXFP8", "[host][siblings][mxfp8]") {
  constexpr int kSlices = 12;
  const Format& format = *find_format("Q4_K");
  for (const Isa& isa : isa_levels())
    for (const std::int64_t tokens : {1, 16}) {
      INFO(isa.name << ", " << tokens << " tokens");
      const Variants<Plan> plans = usual_plans(format, isa);
      const auto shape = [&](std::int64_t n) { return Shape(problem_of({{&format, n}}, e4m3), plans); };
      const std::array shapes{shape(1024), shape(256), shape(256)};
      const std::array<std::int64_t, 2> starts{0, tokens};
      for (int slice = 0; slice < kSlices; ++slice) {
        std::int64_t results = 0;
        Schedule schedule(shapes, starts, slice, kSlices);
        while (const std::optional<Piece> piece = schedule.next()) {
          CHECK((piece->rows.first % 32 == 0 && piece->rows.end % 32 == 0));
          results += piece->rows.size() * piece->tokens.size();
        }
        CHECK(results == 1536 / kSlices * tokens);
      }
    }
}

}  // namespace qj::host
