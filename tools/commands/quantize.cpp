// `quantjit quantize`: turns the floats in a .npy file into MXFP8's codes and scales.
#include <fmt/format.h>

#include "tools/commands/commands.hpp"
#include "tools/files/activations.hpp"
#include "tools/mxfp8.hpp"
#include "tools/workload/operands.hpp"

namespace qj::tools {

void quantize(const QuantizeOptions& options) {
  const ActivationReader input({options.input, ""}, options.scale_layout);
  const std::int64_t k = input.shape().empty() ? 0 : input.shape().back();
  if (k == 0 || k > kMaxExtent || k % kCodesPerScale != 0)
    input.values().refuse_shape(fmt::format("its last side must be a multiple of 32, from 32 to {}", kMaxExtent));
  const auto open_output = [&] {
    return ActivationWriter({options.output, options.output_scales}, QJ_MXFP8, input.shape(), options.scale_layout,
                            {options.input});
  };
  open_output();  // fails now, and not after compiling

  const quantjit::Library library = open_library(options.device.threads);
  const quantjit::Device device(library, options.device.name);
  const quantjit::Kernel kernel =
      device.prepare({.operation = QJ_QUANTIZE, .k = k, .output_scales = options.scale_layout});
  const std::int64_t tokens = product_of(without_last(input.shape()));
  const std::int64_t batch = batch_tokens(tokens, k, kMaxExtent, options.scale_layout);
  ActivationWriter output = open_output();
  for (std::int64_t first = 0; first < tokens; first += batch) {
    const Extent extent = activations_extent(QJ_MXFP8, std::min(batch, tokens - first), k, options.scale_layout);
    const quantjit::Buffer x = device.upload(input.read(first, extent.rows, QJ_F32));
    output.write(quantize_rows(device, kernel, x, extent).download(), extent.rows);
  }
  fmt::print(stderr, "Wrote {}, on {}\n", output.publish(), device.info().name);
}

}  // namespace qj::tools
