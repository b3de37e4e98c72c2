// What the instructions that copy into shared memory have in common.
#pragma once

#include "machine/shared_memory.hpp"

namespace qj::emulation {

/// The barrier in `memory` that lies where this block's does. `use` is for the message if it is not yet published.
SharedMemory::Barrier& published_barrier(SharedMemory& memory, const gpu::Barrier& own, const char* use);

/// Starts to copy the map's box to the place in `memory` that `to` has in this block's. The caller sees that it lands.
SharedMemory::Range start_box(SharedMemory& memory, void* to, const gpu::TensorMap& map, int column, int row);

}  // namespace qj::emulation
