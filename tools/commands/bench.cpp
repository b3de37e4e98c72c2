// `quantjit bench`: times kernels on weights that come cold from memory, as a model's do.
// A timed run rotates over enough copies of the weights to exceed the last-level cache several times, and each launch
// has its own output. The time covers all between the caller's input and output, converting activations included.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <set>
#include <span>
#include <stdexcept>

#include "tools/commands/commands.hpp"
#include "tools/floats.hpp"
#include "tools/text.hpp"
#include "tools/workload/cases.hpp"
#include "tools/workload/comparisons.hpp"
#include "tools/workload/operands.hpp"
#include "tools/workload/timer.hpp"

namespace qj::tools {
namespace {

bool reads_packed(const Case& one) { return one.problem.layout == QJ_PACKED || one.problem.operation == QJ_UNPACK; }

/// The bytes of the experts that `tokens` tokens go to; all, if there are none.
std::size_t bytes_read(const Projection& projection, std::int64_t tokens) {
  if (!projection.routed()) return projection.bytes();
  const std::vector<std::int32_t> ids = even_routes(projection, tokens).ids;
  return projection.bytes() / projection.shape.experts * std::set(ids.begin(), ids.end()).size();
}

double flops_of(const Projection& projection, std::int64_t tokens) {
  double weights = 0;
  for (const Matrix& matrix : projection.matrices()) weights += static_cast<double>(matrix.k * matrix.n);
  return 2 * weights * static_cast<double>(projection.slots(tokens));
}

/// Where each of a matmul's outputs starts if they lie one after another, and then where they end.
std::vector<std::size_t> output_offsets(const Projection& projection, const Case& one) {
  std::vector<std::size_t> offsets{0};
  for (const Projection& own : projection.each_alone())
    offsets.push_back(offsets.back() +
                      (own.output(one.problem, one.tokens).bytes() + QJ_ALIGNMENT - 1) / QJ_ALIGNMENT * QJ_ALIGNMENT);
  return offsets;
}

std::size_t output_bytes(const Group& group, const Case& one) {
  const quantjit::Problem& problem = one.problem;
  if (problem.operation == QJ_PACK) return one.kernel.packed_bytes();
  if (problem.operation == QJ_UNPACK) return group.projection.matrices().front().extent().bytes();
  if (problem.operation == QJ_DEQUANTIZE) return problem.k * problem.n * bytes_of(problem.output);
  return group.projection.output(problem, one.tokens).bytes();
}

/// Copies of a made-up matrix, in the layouts that its cases read.
class ColdMatrix {
 public:
  void load(const quantjit::Device& device, const Group& group, std::size_t index, std::size_t copies) {
    const Matrix matrix = group.projection.matrices().at(index);
    const quantjit::Buffer original = upload_rows(device, sample_rows(matrix, index), matrix.extent());
    if (std::ranges::any_of(group.cases, reads_packed))
      packed_.assign(device, pack_weights(device, group.packs.at(index), matrix, original), copies);
    if (!std::ranges::all_of(group.cases, reads_packed)) unpacked_.assign(device, original, copies);
  }

  [[nodiscard]] const std::byte* copy(const Case& one, std::size_t i) const {
    return reads_packed(one) ? packed_[i] : unpacked_[i];
  }

 private:
  Copies packed_;
  Copies unpacked_;
};

/// A matmul case with its routes and weights, ready to launch on any copy of them.
class Call {
 public:
  Call(const quantjit::Device& device, const Group& group, const Case& one, std::span<const ColdMatrix> weights)
      : case_(one),
        weights_(weights.first(group.projection.matrices().size())),
        extents_(group.projection, one.problem, one.tokens),
        offsets_(output_offsets(group.projection, one)),
        routes_(device, group.projection, even_routes(group.projection, one.tokens)) {}

