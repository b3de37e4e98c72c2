// Takes over the devices of ggml's CUDA backend, which keep their names and their memory.
#pragma once

#include "tensors.hpp"

namespace qj::llama {

/// Applies to the buffers and backends that are made from now on. No card is opened until one is used.
void adopt_gpus(ggml_backend_reg_t registry);

}  // namespace qj::llama
