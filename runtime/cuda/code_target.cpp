#include "runtime/cuda/code_target.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "runtime/cuda/backend.hpp"
#include "runtime/error.hpp"

namespace qj::cuda {
namespace {

bool is_generic(const Architecture& architecture) { return !architecture.name.ends_with('a'); }

/// Cubins, then PTX, each oldest first.
std::vector<CodeTarget> code_targets() {
  std::vector<CodeTarget> all;
  for (const Architecture& architecture : architectures()) all.push_back({&architecture, false});
  for (const Architecture& architecture : architectures())
    if (const Architecture* const generic = generic_form(architecture)) all.push_back({generic, true});
  return all;
}

/// NVIDIA's tables call a B200 "sm_100", so that name too gives the card's own cubins.
std::vector<std::pair<std::string, CodeTarget>> named_targets() {
  std::vector<std::pair<std::string, CodeTarget>> all;
  for (const CodeTarget& code : code_targets()) {
    all.emplace_back(code.name(), code);
    const Architecture* const generic = generic_form(*code.architecture);
    if (generic != nullptr && generic != code.architecture) all.emplace_back(generic->name, code);
  }
  return all;
}

/// Empty if the card runs that code.
std::string why_unfit(const CodeTarget& code, const Hardware& hardware) {
  const Architecture& architecture = *code.architecture;
  const std::pair needed{architecture.major, architecture.minor};
  const std::pair own{hardware.major, hardware.minor};
  if (own < needed) return fmt::format("it needs compute capability {}.{}", needed.first, needed.second);
  if (!is_generic(architecture) && own != needed)
    return fmt::format("it runs only on compute capability {}.{}", needed.first, needed.second);
  if (hardware.shared_bytes < architecture.shared_bytes)
    return fmt::format("its blocks take up to {} KiB of shared memory, and the card allows {}",
                       architecture.shared_bytes >> 10, hardware.shared_bytes >> 10);
  if (!code.is_ptx && own.first != needed.first)
    return fmt::format("its cubins serve one generation, and {} is the form for later ones",
                       CodeTarget{&architecture, true}.name());
  return "";
}

/// Best first.
std::vector<CodeTarget> candidates_for(const Hardware& hardware) {
  std::vector<CodeTarget> candidates;
  const Architecture* const own = find_architecture(hardware.major, hardware.minor);
  for (const CodeTarget& code : code_targets())
    if (code.is_ptx && (own == nullptr || code.architecture != generic_form(*own))) candidates.push_back(code);
  if (own != nullptr) candidates.push_back({own, false});
  std::ranges::reverse(candidates);
  std::erase_if(candidates, [&](const CodeTarget& code) { return !why_unfit(code, hardware).empty(); });
  return candidates;
}

}  // namespace

std::string CodeTarget::name() const {
  return is_ptx ? fmt::format("compute_{}{}", architecture->major, architecture->minor)
                : std::string(architecture->name);
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const auto& [name, code] : named_targets()) names.push_back(name);
  return names;
}

std::optional<CodeTarget> find_code_target(std::string_view name) {
  for (const auto& [known, code] : named_targets())
    if (known == name) return code;
  return std::nullopt;
}

Choice choose_target(const Settings& settings, const Hardware& hardware, int driver) {
  const std::string card =
      fmt::format("{} ({}, compute capability {}.{})", hardware.name, hardware.model, hardware.major, hardware.minor);
  const auto choose = [&](const CodeTarget& code, std::string warning = {}) {
    return Choice{code, &code.architecture->card_for(settings.card.empty() ? hardware.model : settings.card),
                  std::move(warning)};
  };
  if (const auto asked = find_code_target(settings.target)) {
    if (const std::string reason = why_unfit(*asked, hardware); !reason.empty())
      throw Error(QJ_UNSUPPORTED, fmt::format("{} cannot run {} (QUANTJIT_TARGET): {}", card, asked->name(), reason));
    return choose(*asked);
  }

  const std::vector<CodeTarget> candidates = candidates_for(hardware);
  if (candidates.empty())
    throw Error(QJ_UNSUPPORTED,
                fmt::format("there are no kernels for {}; the least demanding target is Pascal's, and {}", card,
                            why_unfit({&architectures().front(), true}, hardware)));
  std::string why_not_best;
  for (const CodeTarget& code : candidates) try {
      Nvrtc::find(settings, code.needs(driver));
      if (why_not_best.empty()) return choose(code);
      return choose(code, fmt::format("{} runs {} in place of {}, for which there is {}", card, code.name(),
                                      candidates.front().name(), why_not_best));
    } catch (const Error& error) {
      if (why_not_best.empty()) why_not_best = error.what();
    }
  return choose(candidates.front());  // which a prewarmed cache may hold
}

}  // namespace qj::cuda
