// From the problems that callers describe to the requests that backends take.
#pragma once

#include <quantjit/quantjit.h>

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/library.hpp"

namespace qj::api {

/// Throws QJ_UNSUPPORTED if there is no such format.
const Format& format_of(qj_format id);

/// A token count must be from `least` to as many as have kMaxExtent slots.
void require_tokens(const Problem& problem, std::int64_t tokens, std::int64_t least, const char* name);

/// Checks each problem, and clears the fields that its operation does not use. Matmuls take the settings.
std::vector<Request> read_requests(const Settings& settings, const qj_problem* problems, std::size_t count);

/// Gives the plan setting to the matmuls that have no plan of their own, if it can serve them on `target`: on
/// `device` if there is one, and else on some device of the target. It cannot choose a family that failed there.
void apply_plan_setting(const std::shared_ptr<Library>& library, std::string_view target, std::span<Request> requests,
                        const Device* device = nullptr);

/// Throws QJ_UNSUPPORTED, listing the targets, if there is no such target.
std::unique_ptr<Toolchain> open_toolchain(const std::shared_ptr<Library>& library, std::string_view target);

}  // namespace qj::api
