// Experts in host memory, against float64 and against resident ones: batches, the ring, and the CPU's share.
#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <future>
#include <numeric>
#include <quantjit/host_experts.hpp>

#include "operations/configured.hpp"

#include "operations/harness/errors.hpp"
#include "operations/layers.hpp"
#include "support/scratch.hpp"

namespace qj::test {
namespace {

using quantjit::HostExperts;
using quantjit::HostExpertsKernel;
using quantjit::MatmulArgs;

enum class Held : std::uint8_t { pinned, mapped };

bool is_mine() { return on_gpu() && has_turn(); }

/// This card's part of problems whose plans differ from card to card.
std::vector<Problem> in_turn(const std::vector<Problem>& problems) {
  std::vector<Problem> mine;
  for (std::size_t i = cards().size() - 1 - my_card(); i < problems.size(); i += cards().size())
    mine.push_back(problems[i]);
  return mine;
}

/// On few kernels. Its results are held to f32's limits, unless the test says otherwise.
Problem unpacked(Problem problem, std::int64_t tokens) {
  problem.layout = QJ_UNPACKED;
  const std::vector<std::string> plans = device().plans(problem, tokens);
  problem.plan =
      *std::ranges::find_if(plans, [](const std::string& plan) { return plan.find("int8") == std::string::npos; });
  return problem;
}

Problem up_and_gate(std::int64_t tokens = 64) {
  Problem problem = gated(routed(packed("Q4_K", 256, 40), 11, 3));
  problem.output = QJ_F16;
  return unpacked(problem, tokens);
}

Problem down() {
  Problem problem = routed(packed("Q8_0", 256, 37), 11, 3, true);
  problem.input = problem.output = QJ_BF16;
  return unpacked(problem, 64);
}

std::size_t expert_bytes(const Layer& layer) {
  std::size_t bytes = 0;
  for (const Weights& weights : layer.weights()) bytes += weights.memory().size();
  return bytes / layer.prepared().problem.experts;
}

/// A trial whose weights, biases and multipliers have been moved to the host.
class HostTrial {
 public:
  HostTrial(const Layer& layer, const LayerLaunch& launch, Held held) : trial(layer, launch), held_(held) {
    const Problem& problem = layer.prepared().problem;
    const std::size_t multipliers = problem.experts * sizeof(float);
    const std::size_t biases = multipliers * packing_of(problem).n;
    move(args.weights, layer.weights().front().memory().size());
    move(args.up_weights, layer.weights().back().memory().size());
    move(args.bias, biases);
    move(args.up_bias, biases);
    move(args.multiplier, multipliers);
    move(args.up_multiplier, multipliers);
  }

  qj_host_experts_report run(const HostExpertsKernel& kernel, qj_stream stream = nullptr) {
    if (const std::size_t bytes = kernel.workspace_bytes(args.tokens); bytes != workspace_.size())
      workspace_ = Memory(bytes, kPoison);
    args.workspace = workspace_.data();
    args.workspace_bytes = workspace_.size();
    return kernel.matmul(args, stream);
  }

  /// Runs it from y as it was at first.
  qj_host_experts_report expect_right(const HostExpertsKernel& kernel) {
    INFO(trial.describe() << (held_ == Held::pinned ? "\npinned" : "\nmapped"));
    trial.y().memory().write(first_y_);
    const qj_host_experts_report report = run(kernel);
    expect_none(trial.faults());
    CHECK(report.pinned == (held_ == Held::pinned ? 1 : 0));
    return report;
  }

  [[nodiscard]] Bytes y() const { return trial.y().memory().read(); }
  [[nodiscard]] Bytes resident_y() const {
    trial.y().memory().write(first_y_);
    trial.launch();
    return y();
  }