  void operator()(std::size_t i, const std::byte* x, std::byte* y, const quantjit::Buffer& workspace,
                  qj_stream stream) const {
    const std::size_t outputs = extents_.outputs().size();
    std::array<qj_sibling_args, QJ_MAX_SIBLINGS> siblings{};
    for (std::size_t own = 1; own < outputs; ++own)
      siblings.at(own - 1) = extents_.sibling(own, weights_[own].copy(case_, i), y + offsets_[own]);
    const quantjit::MatmulArgs args{.flags = QJ_CONSTANT_WEIGHTS,
                                    .workspace = workspace.data(),
                                    .workspace_bytes = workspace.size(),
                                    .siblings = outputs > 1 ? siblings.data() : nullptr};
    const std::byte* const up = weights_.size() > outputs ? weights_[1].copy(case_, i) : nullptr;
    case_.kernel.matmul(extents_.add_to(routes_.add_to(args), {weights_[0].copy(case_, i), up, x, y}), stream);
  }

 private:
  const Case& case_;
  std::span<const ColdMatrix> weights_;
  MatmulExtents extents_;
  std::vector<std::size_t> offsets_;
  DeviceRoutes routes_;
};

class Bench {
 public:
  Bench(const quantjit::Device& device, const BenchOptions& options)
      : device_(device),
        options_(options),
        timer_(device),
        unrelated_seconds_(options.between ? timer_.unrelated_time() : 0),
        table_(announce(), options.csv) {}

  void run(const Group& group) {
    const Projection& projection = group.projection;
    if (group.cases.empty()) return;
    const std::size_t copies = timer_.copy_count(projection.bytes(), bytes_read(projection, 1));
    if (std::ranges::any_of(group.cases, [](const Case& one) { return one.problem.operation != QJ_QUANTIZE; }))
      load(group, copies, weights_);
    for (const Case& one : group.cases) {
      if (one.problem.operation == QJ_QUANTIZE) {
        time_quantize(group, one);
        continue;
      }
      const std::size_t written = output_bytes(group, one);
      const std::size_t launches = timer_.launch_count(copies, one.tokens, written);
      outputs_.resize(device_, written, launches);
      if (one.problem.operation == QJ_MATMUL)
        time_matmul(group, one, launches);
      else
        time_conversion(group, one, launches);
    }
  }

  void run_block(std::span<const Group> parts) {
    const Projection& gated = parts[kGated].projection;
    const Projection& down = parts[kDown].projection;
    const std::size_t copies =
        timer_.copy_count(gated.bytes() + down.bytes(), bytes_read(gated, 1) + bytes_read(down, 1));
    load(parts[kGated], copies, weights_);
    load(parts[kDown], copies, std::span(weights_).last(1));
    for (std::size_t index = 0; index < parts[kDown].cases.size(); ++index) time_block(parts, index, copies);
  }

  void run_siblings(std::span<const Group> groups) {
    const Group& together = groups.front();
    const std::size_t copies = timer_.copy_count(together.projection.bytes(), together.projection.bytes());
    load(together, copies, weights_);
    for (std::size_t index = 0; index < groups.back().cases.size(); ++index) {
      const Case& alone = groups.back().cases[index];
      const std::size_t written = output_offsets(together.projection, alone).back();
      const std::size_t launches = timer_.launch_count(copies, alone.tokens, written);
      outputs_.resize(device_, written, launches);
      for (const Case& one : together.cases)
        if (one.tokens == alone.tokens && one.problem.layout == alone.problem.layout &&
            one.types_text() == alone.types_text())
          time_matmul(together, one, launches);
      time_separately(groups, index, launches);
    }
  }

 private:
  /// What a row says beside its times.
  struct Work {
    const Projection& projection;
    const Case& one;
    std::string operation;
    std::string plan;
    std::size_t bytes;
    double flops;
    std::string types = one.types_text();
  };

  /// Gives the columns.
  [[nodiscard]] std::vector<Table::Column> announce() const {
    fmt::print(stderr, "Timing on {}, which reads {:.0f} GB/s\n", device_text(device_), timer_.bandwidth() / 1e9);
    std::vector<Table::Column> all{{"format", -7},  {"shape", -15},     {"tokens", 6},          {"us", 10},
                                   {"gb_per_s", 8}, {"tflop_per_s", 8}, {"bandwidth_share", 5}, {"operation", -14},
                                   {"layout", -8},  {"types", -5}};
    if (options_.between) all.insert(all.end(), {{"between_total_us", 1}, {"between_own_us", 1}});
    if (options_.host_cost) all.insert(all.end(), {{"host_us", 1}, {"plain_launch_host_us", 1}});
    all.push_back({"plan", -1});
    return all;
  }

