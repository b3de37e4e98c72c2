// `quantjit check`: runs kernels on a device and compares their results with the reference.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "tools/commands/commands.hpp"
#include "tools/commands/probation.hpp"
#include "tools/text.hpp"
#include "tools/workload/accuracy.hpp"
#include "tools/workload/cases.hpp"
#include "tools/workload/operands.hpp"
#include "tools/workload/scaled_subjects.hpp"

namespace qj::tools {
namespace {

/// Past the widest tile of tokens, with a tail. The awkward shapes are too small for such tiles, or for cuBLAS, to be
/// chosen, so from this count on they take the plans of the longest prompt.
constexpr std::int64_t kPromptTokens = 267;

/// Rows that end inside a tile, and rows that fill their last one.
constexpr std::int64_t kRaggedRows = 301;
constexpr std::int64_t kWholeTileRows = 304;
/// Of every format.
constexpr std::int64_t kWholeBlocksK = 768;

struct Variant {
  std::int64_t n;
  bool routed;
  Form form;
};

/// Each format takes the next of these, since all of them for every format would compile three times the kernels.
constexpr std::array<Variant, 7> kVariants{{
    {kRaggedRows, false, {.activation = QJ_SWIGLU}},
    {kRaggedRows, true, {}},
    {kWholeTileRows, false, {.activation = QJ_GEGLU, .fused_weight = true}},
    {kRaggedRows, true, {.per_slot = true, .combine = true}},
    {kRaggedRows, true, {.activation = QJ_SWIGLU_CLAMPED}},
    {kRaggedRows, false, {.activation = QJ_SWIGLU_CLAMPED, .fused_weight = true}},  // which a GPU does not fuse
    {kWholeTileRows, true, {.activation = QJ_SWIGLU, .fused_weight = true, .per_slot = true, .combine = true}},
}};

/// Shapes that end inside a tile both ways: an odd number of blocks by several tiles of rows, and a tiny matrix. The
/// former is also gated or routed, in one layout.
std::vector<Subject> awkward_subjects(Selection selection) {
  std::vector<Subject> subjects = scaled_subjects(selection);
  std::erase(selection.operations, QJ_QUANTIZE);  // which has no weights, and so no more to do for each format
  if (selection.operations.empty()) return subjects;
  const std::vector<qj_format_info> formats = quantjit::formats();
  for (std::size_t index = 0; index < formats.size(); ++index) {
    const qj_format_info& format = formats[index];
    if (std::ranges::count(or_default(selection.formats, {format.id}), format.id) == 0) continue;
    const auto odd_blocks_near = [&](std::int64_t k) { return (k / format.block_weights | 1) * format.block_weights; };
    subjects.push_back({{format.id, {odd_blocks_near(1300), kRaggedRows}}, selection});
    subjects.push_back({{format.id, {odd_blocks_near(100), 33}}, selection});

    const auto& [n, routed, form] = kVariants.at(index % kVariants.size());
    const qj_layout layout = selection.layouts.at(index / kVariants.size() % selection.layouts.size());
    // A GPU takes unpacked experts only if each starts on 16 bytes.
    Shape shape{odd_blocks_near(700), routed && layout == QJ_UNPACKED ? kWholeTileRows : n};
    if (routed) shape = {shape.k, shape.n, 5, 3};
    Selection narrowed = selection;
    narrowed.layouts = {layout};
    if (!routed) std::erase_if(narrowed.operations, [](qj_operation operation) { return operation != QJ_MATMUL; });
    if (!narrowed.operations.empty()) subjects.push_back({{format.id, shape, form}, narrowed});

    // Every few formats have the next two as siblings.
    constexpr std::size_t kFormatsPerMix = 6;
    std::erase_if(narrowed.operations, [](qj_operation operation) { return operation != QJ_MATMUL; });
    if (index % kFormatsPerMix != 0 || narrowed.operations.empty()) continue;
    subjects.push_back({{format.id, {kWholeBlocksK, kRaggedRows}}, narrowed});
    for (const std::size_t step : {1, 2})
      subjects.back().projection.siblings.push_back(
          {formats[(index + step) % formats.size()].id, static_cast<std::int64_t>(37 * step)});
  }
  return subjects;
}

/// With neither a model nor a shape, the options that were not given cover everything.
void widen(Selection& selection) {
  selection.operations = or_default(selection.operations, {QJ_MATMUL, QJ_UNPACK, QJ_DEQUANTIZE, QJ_QUANTIZE});
  selection.layouts = or_default(selection.layouts, {QJ_PACKED, QJ_UNPACKED});
  selection.tokens = or_default(selection.tokens, {1, 5, 67, kPromptTokens});
  if (selection.plans.empty() && selection.candidates == 0) selection.families = true;
}

Group cases_of(const Projection& projection, const Selection& selection, const Ranking& ranking) {
  std::vector<qj_operation> operations = or_default(selection.operations, {QJ_MATMUL});
  if (selection.operations.empty() && projection.has_embedding()) operations.push_back(QJ_DEQUANTIZE);
  // Packed bytes mean nothing by themselves: packing is checked by unpacking.
  std::ranges::replace(operations, QJ_PACK, QJ_UNPACK);
  std::ranges::sort(operations);
  operations.erase(std::ranges::unique(operations).begin(), operations.end());
  Group group{projection};
  for (const qj_operation operation : operations) add_cases(group, operation, selection, ranking);
  return group;
}

/// The subjects with MXFP8 weights, on the family that is on probation. If there are none, it is not tried at all.
std::vector<Group> asked_of_probation(const std::vector<Subject>& subjects) {
  std::vector<Group> groups;
  for (Subject subject : subjects) {
    if (subject.projection.format != QJ_FORMAT_MXFP8) continue;
    subject.selection.plans = {kOnProbation};
    subject.selection.candidates = 0;
    subject.selection.families = false;
    groups.push_back(cases_of(subject.projection, subject.selection, {}));
  }
  return groups;
}

/// The device's plans in the order of its target's typical card, so that what is checked can be compiled without it.
Ranking typical_ranking(const quantjit::Library& library, const quantjit::Device& device) {
  return [&](const quantjit::Problem& problem, std::int64_t tokens) {
    const std::vector<std::string> own = device.plans(problem, tokens);
    std::vector<std::string> plans = library.plans(device.info().target, problem, tokens);
    std::erase_if(plans, [&](const std::string& plan) { return std::ranges::find(own, plan) == own.end(); });
    return plans;
  };
}

/// Prints a row for each case, or only one for each projection, with failures on stderr.
class Report {
 public:
  Report(bool each_case, bool csv) : each_case_(each_case), table_(columns(each_case), csv) {}

