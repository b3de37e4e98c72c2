// CPU devices for each instruction set, and the plain data that their tests pass around.
#pragma once

#include <fmt/format.h>

#include <array>
#include <memory>
#include <memory_resource>
#include <quantjit/quantjit.hpp>
#include <string>
#include <vector>

#include "operations/harness/numbers.hpp"
#include "runtime/host/backend.hpp"
#include "runtime/host/compiler.hpp"
#include "runtime/library.hpp"
#include "support/scratch.hpp"
#include "support/skip.hpp"
#include "x86_twins.hpp"

namespace qj::host {

/// From the default resource, which host_arm.cpp shares with an emulator.
using Bytes = std::pmr::vector<std::byte>;

inline std::shared_ptr<Library> library_for(std::string_view target, const char* threads = "1") {
  static const test::ScratchFolder cache;
  const std::string name(target);
  const std::array settings{qj_setting{"QUANTJIT_CACHE_DIR", cache.path().c_str()},
                            qj_setting{"QUANTJIT_TARGET", name.c_str()}, qj_setting{"QUANTJIT_THREADS", threads}};
  qj_library_options options{};
  options.size = sizeof options;
  options.settings = settings.data();
  options.setting_count = settings.size();
  return std::make_shared<Library>(options);
}

/// Through twins if this CPU lacks the level. Null if it cannot run those either.
inline std::shared_ptr<Device> open_level(const Isa& isa) {
  if (!missing_feature(isa)) return open_device(library_for(isa.name));
  const std::optional<Target> host = find_target("avx2");
  return host && !missing_feature(*host->isa) ? open_twin_device(isa, *host, open_device(library_for("avx2")))
                                              : nullptr;
}

/// Twins are slow to compile, so only a full run has them here.
inline std::vector<std::shared_ptr<Device>> every_level() {
  const char* const full = std::getenv("QUANTJIT_TEST_FULL");
  const bool is_full = full != nullptr && std::string_view(full) == "1";
  std::vector<std::shared_ptr<Device>> devices;
  for (const Isa& isa : isa_levels()) {
    if (const auto device = is_full || !missing_feature(isa) ? open_level(isa) : nullptr)
      devices.push_back(device);
    else
      test::note_skip(fmt::format("this CPU cannot run {}", isa.name));
  }
  return devices;
}

inline std::unique_ptr<Kernel> prepare(Device& device, const Request& request) {
  return std::move(device.prepare(std::span(&request, 1)).front());
}

inline bool has_tiles(const Device& device) {
  const std::optional<Target> target = find_target(device.info().target);
  return target && target->isa->has_tiles;
}

/// By how much of itself the plan may change a weight: tiles round it to within 0.7 of bf16's last place.
inline double weight_rounding(std::string_view plan) { return plan.ends_with("with=rounded-bf16") ? 0.7 * 0x1p-7 : 0; }

/// For each variant, as the planner chooses them for a large matrix.
inline Variants<Plan> usual_plans(const Format& format, const Isa& isa) {
  return {plan_of(Family::stream, format, isa, {}), plan_of(Family::panel, format, isa, {}),
          plan_of(isa.has_tiles ? Family::tiles : Family::panel, format, isa, {})};
}

inline qj_type public_type(FloatType type) { return test::kTypes.at(static_cast<std::size_t>(type)); }
inline float element(const Bytes& all, FloatType type, std::int64_t i) {
  return test::load(public_type(type), &all[i * bytes_of(type)]);
}

/// In a workspace of garbage. On the pool, or else in this many slices, the last first.
inline void run_matmul(const Kernel& kernel, quantjit::MatmulArgs given, int slices = 0) {
  Bytes workspace(kernel.workspace_bytes(given.tokens), test::kPoison);
  given.workspace = workspace.data();
  given.workspace_bytes = workspace.size();
  const qj_matmul_args args = quantjit::detail::to_c(given);
  if (slices == 0) kernel.matmul(args, nullptr);
  for (int stage = 0; stage < QJ_STAGES; ++stage)
    for (int slice = slices - 1; slice >= 0; --slice) kernel.matmul_slice(args, stage, slice, slices);
}

}  // namespace qj::host