  void load(const Group& group, std::size_t copies, std::span<ColdMatrix> into) const {
    for (std::size_t index = 0; index < group.projection.matrices().size(); ++index)
      into[index].load(device_, group, index, copies);
  }

  /// Timing does not mind where a token starts, so one sample of each type serves every shape.
  quantjit::Buffer input(const Group& group, const Case& one) {
    constexpr std::int64_t kSampleWidth = 257 * kCodesPerScale;
    const qj_type type = one.problem.input;
    const Extent extent = group.projection.input(one.problem, one.tokens);
    std::vector<std::byte>& sample = tokens_[type];
    if (sample.empty()) sample = sample_tokens(kSampleWidth, type);
    if (!extent.scales) return upload_repeated(device_, sample, extent.bytes());
    quantjit::Buffer x = upload_repeated(device_, std::span(sample).first(code_count(sample)), extent.bytes());
    const quantjit::Buffer scales =
        upload_repeated(device_, std::span(sample).subspan(code_count(sample)), extent.matrix_scale_bytes());
    x.write(scales.data(), scales.size(), extent.value_bytes());
    return x;
  }

  void time_matmul(const Group& group, const Case& one, std::size_t launches) {
    const Projection& projection = group.projection;
    const quantjit::Buffer workspace = device_.alloc(one.kernel.workspace_bytes(one.tokens));
    const quantjit::Buffer x = input(group, one);
    const Call call(device_, group, one, weights_);
    report({projection, one, group.operation_text(one), one.plan_text(), bytes_read(projection, one.tokens),
            flops_of(projection, one.tokens)},
           launches, [&](std::size_t i, qj_stream stream) { call(i, x.data(), outputs_[i], workspace, stream); });
  }

  void time_separately(std::span<const Group> groups, std::size_t index, std::size_t launches) {
    const Projection& projection = groups.front().projection;
    const Case& first = groups[1].cases[index];
    std::vector<Call> calls;
    std::string plans;
    std::size_t workspace_bytes = 0;
    for (const Group& own : groups.subspan(1)) {
      const Case& one = own.cases[index];
      plans += (calls.empty() ? "" : " | ") + one.plan_text();
      workspace_bytes = std::max(workspace_bytes, one.kernel.workspace_bytes(one.tokens));
      calls.emplace_back(device_, own, one, std::span(weights_).subspan(calls.size()));
    }
    const quantjit::Buffer workspace = device_.alloc(workspace_bytes);
    const quantjit::Buffer x = input(groups[1], first);
    const std::vector<std::size_t> offsets = output_offsets(projection, first);
    report({projection, first, "separate", plans, projection.bytes(), flops_of(projection, first.tokens)}, launches,
           [&](std::size_t i, qj_stream stream) {
             for (std::size_t own = 0; own < calls.size(); ++own)
               calls[own](i, x.data(), outputs_[i] + offsets[own], workspace, stream);
           });
  }

  /// The input is not cold: in a model, the kernel before has just written it.
  void time_quantize(const Group& group, const Case& one) {
    const quantjit::Buffer x = input(group, one);
    const Extent y = group.projection.output(one.problem, one.tokens);
    const std::size_t launches = timer_.launch_count(timer_.copy_count(y.bytes(), y.bytes()), one.tokens, y.bytes());
    outputs_.resize(device_, y.bytes(), launches);
    report({group.projection, one, group.operation_text(one), "", x.size() + y.bytes(), 0}, launches,
           [&](std::size_t i, qj_stream stream) {
             one.kernel.quantize({x.data(), outputs_[i], y.scales_in(outputs_[i]), y.rows}, stream);
           });
  }

