#include "tools/workload/operands.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "tools/floats.hpp"

namespace qj::tools {

std::vector<std::byte> sample_rows(const Matrix& matrix, std::uint64_t seed) {
  return quantjit::sample_weights(matrix.format, 1 + seed, std::min(matrix.all_rows(), kRowPeriod) * matrix.k);
}

std::vector<std::byte> sample_tokens(std::int64_t k, qj_type type) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): every run is to see the same data
  std::normal_distribution<float> normal;
  std::vector<float> values(kTokenPeriod * k);
  std::ranges::generate(values, [&] { return normal(random); });
  return store_floats(type, values);
}

Routes even_routes(const Projection& projection, std::int64_t tokens) {
  const Shape& shape = projection.shape;
  std::mt19937 random(2);  // NOLINT(cert-msc32-c, cert-msc51-cpp): as above
  std::vector<std::int32_t> order(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  Routes routes;
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::shuffle(order.begin(), order.end(), random);
    routes.ids.insert(routes.ids.end(), order.begin(), order.begin() + shape.top_k);
  }
  if (projection.form.combine) routes.weights.assign(routes.ids.size(), 1 / static_cast<float>(shape.top_k));
  return routes;
}

Routes skewed_routes(const Projection& projection, std::int64_t tokens, std::uint32_t seed) {
  const std::int32_t experts = projection.shape.experts;
  std::mt19937 random(seed);
  Routes routes;
  for (std::int64_t slot = 0; slot < tokens * projection.shape.top_k; ++slot) {
    const auto any = static_cast<std::int32_t>(random() % experts);
    const std::int32_t expert = random() % 2 == 0 || any == 1 ? experts - 1 : any;
    const std::int32_t none = slot % 2 == 0 ? -1 : experts;
    routes.ids.push_back(slot % 11 == 10 ? none : expert);
    if (projection.form.combine) routes.weights.push_back(std::uniform_real_distribution(0.25F, 1.0F)(random));
  }
  return routes;
}

DeviceRoutes::DeviceRoutes(const quantjit::Device& device, const Projection& projection, const Routes& routes)
    : ids_(device.upload(routes.ids)),
      weights_(device.upload(routes.weights)),
      flags_(projection.form.per_slot ? QJ_INPUT_PER_SLOT : 0) {}

quantjit::MatmulArgs DeviceRoutes::add_to(quantjit::MatmulArgs args) const {
  args.ids = reinterpret_cast<const std::int32_t*>(ids_.data());
  args.slot_weights = reinterpret_cast<const float*>(weights_.data());
  args.flags |= flags_;
  return args;
}

void repeat(const quantjit::Buffer& buffer, std::size_t period, std::size_t bytes) {
  for (std::size_t filled = period; filled < bytes; filled *= 2)
    buffer.write(buffer.data(), std::min(filled, bytes - filled), filled);
}

quantjit::Buffer upload_repeated(const quantjit::Device& device, std::span<const std::byte> slab, std::size_t bytes) {
  quantjit::Buffer buffer = device.alloc(bytes);
  buffer.write(slab.data(), std::min(slab.size(), bytes));
  repeat(buffer, slab.size(), bytes);
  return buffer;
}

quantjit::Buffer upload_rows(const quantjit::Device& device, std::span<const std::byte> held, const Extent& extent,
                             std::int64_t first) {
  const std::span values = held.first(extent.scales ? code_count(held) : held.size());
  quantjit::Buffer buffer = device.alloc(extent.bytes());
  std::size_t filled = 0;
  for (const std::span part : {values.subspan(first * extent.row_bytes), values.first(first * extent.row_bytes)}) {
    const std::size_t bytes = std::min(part.size(), extent.value_bytes() - filled);
    buffer.write(part.data(), bytes, filled);
    filled += bytes;
  }
  repeat(buffer, filled, extent.value_bytes());
  if (!extent.scales) return buffer;

  const std::int64_t period = std::ssize(values) / extent.width;
  const std::int64_t columns = extent.width / kCodesPerScale;
  const std::size_t matrix_bytes = extent.matrix_scale_bytes();
  std::vector scales(extent.matrices * matrix_bytes, std::byte{0xff});
  for (std::int64_t row = 0; row < extent.matrices * extent.rows; ++row)
    for (std::int64_t column = 0; column < columns; ++column)
      scales[row / extent.rows * matrix_bytes + scale_offset(*extent.scales, extent.width, row % extent.rows, column)] =
          held[values.size() + (first + row) % period * columns + column];
  buffer.write(scales.data(), scales.size(), extent.value_bytes());
  return buffer;
}

quantjit::Buffer pack_weights(const quantjit::Device& device, const quantjit::Kernel& pack, const Matrix& matrix,
                              const quantjit::Buffer& unpacked) {
  quantjit::Buffer packed = device.alloc(pack.packed_bytes());
  pack.pack_with_scales(unpacked.data(), matrix.extent().scales_in(unpacked.data()), packed.data());
  return packed;
}

quantjit::Buffer allocate_rows(const quantjit::Device& device, const Extent& extent) {
  quantjit::Buffer buffer = device.alloc(extent.bytes());
  const std::vector<std::byte> zeros(extent.bytes() - extent.value_bytes());
  buffer.write(zeros.data(), zeros.size(), extent.value_bytes());
  return buffer;
}

quantjit::Buffer quantize_rows(const quantjit::Device& device, const quantjit::Kernel& quantize,
                               const quantjit::Buffer& x, const Extent& extent) {
  quantjit::Buffer y = allocate_rows(device, extent);
  quantize.quantize({.x = x.data(), .y = y.data(), .y_scales = extent.scales_in(y.data()), .tokens = extent.rows});
  std::byte unused{};
  y.read(&unused, 1);  // waits for the kernel
  return y;
}

MatmulExtents::MatmulExtents(const Projection& projection, const quantjit::Problem& problem, std::int64_t tokens)
    : tokens_(tokens), x_(projection.input(problem, tokens)) {
  for (const Projection& own : projection.each_alone()) outputs_.push_back(own.output(problem, tokens));
  if (problem.layout == QJ_UNPACKED) std::ranges::transform(projection.matrices(), weights_.begin(), &Matrix::extent);
}

quantjit::MatmulArgs MatmulExtents::add_to(quantjit::MatmulArgs args, const Arrays& arrays) const {
  args.tokens = tokens_;
  args.weights = arrays.weights, args.weight_scales = weights_[0].scales_in(arrays.weights);
  args.up_weights = arrays.up_weights, args.up_scales = weights_[1].scales_in(arrays.up_weights);
  args.x = arrays.x, args.x_scales = x_.scales_in(arrays.x);
  args.y = arrays.y, args.y_scales = outputs_[0].scales_in(arrays.y);
  return args;
}

qj_sibling_args MatmulExtents::sibling(std::size_t index, const std::byte* weights, std::byte* y) const {
  qj_sibling_args args{};
  args.weights = weights, args.weight_scales = weights_.at(index).scales_in(weights);
  args.y = y, args.y_scales = outputs_.at(index).scales_in(y);
  return args;
}

}  // namespace qj::tools
