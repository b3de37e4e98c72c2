// `quantjit prewarm`: fills the cache with all that a model's matrices need, from its headers alone.
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "tools/commands/commands.hpp"
#include "tools/json.hpp"
#include "tools/text.hpp"

namespace qj::tools {
namespace {

/// Whether a GPU could fetch its experts from host memory, which it then multiplies by as they lie.
bool can_stream(const Projection& projection) {
  return projection.routed() && std::ranges::all_of(projection.matrices(), [](const Matrix& matrix) {
           return matrix.format != QJ_FORMAT_MXFP8 && matrix.row_bytes() * matrix.n % QJ_ALIGNMENT == 0;
         });
}

std::vector<quantjit::Problem> problems_to_warm(const std::vector<Projection>& projections,
                                                const Selection& selection) {
  const bool is_model = !selection.model.empty();
  const bool packs = std::ranges::count(or_default(selection.layouts, {QJ_PACKED}), QJ_PACKED) > 0;
  std::vector<qj_operation> usual{QJ_MATMUL};
  if (packs) usual.push_back(QJ_PACK);
  if (packs && is_model) usual.push_back(QJ_UNPACK);  // an engine that packs in place must be able to undo it
  // An engine packs its embeddings only if they double as the output matrix, and its experts only if they fit the card.
  Selection either_layout = selection;
  either_layout.layouts = {QJ_PACKED, QJ_UNPACKED};
  // MXFP8 input starts as floats, of a type that the options do not say.
  const auto reads_input = [](qj_operation operation) { return operation == QJ_MATMUL || operation == QJ_QUANTIZE; };
  Selection floats;
  floats.types = {{.input = QJ_F32}, {.input = QJ_F16}, {.input = QJ_BF16}};
  const bool quantizes = std::ranges::count(selection.types, QJ_MXFP8, &Types::input) > 0 &&
                         std::ranges::any_of(or_default(selection.operations, usual), reads_input);

  std::vector<quantjit::Problem> problems;
  const auto add = [&](const std::vector<quantjit::Problem>& more) {
    problems.insert(problems.end(), more.begin(), more.end());
  };
  for (const Projection& projection : projections) {
    const bool streams = is_model && selection.layouts.empty() && can_stream(projection);
    for (const qj_operation operation : or_default(selection.operations, usual)) {
      if (operation != QJ_PACK)
        add(problems_of(projection, operation, streams && operation == QJ_MATMUL ? either_layout : selection));
      else
        for (const Matrix& matrix : projection.matrices()) problems.push_back(matrix.pack());
    }
    if (selection.operations.empty() && projection.has_embedding())
      add(problems_of(projection, QJ_DEQUANTIZE, either_layout));
    if (quantizes) add(problems_of(projection.each_alone().front(), QJ_QUANTIZE, floats));
  }
  // Packing that was not asked for serves only the matmuls.
  const auto is_incidental = [&](const quantjit::Problem& one) {
    return (one.operation == QJ_PACK || one.operation == QJ_UNPACK) && selection.operations.empty();
  };
  if (std::ranges::all_of(problems, is_incidental))
    throw std::runtime_error("there is no matrix that has kernels for the operations and types asked for");
  return problems;
}

Json counts_json(const qj_prewarm_report& report) {
  return {{"compiled", report.compiled}, {"cached", report.cached}, {"missing", report.missing}};
}

}  // namespace

void prewarm(const PrewarmOptions& options) {
  const Projections projections = select_projections(options.selection);
  report_skipped(projections.skipped);
  const std::vector<quantjit::Problem> problems = problems_to_warm(projections.chosen, options.selection);
  const quantjit::Library library = open_library(options.threads);
  std::vector<std::string> targets = options.targets.empty() ? detect_targets(library) : options.targets;
  // The layers and experts of a model that do not fit the card run on the CPU.
  if (options.targets.empty() && projections.model)
    targets.emplace_back(quantjit::Device(library, "cpu").info().target);
  require_targets(library, targets);

  qj_prewarm_report total{};
  Json by_target = Json::object();
  for (const std::string& target : targets) {
    if (by_target.contains(target)) continue;
    const auto start = std::chrono::steady_clock::now();
    const qj_prewarm_report report = library.prewarm(target, problems, options.check_only);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    total.compiled += report.compiled;
    total.cached += report.cached;
    total.missing += report.missing;
    by_target[target] = counts_json(report);
    if (options.json) continue;
    const std::string others =
        options.check_only ? fmt::format("{} missing", report.missing) : fmt::format("{} compiled", report.compiled);
    fmt::print("{}: kernels for {}: {}, {} cached, in {:.2f} s\n", target,
               count_text(projections.chosen.size(), "matmul"), others, report.cached, took.count());
  }

  if (options.json) {
    Json json = counts_json(total);
    json["targets"] = by_target;
    json["skipped"] = Json::array();
    for (const Skipped& one : projections.skipped)
      json["skipped"].push_back({{"name", one.name}, {"reason", one.reason}});
    print_json(json);
  }
  if (total.missing > 0)
    throw std::runtime_error(
        fmt::format("the cache lacks {}; prewarm without --check to compile", count_text(total.missing, "kernel")));
}

}  // namespace qj::tools