  void time_conversion(const Group& group, const Case& one, std::size_t launches) const {
    const std::size_t bytes = group.projection.matrices().front().bytes() + output_bytes(group, one);
    const Extent unpacked = group.projection.matrices().front().extent();
    report({group.projection, one, group.operation_text(one), "", bytes, 0}, launches,
           [&](std::size_t i, qj_stream stream) {
             const std::byte* weights = weights_[0].copy(one, i);
             const std::byte* scales = reads_packed(one) ? nullptr : unpacked.scales_in(weights);
             if (one.problem.operation == QJ_PACK) one.kernel.pack_with_scales(weights, scales, outputs_[i], stream);
             if (one.problem.operation == QJ_UNPACK)
               one.kernel.unpack_with_scales(weights, outputs_[i], unpacked.scales_in(outputs_[i]), stream);
             if (one.problem.operation == QJ_DEQUANTIZE)
               one.kernel.dequantize({.weights = weights, .y = outputs_[i], .weight_scales = scales}, stream);
           });
  }

  void time_block(std::span<const Group> parts, std::size_t index, std::size_t copies) {
    const auto case_of = [&](BlockPart part) -> const Case& { return parts[part].cases[index]; };
    const std::int64_t tokens = case_of(kDown).tokens;
    const std::size_t written = output_bytes(parts[kDown], case_of(kDown));
    // Gate's results, or up's.
    const std::size_t half = output_bytes(parts[kPlainGate], case_of(kPlainGate)) / (parts.size() > kPlainUp ? 1 : 2);
    const std::size_t both = (2 * half + QJ_ALIGNMENT - 1) / QJ_ALIGNMENT * QJ_ALIGNMENT;
    // MXFP8 lies after them, where the unfused block finds what the fused one left.
    const std::size_t between = case_of(kGated).problem.output == QJ_MXFP8 ? both : 0;
    const std::size_t hidden_bytes = std::max(both, between + output_bytes(parts[kGated], case_of(kGated)));
    const std::size_t launches = timer_.launch_count(copies, tokens, written + hidden_bytes);
    outputs_.resize(device_, written, launches);
    hidden_.resize(device_, hidden_bytes, launches);
    std::size_t workspace_bytes = 0;
    for (const Group& part : parts)
      workspace_bytes = std::max(workspace_bytes, part.cases[index].kernel.workspace_bytes(tokens));
    const quantjit::Buffer workspace = device_.alloc(workspace_bytes);
    const quantjit::Buffer tokens_in = input(parts[kGated], case_of(kGated));
    const std::byte* const x = tokens_in.data();

    std::vector<Call> calls;
    constexpr std::array<std::size_t, 4> kFirstMatrix{0, kMostMatrices - 1, 0, 1};  // of each part, in `weights_`
    for (const Group& part : parts)
      calls.emplace_back(device_, part, part.cases[index], std::span(weights_).subspan(kFirstMatrix.at(calls.size())));
    const auto work = [&](const char* operation, BlockPart first) {
      const Projection& gated = parts[kGated].projection;
      const Projection& down = parts[kDown].projection;
      return Work{gated,
                  case_of(kDown),
                  operation,
                  case_of(first).plan_text() + " | " + case_of(kDown).plan_text(),
                  bytes_read(gated, tokens) + bytes_read(down, tokens),
                  flops_of(gated, tokens) + flops_of(down, tokens),
                  block_types_text(case_of(kGated).problem, case_of(kDown))};
    };

    report(work("block", kGated), launches, [&](std::size_t i, qj_stream stream) {
      calls[kGated](i, x, hidden_[i] + between, workspace, stream);
      calls[kDown](i, hidden_[i] + between, outputs_[i], workspace, stream);
    });
    report(work("unfused-block", kPlainGate), launches, [&](std::size_t i, qj_stream stream) {
      calls[kPlainGate](i, x, hidden_[i], workspace, stream);
      if (calls.size() > kPlainUp) calls[kPlainUp](i, x, hidden_[i] + half, workspace, stream);
      device_.sweep(hidden_[i], both, stream);  // in place of an engine's own activation kernel
      calls[kDown](i, hidden_[i] + between, outputs_[i], workspace, stream);
    });
  }