  /// Of each expert that has any, fewest first.
  [[nodiscard]] std::vector<std::int64_t> slot_counts(const Problem& problem) const {
    std::vector<std::int32_t> ids(args.tokens * problem.top_k);
    device().copy(ids.data(), args.ids, ids.size() * sizeof(std::int32_t));
    std::vector<std::int64_t> counts;
    for (int expert = 0; expert < problem.experts; ++expert)
      if (const auto count = std::ranges::count(ids, expert); count > 0) counts.push_back(count);
    std::ranges::sort(counts);
    return counts;
  }

  LayerTrial trial;
  MatmulArgs args = trial.args();

 private:
  template <class T>
  void move(const T*& array, std::size_t bytes) {
    if (array == nullptr) return;
    std::byte* copy = nullptr;
    if (held_ == Held::pinned) {
      copy = arrays_.emplace_back(quantjit::alloc_pinned(device(), bytes)).get();
    } else {
      copy = static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
      arrays_.emplace_back(copy, [bytes](std::byte* pages) { munmap(pages, bytes); });
    }
    device().copy(copy, array, bytes);
    if (held_ == Held::mapped) REQUIRE(mprotect(copy, bytes, PROT_READ) == 0);
    array = reinterpret_cast<const T*>(copy);
  }

  Held held_;
  Bytes first_y_ = y();
  Memory workspace_;
  std::vector<std::shared_ptr<std::byte>> arrays_;
};

/// A library whose CPU does not round activations to 8 bits, so that a fault cannot hide in that error.
struct Exact : Configured {
  Exact() : Configured{{"QUANTJIT_INT8", "0"}, {"QUANTJIT_THREADS", "4"}, {"QUANTJIT_TRACE", "1"}} {}