  void add(const Group& group, const std::string& tensor, const Case& one, const Verdict& verdict) {
    const bool passed = verdict.fault.empty();
    for (Tally* tally : {&group_, &total_}) {
      ++tally->cases;
      tally->failures += passed ? 0 : 1;
    }
    if (verdict.limit > 0 && !std::isnan(worst_.nmse) && !(verdict.nmse * worst_.limit < worst_.nmse * verdict.limit))
      worst_ = verdict;

    const std::string format = group.projection.format_text();
    const std::string shape = group.projection.shape_text();
    const std::string operation = group.operation_text(one);
    if (each_case_) {
      table_.print({format, shape, std::to_string(one.tokens), error_text(verdict.nmse, verdict),
                    error_text(verdict.limit, verdict), passed ? "ok" : "FAILED", operation, one.layout_text(),
                    one.types_text(), tensor, one.plan_text()});
    }
    if (passed) return;
    std::vector<std::string> words{printable(tensor), operation, format, shape, one.layout_text(), one.types_text()};
    std::erase(words, "");
    if (one.tokens > 0) words.push_back(fmt::format("at {} [{}]", count_text(one.tokens, "token"), one.plan_text()));
    fmt::print(stderr, "FAILED {}: {}\n", fmt::join(words, " "), verdict.fault);
  }

  void add_probation(bool passed) {
    ++total_.cases;
    total_.failures += passed ? 0 : 1;
  }

  void end_group(const Group& group) {
    const Projection& projection = group.projection;
    const bool quantizes =
        group.cases.front().problem.operation == QJ_QUANTIZE;  // and does nothing else, as it is last
    if (!each_case_) {
      table_.print({projection.format_text(), projection.shape_text(), std::to_string(group_.cases),
                    error_text(worst_.nmse, worst_), error_text(worst_.limit, worst_),
                    group_.failures == 0 ? "ok" : "FAILED", quantizes ? "quantize" : projection.form_text(),
                    projection.tensors_text()});
    }
    group_ = {};
    worst_ = {};
  }

  void end() const {
    if (total_.failures > 0)
      throw std::runtime_error(fmt::format("{} of {} failed", total_.failures, count_text(total_.cases, "check")));
    fmt::print(stderr, "{} passed\n", count_text(total_.cases, "check"));
  }

 private:
  struct Tally {
    std::size_t cases = 0;
    std::size_t failures = 0;
  };

  static std::vector<Table::Column> columns(bool each_case) {
    if (!each_case)
      return {{"format", -7}, {"shape", -15}, {"checks", 1},      {"worst_nmse", 1},
              {"limit", 8},   {"result", -6}, {"operation", -23}, {"tensors", -1}};
    return {{"format", -7},     {"shape", -15}, {"tokens", 1}, {"nmse", 8},    {"limit", 8}, {"result", -6},
            {"operation", -23}, {"layout", -8}, {"types", -5}, {"tensor", -1}, {"plan", -1}};
  }

