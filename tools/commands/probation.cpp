#include "tools/commands/probation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "tools/isolation.hpp"
#include "tools/text.hpp"
#include "tools/workload/accuracy.hpp"
#include "tools/workload/operands.hpp"

namespace qj::tools {
namespace {

/// Each pair of blocks gets at least three tiles, so that both sets of sums are used and the first is used again. The
/// last pair of tiles of tokens has only a part of one. A long K goes round the ring, and a short one is a single
/// stage. All cases but the first have biases and multipliers, by their token counts.
Group standard_group(int processors, bool long_k, bool gated, qj_type output) {
  constexpr std::int64_t kManyTokens = 600;
  const std::int64_t pairs = std::max(processors / 2, 1);
  Projection projection{QJ_FORMAT_MXFP8, {long_k ? 7 * 128 : 128, 256 * (gated ? (pairs + 1) / 2 : pairs)}};
  if (gated) projection.form.activation = QJ_SWIGLU_CLAMPED;
  projection.scale_layout = gated ? QJ_SCALES_128X4 : QJ_SCALES_LINEAR;  // which takes the kernel that tiles them
  quantjit::Problem problem = projection.problem(QJ_MATMUL, gated ? QJ_UNPACKED : QJ_PACKED, {QJ_MXFP8, output});
  problem.plan = kOnProbation;
  if (long_k) return {projection, {{problem, kManyTokens + 1}, {problem, 3}}};
  return {projection,
          {{.problem = problem, .tokens = kManyTokens, .twice = true},
           {.problem = problem, .tokens = 131, .twice = true, .odd_strides = true}}};
}

/// Throws at the first wrong result. Returns how many cases there were.
std::size_t verify(const quantjit::Device& device, const Group& group, const Announce& announce) {
  const Projection& projection = group.projection;
  std::vector<std::vector<std::byte>> rows;
  for (const Matrix& matrix : projection.matrices()) rows.push_back(sample_rows(matrix, rows.size()));
  Verifier verifier(device, group, {rows.begin(), rows.end()});
  for (const Case& one : group.cases) {
    announce(fmt::format("{} {} {} {} {} at {}{}{}", group.operation_text(one), projection.format_text(),
                         projection.shape.text(), one.layout_text(), one.types_text(), count_text(one.tokens, "token"),
                         one.twice ? ", launched twice" : "", one.odd_strides ? ", with odd strides" : ""));
    if (const Verdict verdict = verifier.verify(one); !verdict.fault.empty())
      throw std::runtime_error("it gave a wrong result: " + verdict.fault);
    announce("");
  }
  return group.cases.size();
}

/// In the child. Empty if the device lacks the family.
std::string run_cases(const DeviceOptions& options, const std::vector<Group>& asked, const Announce& announce) {
  qj_library_options quiet{};  // the parent opens the same device, and passes on what there is to say of it
  quiet.log = [](void*, qj_log_level, const char*) {};
  const quantjit::Library library({}, quiet);
  std::optional<quantjit::Device> device;
  try {
    if (library.gpu_count() > 0) device.emplace(library, options.name);
  } catch (const quantjit::Error&) {
    return "";
  }
  qj_verdict verdict = QJ_NO_CHECK;
  if (device) quantjit::check(qj_family_verdict(device->get(), kOnProbation, &verdict));
  if (verdict == QJ_NO_CHECK) return "";

  fmt::print(stderr, "Trying the {} family in a process of its own\n", kOnProbation);
  const qj_device_info info = device->info();
  const Ranking ranking = [&](const quantjit::Problem& problem, std::int64_t tokens) {
    return library.plans(info.target, problem, tokens);
  };
  std::size_t cases = 0;
  for (const Group& group : probation_groups(asked, info.processors, ranking)) try {
      std::vector prepared{group};
      prepare_cases(prepared, *device);
      cases += verify(*device, prepared.front(), announce);
    } catch (const quantjit::Error& error) {
      if (error.status() == QJ_OUT_OF_MEMORY) announce("");  // which is no kernel's fault
      throw;
    }
  if (cases == 0) return "";  // the settings rule it out
  return count_text(cases, "case");
}

}  // namespace

std::vector<Group> probation_groups(const std::vector<Group>& asked, int processors, const Ranking& ranking) {
  std::vector<Group> groups;
  for (const bool long_k : {true, false})
    for (const bool gated : {true, false})
      for (const qj_type output : {QJ_F32, QJ_F16, QJ_BF16, QJ_MXFP8})
        groups.push_back(standard_group(processors, long_k, gated, output));
  groups.insert(groups.end(), asked.begin(), asked.end());

  const auto is_family = [](const std::string& plan) { return plan.starts_with(kOnProbation); };
  for (Group& group : groups)
    std::erase_if(group.cases, [&](const Case& one) {
      return one.problem.operation != QJ_MATMUL || std::ranges::none_of(ranking(one.problem, one.tokens), is_family);
    });
  std::erase_if(groups, [](const Group& group) { return group.cases.empty(); });
  return groups;
}

std::optional<Probation> try_family(const DeviceOptions& options, const std::vector<Group>& asked,
                                    std::chrono::seconds time_limit) {
  const auto [end, text, step] =
      run_isolated([&](const Announce& announce) { return run_cases(options, asked, announce); }, time_limit);
  if (end == Outcome::End::returned) return text.empty() ? std::nullopt : std::optional(Probation{QJ_PASSED, text});
  const std::string cause = end == Outcome::End::hung
                                ? fmt::format("it hung for {} s, and its process was killed", time_limit.count())
                            : end == Outcome::End::died ? "it faulted, and its process ended with " + text
                                                        : text;
  if (step.empty()) return Probation{QJ_UNCHECKED, "could not be tried: " + cause};
  return Probation{QJ_FAILED, fmt::format("on {}: {}", step, cause)};
}

bool conclude(const Probation& probation, const quantjit::Device& device) {
  const auto& [verdict, text] = probation;
  if (verdict != QJ_PASSED) fmt::print(stderr, "FAILED {} {}\n", kOnProbation, text);
  if (verdict == QJ_UNCHECKED) return false;
  if (qj_record_verdict(device.get(), kOnProbation, verdict) != QJ_OK) {
    fmt::print(stderr, "FAILED to record the verdict on {}: {}\n", kOnProbation, qj_last_error());
    return false;
  }
  if (verdict == QJ_PASSED)
    fmt::print(stderr, "{} passed {}, and is now used on {}\n", kOnProbation, text, device.info().model);
  else
    fmt::print(stderr, "{} will not be used on {}\n", kOnProbation, device.info().model);
  return verdict == QJ_PASSED;
}

}  // namespace qj::tools
