// The cuBLAS route, with the real library or its stand-in. tests/runtime/prefill.cpp has finding it and choosing it.
#include <array>
#include <future>
#include <limits>

#include "operations/configured.hpp"
#include "operations/harness/selection.hpp"

namespace qj::test {
namespace {

constexpr std::size_t kMiB = 1 << 20;

Problem routed(const char* format, std::int64_t k, std::int64_t n, qj_layout layout = QJ_PACKED) {
  return {.format = format_id(format), .k = k, .n = n, .layout = layout, .plan = "cublas"};
}

/// Notes the skip, unless another card runs the case.
bool runs_here() {
  if (!has_turn()) return false;
  try {
    if (on_gpu()) return device().prepare(routed("Q4_K", 256, 20)).get() != nullptr;
    note_skip("the CPU has no cuBLAS route");
  } catch (const quantjit::Error& error) {
    if (error.status() != QJ_UNSUPPORTED || is_emulated()) throw;
    note_skip(error.what());
  }
  return false;
}

TEST_CASE("cuBLAS multiplies every format, layout and type", "[prefill]") {
  if (!runs_here()) return;
  // In emulation, one format for each order in which threads hold weights.
  const std::vector<qj_format> formats =
      is_emulated() && !is_full()
          ? std::vector{format_id("IQ2_XS"), format_id("TQ1_0"), format_id("BF16"), format_id("MXFP8")}
          : all_formats();
  Random random(base_seed());
  std::vector<Problem> problems;
  for (std::size_t i = 0; i < formats.size() * by_effort(1, 2, 2); ++i) {
    const qj_format format = formats[i % formats.size()];
    const int block = quantjit::format_by_id(format).block_weights;
    problems.push_back({.format = format,
                        .k = 1024 + (random.between(1, 300) / block | 1) * block,
                        .n = random.between(49, 130),
                        .layout = (i + i / formats.size() * (formats.size() + 1)) % 2 == 0 ? QJ_UNPACKED : QJ_PACKED,
                        .input = kTypes.at(i % 3),
                        .output = kTypes.at((i + i / 3 + 1) % 3),
                        .plan = "cublas"});
  }
  for (const Prepared& prepared : prepare(problems)) {
    expect_right(Trial(Weights(prepared), {.tokens = random.between(48, 70)}));
    const Scales scales = kScales.at(random.between(1, kScales.size() - 1));
    Launch launch = with_everything(random.between(1, 70), kSpacings.at(random.between(0, kSpacings.size() - 1)));
    launch.max_blocks = static_cast<std::int32_t>(random.between(0, 2));
    expect_right(Trial(Weights(prepared, sample_rows(prepared.problem, scales)), launch));
  }
}

TEST_CASE("cuBLAS's panels fit any budget, down to a token and a row", "[prefill][budget][sanitizer]") {
  if (!runs_here()) return;
  for (const Prepared& prepared : prepare({routed("Q4_K", 256, 75), routed("Q4_K", 256, 75, QJ_UNPACKED)})) {
    const Weights weights(prepared, sample_rows(prepared.problem, Scales::rising_by_row));
    const std::size_t least = least_workspace(weights);
    expect_right_within(least, weights, with_everything(2));
    CHECK_THROWS_WITH(launch_within(least - 1, weights, Trial(weights, {.tokens = 2})), says("at least"));
    Random random(base_seed() + prepared.problem.layout);
    for (int round = 0; round < by_effort(6, 60, 600); ++round) {
      const std::int64_t tokens = random.between(1, round % 2 == 0 ? 12 : 150);
      const auto spare = static_cast<std::int64_t>(prepared.kernel.workspace_bytes(tokens) - least);
      expect_right_within(least + random.between(spare / 10, spare), weights,
                          with_everything(tokens, kSpacings.at(round % kSpacings.size())));
    }
  }
}

TEST_CASE("cuBLAS keeps the range of f32, and a NaN to its token", "[prefill][range]") {
  if (!runs_here()) return;
  for (const Prepared& prepared : prepare({routed("Q4_K", 256, 20), routed("F32", 256, 20)})) {
    Activations x = sample_activations(prepared.problem, 8);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] *= std::array{1e30F, 1e-25F, 1e5F, 1e-8F}.at(i / 256 % 4);
    x[4 * 256 + 9] = std::numeric_limits<float>::quiet_NaN();
    x[5 * 256 + 9] = -std::numeric_limits<float>::infinity();
    expect_right(Trial(Weights(prepared), {.tokens = 19}, x));
    // Sums pass 65504, and weights lie beyond either end of f16's range.
    for (const float weight : {64.0F, 1e-7F, 3e5F})
      expect_right(Trial(Weights(prepared, constant_rows(prepared.problem, weight)), {.tokens = 3},
                         Activations(prepared.problem.k, 4096)));
  }
}

TEST_CASE("Where cuBLAS works in f32, bf16 weights and f32 activations reach it exactly", "[prefill][range]") {
  if (!runs_here()) return;
  constexpr int kWidth = 64;
  for (const Prepared& prepared : prepare({routed("BF16", kWidth, kWidth)})) {
    if (prepared.kernel.plan(1) != "cublas with=f32") QJ_SKIP("this card takes bf16 weights through f16");
    // Each row spans 2^-96 to 2^93, and each token picks one weight of it.
    Rows rows{"rows of every size", Bytes(sizeof(std::uint16_t) * kWidth * kWidth)};
    Activations x(std::size_t{kWidth} * kWidth);
    for (std::size_t i = 0; i < x.size(); ++i) {
      const int binade = static_cast<int>((i + i / kWidth) % kWidth) * 3 - 96;
      store(QJ_BF16, &rows.bytes[2 * i], std::ldexp(static_cast<float>(129 + i % 127) / 128, binade));
      x[i] = i % (kWidth + 1) == 0 ? 1 + 0x1p-15F : 0;  // TF32 would drop the second term
    }
    const Weights weights(prepared, rows);
    const Trial trial(weights, {.tokens = kWidth}, x);
    trial.launch();
    std::vector<float> wanted(x.size());
    for (int i = 0; i < kWidth * kWidth; ++i) wanted[i] = static_cast<float>(trial.product(i / kWidth, i % kWidth));
    CHECK((trial.y().read().values == wanted));
  }
}

TEST_CASE("cuBLAS repeats its bits in a graph, and in two threads and streams at once", "[prefill][order]") {
  if (!runs_here()) return;
  const bool is_small = is_emulated();
  for (const Prepared& prepared : prepare({routed("Q4_K", is_small ? 256 : 16384, is_small ? 40 : 300)})) {
    const Weights weights(prepared);
    const std::array trials{Trial(weights, {.tokens = 37, .bias = true}), Trial(weights, {.tokens = 150})};
    const std::array<Stream, 2> streams;
    std::array<Bytes, 2> first;
    for (std::size_t i = 0; i < trials.size(); ++i) {
      // cuBLAS meets these shapes for the first time during the capture.
      streams.at(i).capture([&] { trials.at(i).launch(streams.at(i).get()); })();
      expect_none(trials.at(i).faults());
      first.at(i) = trials.at(i).y().memory().read();
      trials.at(i).y().memory().fill(kPoison);
      trials.at(i).workspace().fill(std::byte{0});
    }
    const auto launch_often = [&](std::size_t i) {
      for (int repeat = 0; repeat < (is_small ? 10 : 200); ++repeat) trials.at(i).launch(streams.at(i).get());
    };
    std::future<void> other = std::async(std::launch::async, launch_often, 1);
    launch_often(0);
    other.get();
    for (std::size_t i = 0; i < trials.size(); ++i) {
      streams.at(i).wait();
      CHECK((trials.at(i).y().memory().read() == first.at(i)));
    }
  }
}

TEST_CASE("The cublas mode starts at the least batch, keeps to its cap, and says so", "[prefill]") {
  if (!runs_here()) return;
  Configured forced{{"QUANTJIT_PREFILL_MODE", "cublas"},
                    {"QUANTJIT_PREFILL_MIN_BATCH", "600"},
                    {"QUANTJIT_PREFILL_MAX_SCRATCH_MIB", "1"},
                    {"QUANTJIT_TRACE", "1"}};
  const Problem problem{.format = format_id("Q4_K"), .k = 256, .n = 400, .layout = QJ_PACKED};
  const Weights weights(forced.prepare(problem));
  const quantjit::Kernel& kernel = weights.prepared().kernel;
  CHECK_THAT(kernel.plan(599), !says("cublas"));
  CHECK_THAT(kernel.plan(600), says("cublas with="));
  CHECK_THAT(forced.opened.plans(problem, 599).front(), !says("cublas"));
  CHECK(forced.opened.plans(problem, 600).front() == kernel.plan(600));
  CHECK(kernel.workspace_bytes(1 << 24) == std::max(kernel.workspace_bytes(599), kMiB));

  const std::vector<std::string>& trace = forced.watcher.messages;
  expect_right(Trial(weights, with_everything(2)));
  CHECK_THAT(trace.back(), says("route mmq, since there are fewer tokens than QUANTJIT_PREFILL_MIN_BATCH"));
  expect_right_within(kMiB, weights, with_everything(601));
  CHECK_THAT(trace.back(), says("route cublas, since QUANTJIT_PREFILL_MODE is cublas, in panels of "));
  CHECK_THAT(trace.back(), !says("x 400 rows") && says(": " + kernel.plan(601)));
}

TEST_CASE("cuBLAS multiplies a real layer, and one beyond 32-bit offsets", "[prefill][large]") {
  if (!runs_here()) return;
  if (is_emulated()) QJ_SKIP("takes 4 GB of device memory");
  for (const Prepared& prepared : prepare({routed("Q4_K", 4096, 12288), routed("Q4_K", 12288, 256000, QJ_UNPACKED)}))
    expect_right(Trial(Weights(prepared), with_everything(prepared.problem.k == 4096 ? 2048 : 9, Spacing::dense)));
}

}  // namespace
}  // namespace qj::test