  static std::string error_text(double value, const Verdict& verdict) {
    return verdict.limit > 0 ? fmt::format("{:.2e}", value) : "";
  }

  bool each_case_;
  Table table_;
  Tally group_;
  Tally total_;
  Verdict worst_;  // the matmul of the current group that came nearest its limit
};

bool names_family(const std::string& plan) { return plan.find(kOnProbation) != std::string::npos; }

/// Takes back the pass of the family on probation, if this case ran it.
void blame(const quantjit::Device& device, const Case& one) {
  if (!names_family(one.plan_text())) return;
  qj_verdict latest = QJ_NO_CHECK;
  quantjit::check(qj_family_verdict(device.get(), kOnProbation, &latest));
  if (latest != QJ_FAILED) conclude({QJ_FAILED, "in a case of the check itself"}, device);
}

/// Runs a group's cases on these tensors, or on made-up weights if there are none.
void verify(const quantjit::Device& device, const Group& group, const std::vector<const Tensor*>& tensors,
            Report& report) {
  const std::vector<Matrix> matrices = group.projection.matrices();
  std::vector<std::vector<std::byte>> storage(matrices.size());
  std::vector<std::span<const std::byte>> rows;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    if (tensors.empty()) storage[i] = sample_rows(matrices[i], i);
    rows.push_back(tensors.empty() ? storage[i] : host_bytes(*tensors[i], storage[i]));
  }
  Verifier verifier(device, group, rows);
  for (const Case& one : group.cases) try {
      const Verdict verdict = verifier.verify(one);
      report.add(group, tensors.empty() ? "" : names_text(tensors), one, verdict);
      if (!verdict.fault.empty()) blame(device, one);
    } catch (const quantjit::Error& error) {
      if (error.status() != QJ_OUT_OF_MEMORY) blame(device, one);
      throw;
    }
}

}  // namespace

void check(const CheckOptions& options) {
  Selection selection = options.selection;
  const bool everything = selection.model.empty() && selection.shapes.empty();
  if (everything && (!selection.activations.empty() || selection.form != Form{} || !selection.siblings.empty()))
    throw std::runtime_error("the options for gating, experts and siblings need --format and --shape");
  if (everything) widen(selection);
  selection.tokens = or_default(selection.tokens, {1, 5, 67});  // one, a few, and a tile with a tail
  const Projections projections = everything ? Projections{} : select_projections(selection);
  report_skipped(projections.skipped);
  std::vector<Subject> subjects = everything ? awkward_subjects(selection) : std::vector<Subject>();
  for (const Projection& projection : projections.chosen) subjects.push_back({projection, selection});

  const auto make_groups = [&](const Ranking& ranking) {
    std::vector<Group> groups;
    for (const Subject& subject : subjects) {
      const Ranking with_prompts = [&](const quantjit::Problem& problem, std::int64_t tokens) {
        return ranking(problem, everything && tokens >= kPromptTokens ? subject.projection.max_tokens() : tokens);
      };
      Group group = cases_of(subject.projection, subject.selection, with_prompts);
      if (!group.cases.empty()) groups.push_back(std::move(group));
    }
    return groups;
  };
  const std::vector<Group> asked = asked_of_probation(subjects);
  if (!options.prewarm.empty()) {
    prewarm_cases(open_library(options.device.threads), options.prewarm, [&](const Ranking& ranking) {
      std::vector<Group> groups = make_groups(ranking);
      // A card's size changes their shapes, but not their kernels.
      if (!asked.empty()) std::ranges::move(probation_groups(asked, 2, ranking), std::back_inserter(groups));
      return groups;
    });
    return;
  }
  const std::optional<Probation> probation =
      asked.empty() ? std::nullopt : try_family(options.device, asked, std::chrono::seconds(options.time_limit));
  const quantjit::Library library = open_library(options.device.threads);
  const quantjit::Device device(library, options.device.name);
  const bool family_failed = probation && !conclude(*probation, device);
  if (family_failed && std::ranges::any_of(selection.plans, names_family))
    throw std::runtime_error(fmt::format("--plan names {}, which is not run again after that", kOnProbation));
  std::vector<Group> groups = make_groups(typical_ranking(library, device));
  prepare_cases(groups, device);

  fmt::print(stderr, "Checking against float64 on {}\n", device_text(device));
  Report report(options.verbose || options.csv, options.csv);
  if (probation) report.add_probation(!family_failed);
  for (const Group& group : groups) {
    if (group.projection.uses.empty()) verify(device, group, {}, report);
    for (const auto& tensors : group.projection.uses) verify(device, group, tensors, report);
    report.end_group(group);
  }
  report.end();
}

}  // namespace qj::tools
