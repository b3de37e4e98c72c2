// Runs our kernels inside ggml's CPU backend, on its threads, from weights as the file has them.
#pragma once

#include "tensors.hpp"

namespace qj::llama {

/// Applies to the backends that are made from now on. Throws, and changes nothing, if there are no kernels for this
/// CPU.
void adopt_cpu(ggml_backend_dev_t device);

}  // namespace qj::llama