  [[nodiscard]] HostExpertsKernel kernel(const Layer& layer, double fraction, int batch_experts = 2) const {
    return HostExperts(opened, {QJ_SHARE_FRACTION, fraction, 2 * expert_bytes(layer) * batch_experts})
        .prepare(layer.prepared().problem);
  }
};

LayerLaunch any_launch(Random& random) {
  const auto flip = [&] { return random.between(0, 1) == 1; };
  return {.tokens = random.among(std::array{1, 2, 7, 19, 45}),
          .x = random.among(kSpacings),
          .y = random.among(kSpacings),
          .biases = static_cast<unsigned>(random.between(0, 3)),
          .multipliers = static_cast<unsigned>(random.between(0, 3)),
          .accumulate = flip(),
          .constant_weights = flip(),
          .max_blocks = flip() ? 0 : 3,
          .routing = random.among(kRoutings),
          .per_slot = flip()};
}

/// The CPU has the experts with the fewest slots, and only the others are copied.
void expect_division(const qj_host_experts_report& report, const HostTrial& host, const Layer& layer, double fraction) {
  const std::vector<std::int64_t> counts = host.slot_counts(layer.prepared().problem);
  const std::int64_t taken = std::lround(fraction * static_cast<double>(counts.size()));
  CHECK(report.routed_experts == std::ssize(counts));
  CHECK(report.cpu_experts == taken);
  CHECK(report.cpu_slots == std::accumulate(counts.begin(), counts.begin() + taken, std::int64_t{0}));
  CHECK(report.copied_bytes == (counts.size() - taken) * expert_bytes(layer));
}

TEST_CASE("Host-resident experts are right at any share, and with none have resident ones' bits", "[host-experts]") {
  if (!on_gpu()) return;
  Problem mixed = gated(routed(packed("Q4_K", 256, 24), 7, 2), QJ_GEGLU, QJ_MIXED_WEIGHTS);
  mixed.up_format = format_id("Q8_0");
  const Problem fused = gated(routed(packed("Q4_K", 256, 24), 7, 4, true), QJ_SWIGLU_CLAMPED, QJ_FUSED_WEIGHT);
  const Exact exact;
  Random random(base_seed() + my_card());
  for (const Problem& problem :
       in_turn({up_and_gate(), up_and_gate(1), down(), unpacked(mixed, 64), unpacked(fused, 1)})) {
    const Layer layer(exact.prepare(problem), Scales::rising_by_row);  // some results are zeros, of either sign
    for (const double fraction : {0.0, 0.4, 1.0}) {
      const std::array kernels{exact.kernel(layer, fraction, 1), exact.kernel(layer, fraction, 3),
                               exact.kernel(layer, fraction, 100)};
      for (int round = 0; round < by_effort(6, 24, 96); ++round) {
        HostTrial host(layer, any_launch(random), round % 2 == 0 ? Held::pinned : Held::mapped);
        INFO(host.trial.describe() << "\nfraction " << fraction << ", round " << round);
        expect_division(host.expect_right(kernels.at(round % 3)), host, layer, fraction);
        const Bytes first = host.y();
        if (fraction == 0) {
          CHECK((first == host.resident_y()));
        } else {
          host.expect_right(kernels.at((round + 1) % 3));
          CHECK((first == host.y()));
        }
      }
    }
  }
}

TEST_CASE("Zeros keep their signs through the batches of an unfused gate", "[host-experts]") {
  if (!is_mine()) return;
  Problem problem = gated(routed(packed("Q4_K", 256, 24), 7, 2), QJ_GEGLU, QJ_MIXED_WEIGHTS);
  problem.up_format = format_id("Q8_0");
  problem.output = GENERATE(QJ_F32, QJ_F16);
  const Exact exact;
  const Layer layer(exact.prepare(unpacked(problem, 64)));
  HostTrial host(layer, {.tokens = 19, .routing = Routing::strays}, Held::pinned);
  const std::vector<float> zeros(problem.experts);
  const Memory resident_zeros(std::as_bytes(std::span(zeros)));
  MatmulArgs resident = host.trial.args();
  resident.up_multiplier = reinterpret_cast<const float*>(resident_zeros.data());
  host.args.up_multiplier = zeros.data();
  layer.prepared().kernel.matmul(resident);
  const Bytes wanted = host.y();
  CHECK(std::ranges::any_of(host.trial.y().read().values, [](float y) { return y == 0 && std::signbit(y); }));
  for (const int batch_experts : {1, 3, 100}) {
    host.trial.y().poison();
    host.run(exact.kernel(layer, 0, batch_experts));
    CHECK((host.y() == wanted));
  }
}

TEST_CASE("A block in one call is its two matmuls", "[host-experts][block]") {
  if (!is_mine()) return;
  const qj_type hidden = GENERATE(QJ_F32, QJ_F16);
  Problem first = gated(routed(packed("Q4_K", 256, 64), 11, 3));
  Problem second = routed(packed("Q8_0", 64, 36), 11, 3, hidden == QJ_F32);
  first.output = second.input = hidden;
  const std::array problems{unpacked(first, 64), unpacked(second, 64)};
  const Exact exact;
  const std::array layers{Layer(exact.prepare(problems[0])), Layer(exact.prepare(problems[1]))};
  Random random(base_seed());
  for (const double fraction : {0.0, 0.4, 1.0}) {
    const auto kernels =
        HostExperts(exact.opened, {QJ_SHARE_FRACTION, fraction, 2 * expert_bytes(layers[0])}).prepare(problems);
    for (int round = 0; round < by_effort(4, 24, 96); ++round) {
      LayerLaunch launch = any_launch(random);
      const bool accumulate = std::exchange(launch.accumulate, false);
      HostTrial up(layers[0], launch, round % 2 == 0 ? Held::pinned : Held::mapped);
      launch.accumulate = accumulate, launch.per_slot = true;
      HostTrial down(layers[1], launch, round % 4 < 2 ? Held::pinned : Held::mapped);
      INFO(up.trial.describe() << "\n" << down.trial.describe() << "\nfraction " << fraction);
      down.args.x = up.args.y, down.args.x_stride = up.args.y_stride, down.args.ids = up.args.ids;
      const Bytes before = down.y();
      const auto copied = up.run(kernels[0]).copied_bytes;
      const qj_host_experts_report apart = down.run(kernels[1]);
      const Bytes wanted = down.y();
      const std::vector<float> wanted_values = down.trial.y().read().values;

      up.trial.y().poison();
      down.trial.y().memory().write(before);
      const qj_host_experts_report whole = kernels[0].block(up.args, kernels[1], down.args);
      CHECK(whole.cpu_slots == apart.cpu_slots);
      CHECK(whole.copied_bytes == copied + apart.copied_bytes);
      if (hidden == QJ_F32 || fraction == 0) {
        CHECK((down.y() == wanted));
        continue;
      }
      // The CPU's hidden values are not rounded to f16, which errs by 2^-11 at most.
      std::vector<float> errors = down.trial.y().read().values;
      std::ranges::transform(errors, wanted_values, errors.begin(), std::minus{});
      CHECK(rms(errors) <= 0x1p-11 * rms(wanted_values));

      MatmulArgs other = down.args;
      other.ids = down.trial.args().ids;
      CHECK_THROWS_WITH(kernels[0].block(up.args, kernels[1], other), says("same tokens and ids"));
      other = down.args, other.flags = 0;
      CHECK_THROWS_WITH(kernels[0].block(up.args, kernels[1], other), says("must be its first y"));
      CHECK_THROWS_WITH(kernels[1].block(down.args, kernels[0], up.args), says("cannot read"));
    }
  }
}

TEST_CASE("Host-resident experts of every format, with the CPU's usual arithmetic", "[host-experts][formats]") {
  if (!on_gpu()) return;
  std::vector<Problem> problems;
  for (const qj_format format : is_thinned() ? std::vector{format_id("Q6_K"), format_id("MXFP4")} : all_formats())
    if (format != QJ_FORMAT_MXFP8)
      problems.push_back(unpacked(routed({.format = format, .k = 256, .n = 32}, 6, 2), 64));
  problems = in_turn(problems);
  const Configured usual{{"QUANTJIT_CPU_SHARE", "0.5"}};
  const std::vector<HostExpertsKernel> kernels = HostExperts(usual.opened).prepare(problems);
  const quantjit::Device cpu(usual.library, "cpu");
  for (std::size_t i = 0; i < problems.size(); ++i) {
    problems[i].plan.clear();
    const Layer layer({problems[i], cpu.prepare(problems[i]), {}});  // whose plan sets the limit
    HostTrial host(layer, {.tokens = 20, .biases = 1}, i % 2 == 0 ? Held::pinned : Held::mapped);
    expect_division(host.expect_right(kernels[i]), host, layer, 0.5);
  }
}

TEST_CASE("Mapped experts that are larger than the ring's slots, and more than the ring", "[host-experts]") {
  if (!is_mine()) return;
  const Exact exact;
  const Layer layer(exact.prepare(unpacked(routed({.format = format_id("F32"), .k = 1024, .n = 288}, 5, 5), 1)));
  HostTrial host(layer, {.tokens = 1}, Held::mapped);
  CHECK(host.expect_right(exact.kernel(layer, 0)).routed_experts == 5);
  CHECK(host.expect_right(exact.kernel(layer, 0.2, 1)).cpu_experts == 1);
}

TEST_CASE("The share is off by default, and while the pool is marked busy", "[host-experts]") {
  if (!is_mine()) return;
  const Exact exact;
  const Layer layer(exact.prepare(up_and_gate()));
  HostTrial host(layer, {.tokens = 30}, Held::pinned);
  const Bytes resident = host.resident_y();
  const auto expect = [&](const HostExpertsKernel& kernel, int cpu_experts, const std::string& reason) {
    CHECK(host.expect_right(kernel).cpu_experts == cpu_experts);
    CHECK((host.y() == resident) == (cpu_experts == 0));
    CHECK_THAT(exact.watcher.messages.back(), says(fmt::format("the CPU takes {} of 11 experts", cpu_experts)));
    CHECK_THAT(exact.watcher.messages.back(), says(reason));
  };
  expect(HostExperts(exact.opened).prepare(up_and_gate()), 0, "the share is off");
  const HostExpertsKernel sharing = exact.kernel(layer, 1);
  for (int round = 0; round < 2; ++round) {
    expect(sharing, 11, "the share is fixed");
    quantjit::mark_pool_busy(exact.library, true);
    expect(sharing, 0, "the pool is busy");
    quantjit::mark_pool_busy(exact.library, false);
  }
}

TEST_CASE("Auto measures both sides, and then decides", "[host-experts]") {
  if (!is_mine()) return;
  const Exact exact;
  const Layer layer(exact.prepare(down()));
  const HostExpertsKernel kernel = HostExperts(exact.opened, {.cpu_share = QJ_SHARE_AUTO}).prepare(down());
  HostTrial host(layer, {.tokens = 12, .biases = 1, .accumulate = true, .per_slot = true}, Held::pinned);
  // The first call of each kind allocates, and is not counted.
  for (const auto& [reason, calls] :
       {std::pair{"measuring the copies", 3}, {"measuring the CPU", 3}, {"auto finds", 2}})
    for (int call = 0; call < calls; ++call) {
      host.expect_right(kernel);
      CHECK_THAT(exact.watcher.messages.back(), says(reason));
    }
  CHECK(HostTrial(layer, {.tokens = 3, .routing = Routing::nowhere}, Held::mapped).expect_right(kernel).copied_bytes ==
        0);
}

TEST_CASE("Calls in several streams and threads take turns, and outlive their handles", "[host-experts]") {
  if (!is_mine()) return;
  const Exact exact;
  const std::array layers{Layer(exact.prepare(up_and_gate())), Layer(exact.prepare(down()))};
  std::vector<HostExpertsKernel> kernels =
      HostExperts(exact.opened, {QJ_SHARE_FRACTION, 0.3, 4 * expert_bytes(layers[0])})
          .prepare(std::array{up_and_gate(), down()});
  HostTrial first(layers[0], {.tokens = 21, .biases = 3}, Held::mapped);
  HostTrial second(layers[1], {.tokens = 9, .biases = 1}, Held::pinned);
  const Stream stream;
  auto other = std::async(std::launch::async, [&] {
    for (int round = 0; round < 3; ++round) second.run(kernels[1], stream.get());
  });
  for (int round = 0; round < 3; ++round) first.run(kernels[0]);
  other.get();
  // Neither stream waits for the other, and the first call is still in flight when the second begins.
  const Stream another;
  for (const HostTrial* host : {&first, &second}) host->trial.y().poison();
  first.run(kernels[0], another.get());
  second.run(kernels[1], stream.get());
  kernels.clear();
  expect_none(first.trial.faults());
  expect_none(second.trial.faults());
}

TEST_CASE("What host-resident experts cannot do is refused", "[host-experts][arguments]") {
  const auto refuse = [](const std::string& cause, const std::function<void()>& call) {
    INFO(cause);
    CHECK_THROWS_WITH(call(), says(cause));
  };
  if (!on_gpu()) {
    refuse("needs a GPU", [] { HostExperts{device()}; });
    refuse("needs a GPU", [] { quantjit::alloc_pinned(device(), 16); });
    return;
  }
  if (!has_turn()) return;
  const Exact exact;
  refuse("fraction is 1.5", [&] { HostExperts(exact.opened, {QJ_SHARE_FRACTION, 1.5}); });
  refuse("fraction is nan", [&] { HostExperts(exact.opened, {QJ_SHARE_FRACTION, NAN}); });
  refuse("not QJ_SHARE_FRACTION", [&] { HostExperts(exact.opened, {QJ_SHARE_AUTO, 0.5}); });
  for (const char* text : {"1.01", "-0.1", "nan", "half", "0.5x"})
    refuse("off, auto or a fraction", [&] { quantjit::Library{{"QUANTJIT_CPU_SHARE", text}}; });
  const auto refuse_problem = [&](const std::string& cause, const Problem& problem, std::size_t staging = 0) {
    refuse(cause, [&] { static_cast<void>(HostExperts(exact.opened, {.staging_bytes = staging}).prepare(problem)); });
  };
  refuse_problem("not a matmul with experts", {.k = 256, .n = 16});
  refuse_problem("packed", first_experts());
  refuse_problem("MXFP8", routed({.format = QJ_FORMAT_MXFP8, .k = 256, .n = 16}, 4, 2));
  refuse_problem("two experts", up_and_gate(), 1000);

  Problem combined = up_and_gate();
  combined.combine = true;  // which takes workspace, whatever the plan
  const Layer layer(exact.prepare(combined));
  const HostExpertsKernel kernel = exact.kernel(layer, 0.5);
  HostTrial host(layer, {.tokens = 30, .biases = 3}, Held::mapped);
  host.expect_right(kernel);
  const Bytes right = host.y();
  const auto refuse_args = [&](const std::string& cause, const std::function<void(MatmulArgs&)>& spoil) {
    MatmulArgs args = host.args;
    spoil(args);
    refuse(cause, [&] { kernel.matmul(args); });
  };
  const std::vector<std::int32_t> ids(90);
  refuse_args("weights is in a GPU's", [&](MatmulArgs& args) { args.weights = host.trial.args().weights; });
  refuse_args("up_bias is in a GPU's", [&](MatmulArgs& args) { args.up_bias = host.trial.args().up_bias; });
  refuse_args("ids is in the host's", [&](MatmulArgs& args) { args.ids = ids.data(); });
  refuse_args("up_weights is NULL", [](MatmulArgs& args) { args.up_weights = nullptr; });
  refuse_args("workspace", [](MatmulArgs& args) { --args.workspace_bytes; });
  Bytes pageable(host.args.workspace_bytes + QJ_ALIGNMENT);
  const auto pinned = quantjit::alloc_pinned(device(), pageable.size());
  for (std::byte* const memory : {pageable.data(), pinned.get()})
    refuse_args("workspace is in the host's",
                [&](MatmulArgs& args) { args.workspace = memory, args.workspace_bytes = pageable.size(); });
  const qj_matmul_args args = quantjit::detail::to_c(host.args);
  refuse("only qj_host_experts_matmul", [&] { quantjit::check(qj_matmul(kernel.get(), &args, nullptr)); });
  refuse("from qj_host_experts_prepare",
         [&] { quantjit::check(qj_host_experts_matmul(layer.prepared().kernel.get(), &args, nullptr, nullptr)); });
  const Stream stream;
  const std::function<void()> replay = stream.capture([&] {  // which the refusals leave whole
    refuse("capturing", [&] { kernel.matmul(host.args, stream.get()); });
    refuse("capturing", [&] { kernel.matmul(host.args); });
  });
  replay();
  CHECK(kernel.matmul({}).routed_experts == 0);
  CHECK((host.y() == right));
}

TEST_CASE("Prewarming the problem serves its host-resident form", "[host-experts]") {
  if (!is_mine()) return;
  const ScratchFolder folder;
  const std::string cache = folder.path();
  const Problem problem = down();
  quantjit::Library({{"QUANTJIT_CACHE_DIR", cache}}).prewarm(device().info().target, std::array{problem});
  const Configured offline{{"QUANTJIT_CACHE_DIR", cache}, {"QUANTJIT_NO_COMPILE", "1"}};
  const Layer layer(offline.prepare(problem));
  HostTrial(layer, {.tokens = 5}, Held::pinned).expect_right(HostExperts(offline.opened).prepare(problem));
}

}  // namespace
}  // namespace qj::test