  void report(const Work& work, std::size_t launches, const Launch& launch) const {
    const double seconds = timer_.time(launches, launch);
    const double bytes_per_second = static_cast<double>(work.bytes) / seconds;
    const auto microseconds = [](double time) { return fmt::format("{:.2f}", time * 1e6); };
    std::vector<std::string> row{work.projection.format_text(),
                                 work.projection.shape_text(),
                                 std::to_string(work.one.tokens),
                                 microseconds(seconds),
                                 fmt::format("{:.1f}", bytes_per_second / 1e9),
                                 fmt::format("{:.3f}", work.flops / seconds / 1e12),
                                 fmt::format("{:.3f}", bytes_per_second / timer_.bandwidth()),
                                 work.operation,
                                 work.one.layout_text(),
                                 work.types};
    const Launch unrelated = [&](std::size_t, qj_stream stream) { timer_.run_unrelated(stream); };
    if (options_.between) {
      const double total = timer_.time(launches, [&](std::size_t i, qj_stream stream) {
        launch(i, stream);
        unrelated(i, stream);
      });
      row.insert(row.end(), {microseconds(total), microseconds(unrelated_seconds_)});
    }
    if (options_.host_cost)
      for (const Launch& timed : {launch, unrelated}) row.push_back(microseconds(timer_.host_time(seconds, timed)));
    row.push_back(work.plan);
    table_.print(row);
  }

  quantjit::Device device_;
  const BenchOptions& options_;
  Timer timer_;
  double unrelated_seconds_;
  Table table_;
  std::map<qj_type, std::vector<std::byte>> tokens_;
  std::array<ColdMatrix, kMostMatrices> weights_;  // a projection's, and last a block's down matrix
  Copies hidden_;
  Copies outputs_;
};

}  // namespace

void bench(const BenchOptions& options) {
  if (options.host_experts) {
    bench_host_experts(options);
    return;
  }
  Selection selection = options.selection;
  if (options.block) selection.activations = or_default(selection.activations, {QJ_SWIGLU});
  const Projections projections = select_projections(selection);
  report_skipped(projections.skipped);
  selection.tokens = or_default(selection.tokens, {1, 8, 512});  // one sequence, a batch of them, and a prompt
  const auto make_groups = [&](const Ranking& ranking) {
    std::vector<Group> groups;
    for (const Projection& projection : projections.chosen) {
      if (options.block) {
        std::ranges::move(block_groups(projection, selection, options.hidden_type), std::back_inserter(groups));
        continue;
      }
      Group group{projection};
      for (const qj_operation operation : or_default(selection.operations, {QJ_MATMUL}))
        add_cases(group, operation, selection, ranking);
      if (projection.siblings.empty())
        groups.push_back(std::move(group));
      else
        std::ranges::move(sibling_groups(std::move(group), selection), std::back_inserter(groups));
    }
    return groups;
  };
  const quantjit::Library library = open_library(options.device.threads);
  if (!options.prewarm.empty()) {
    prewarm_cases(library, options.prewarm, make_groups);
    return;
  }
  const quantjit::Device device(library, options.device.name);
  if (options.host_cost && device.info().is_gpu == 0)
    throw std::runtime_error("--host-cost needs a GPU: on the CPU, the call itself does the work");
  std::vector<Group> groups =
      make_groups([&](const quantjit::Problem& problem, std::int64_t tokens) { return device.plans(problem, tokens); });
  prepare_cases(groups, device);

  Bench runner(device, options);
  for (std::span<const Group> rest = groups; !rest.empty();) {
    const Projection& first = rest.front().projection;
    std::size_t count = 1;
    if (options.block)
      runner.run_block(rest.first(count = kPlainGate + first.matrices().size()));
    else if (!first.siblings.empty())
      runner.run_siblings(rest.first(count = 1 + first.matrices().size()));
    else
      runner.run(rest.front());
    rest = rest.subspan(count);
  }
}

}  // namespace qj::tools
