// What a bare `quantjit check` adds for MXFP8 input and output, which its awkward shapes cannot have.
#pragma once

#include <vector>

#include "tools/workload/selection.hpp"

namespace qj::tools {

/// A projection, and what to check on it.
struct Subject {
  Projection projection;
  Selection selection;
};

/// Those that pass the selection's formats, types and operations.
std::vector<Subject> scaled_subjects(const Selection& selection);

}  // namespace qj::tools
