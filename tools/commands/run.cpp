// `quantjit run`: multiplies the activations in a .npy file by a tensor of a model, by several, or by a gate and its up
// tensor.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <stdexcept>

#include "tools/commands/commands.hpp"
#include "tools/files/activations.hpp"
#include "tools/files/roles.hpp"
#include "tools/text.hpp"
#include "tools/workload/operands.hpp"

namespace qj::tools {
namespace {

std::string tensor_text(const Tensor& tensor) {
  return fmt::format("{} ({} {})", quote(tensor.name), type_name(tensor), fmt::join(tensor.dims, "x"));
}

/// The tensors, and then any up tensor.
std::vector<const Tensor*> find_tensors(const Model& model, const RunOptions& options) {
  std::vector<const Tensor*> tensors;
  tensors.reserve(options.tensors.size() + 1);
  for (const std::string& name : options.tensors) tensors.push_back(&model.find(name));
  if (!options.up.empty()) tensors.push_back(&model.find(options.up));
  for (const Tensor* tensor : tensors) {
    if (const auto reason = why_no_kernel(*tensor))
      throw std::runtime_error(fmt::format("cannot multiply by {}: {}", tensor_text(*tensor), *reason));
  }
  const Tensor& first = *tensors.front();
  const auto require = [&](bool holds, const std::string& otherwise) {
    if (!holds) throw std::runtime_error(fmt::format("{} {}", tensor_text(first), otherwise));
  };
  if (options.tensors.size() > 1) {
    for (const Tensor* tensor : tensors) {
      if (tensor->dim(2) > 1)
        throw std::runtime_error(
            fmt::format("{} is a stack of matrices, so it must be the only tensor", tensor_text(*tensor)));
      require(tensor->dim(0) == first.dim(0),
              fmt::format("and {} must have one K to share an input", tensor_text(*tensor)));
    }
    return tensors;
  }
  for (const std::size_t axis : {0, 1, 2})
    require(first.dim(axis) == tensors.back()->dim(axis),
            fmt::format("and {} must have one shape to be gate and up", tensor_text(*tensors.back())));
  require(!options.form.fused_weight || first.dim(1) % 2 == 0, "has an odd number of rows, so it is no fused weight");
  require(first.dim(2) == 1 || !options.experts.empty(), "is a stack of matrices: choose among them with --experts");
  require(options.experts.empty() || first.dims.size() > 2 || is_experts(first), "has no experts for --experts");
  return tensors;
}

/// The files that a run reads beside the model.
struct Inputs {
  ActivationReader x;
  std::optional<NpyFile> ids;
  std::optional<NpyFile> slot_weights;

  Inputs(const RunOptions& options, const Tensor& tensor)
      : x({options.input, options.input_scales}, options.scale_layouts.input) {
    const std::int64_t k = tensor.dim(0);
    if (x.shape().empty() || x.shape().back() != k)
      x.values().refuse_shape(fmt::format("{} is {}x{} (KxN) and takes the shape (tokens, {}){}", quote(tensor.name), k,
                                          tensor.dim(1), k,
                                          x.shape().size() == 2 && x.shape()[0] == k ? "; is it transposed?" : ""));
    if (options.experts.empty()) return;

    const Sides& routes = ids.emplace(options.experts, NpyArray::Kind::indices).shape();
    const Sides rows = without_last(x.shape());
    if (routes.empty() || (without_last(routes) != rows && !per_slot()))
      ids->refuse_shape(
          fmt::format("an input of shape {} takes ids of shape ({}{}top_k){}", npy_shape_text(x.shape()),
                      fmt::join(rows, ", "), rows.empty() ? "" : ", ",
                      rows.size() > 1 ? ", or " + npy_shape_text(rows) + " if it has a row for each slot" : ""));
    if (routes.back() < 1 || routes.back() > QJ_MAX_TOP_K)
      ids->refuse_shape(fmt::format("its last side, top_k, must be from 1 to {}", int{QJ_MAX_TOP_K}));
    if (!options.slot_weights.empty() &&
        slot_weights.emplace(options.slot_weights, NpyArray::Kind::floats).shape() != routes)
      slot_weights->refuse_shape("that of the ids is " + npy_shape_text(routes));
  }

  /// Ids of one dimension never count, since they may as well be meant as one expert for each token.
  [[nodiscard]] bool per_slot() const {
    return ids && ids->shape().size() > 1 && ids->shape() == without_last(x.shape());
  }
  [[nodiscard]] std::int32_t top_k() const { return ids ? static_cast<std::int32_t>(ids->shape().back()) : 0; }
  [[nodiscard]] Sides token_shape() const { return without_last(ids ? ids->shape() : x.shape()); }
  [[nodiscard]] Sides output_shape(std::int64_t n) const {
    return with_last(ids && !slot_weights ? ids->shape() : token_shape(), n);
  }

  [[nodiscard]] Routes routes(std::int64_t first_token, std::int64_t tokens) const {
    Routes read;
    if (ids) read.ids = ids->read<std::int32_t>(first_token * top_k(), tokens * top_k());
    if (slot_weights) read.weights = slot_weights->read<float>(first_token * top_k(), tokens * top_k());
    return read;
  }
};

/// Files of scales make their values MXFP8.
Types types_of(const RunOptions& options) {
  const Types types{options.input_type.value_or(options.input_scales.empty() ? QJ_F32 : QJ_MXFP8),
                    options.output_type.value_or(options.output_scales.empty() ? QJ_F32 : QJ_MXFP8)};
  if (!options.input_scales.empty() && types.input != QJ_MXFP8)
    throw std::runtime_error("--input-scales are those of MXFP8, and --input-type names another type");
  if ((types.output == QJ_MXFP8) == options.output_scales.empty())
    throw std::runtime_error("--output-type mxfp8, and no other, writes a second file: --output-scales FILE.npy");
  return types;
}

/// One for each of the tensors.
std::vector<ActivationFiles> output_files(const RunOptions& options) {
  const std::size_t count = options.tensors.size();
  if (count > kMostMatrices)
    throw std::runtime_error(fmt::format("at most {} tensors can share an input", kMostMatrices));
  if (count > 1 && (options.form.activation != QJ_NOT_GATED || !options.experts.empty()))
    throw std::runtime_error("several tensors share an input only in a matmul with no --activation and no --experts");
  const auto require_each = [&](const std::vector<std::string>& paths, const char* option) {
    if (paths.size() != count)
      throw std::runtime_error(fmt::format("{} names {} for {}: give it once for each", option,
                                           count_text(paths.size(), "file"), count_text(count, "tensor")));
  };
  require_each(options.outputs, "--output");
  if (!options.output_scales.empty()) require_each(options.output_scales, "--output-scales");
  std::vector<ActivationFiles> files(count);
  for (std::size_t i = 0; i < count; ++i)
    files[i] = {options.outputs[i], options.output_scales.empty() ? "" : options.output_scales[i]};
  require_distinct(files);
  return files;
}

/// A tensor and those beside it, on the host.
struct Operand {
  std::vector<std::byte> converted;
  std::span<const std::byte> blocks;
  std::vector<float> multipliers;
  std::vector<float> biases;

  Operand(const Model& model, const Tensor& tensor, bool with_bias)
      : blocks(host_bytes(tensor, converted)), multipliers(multipliers_of(model, tensor)) {
    if (with_bias) biases = biases_of(model, tensor);
  }
};

/// The same on the device. The buffers of an absent one are null.
struct Uploaded {
  quantjit::Buffer unpacked;
  quantjit::Buffer multipliers;
  quantjit::Buffer biases;
  quantjit::Buffer packed{};

  [[nodiscard]] const std::byte* weights() const { return packed.size() > 0 ? packed.data() : unpacked.data(); }
};

const float* floats_in(const quantjit::Buffer& buffer) { return reinterpret_cast<const float*>(buffer.data()); }

std::string multipliers_text(const std::vector<Operand>& operands) {
  std::vector<float> all;
  for (const Operand& operand : operands) all.insert(all.end(), operand.multipliers.begin(), operand.multipliers.end());
  if (all.empty()) return "";
  return all.size() == 1 ? fmt::format(" times {}", all[0]) : fmt::format(" times {} multipliers", all.size());
}

}  // namespace

void run(const RunOptions& options) {
  if ((options.form.activation != QJ_NOT_GATED) != (options.form.fused_weight || !options.up.empty()))
    throw std::runtime_error("a gated matmul takes an --activation, and either --up TENSOR or --fused-weight");
  if (options.clamp && options.form.activation != QJ_SWIGLU_CLAMPED)
    throw std::runtime_error("--clamp needs --activation swiglu-clamped");
  const Types types = types_of(options);
  const std::vector<ActivationFiles> files = output_files(options);
  const Model model(options.model);
  const std::vector<const Tensor*> tensors = find_tensors(model, options);
  std::vector<Operand> operands;
  operands.reserve(tensors.size());
  for (const Tensor* tensor : tensors) operands.emplace_back(model, *tensor, options.bias);
  if (options.bias && std::ranges::all_of(operands, [](const Operand& one) { return one.biases.empty(); }))
    throw std::runtime_error(fmt::format("{} has no bias", quote(names_text(tensors))));
  const Inputs inputs(options, *tensors.front());

  Form form = options.form;
  form.per_slot = inputs.per_slot();
  form.combine = inputs.slot_weights.has_value();
  const auto experts = static_cast<std::int32_t>(inputs.ids ? tensors.front()->dim(2) : 0);
  Projection projection = projection_of(tensors, experts, inputs.top_k(), form);
  projection.scale_layout = options.scale_layouts.output;
  projection.input_scale_layout = options.scale_layouts.input;
  const Shape& shape = projection.shape;
  projection.require(types);
  std::vector<std::filesystem::path> read = model.paths();
  read.insert(read.end(), {options.input, options.input_scales, options.experts, options.slot_weights});
  const auto open_outputs = [&] {
    std::deque<ActivationWriter> opened;
    for (const Projection& own : projection.each_alone())
      opened.emplace_back(files[opened.size()], types.output, inputs.output_shape(own.shape.n), own.scale_layout, read);
    return opened;
  };
  open_outputs();  // fails now, and not after compiling

  const quantjit::Library library = open_library(options.device.threads);
  const quantjit::Device device(library, options.device.name);
  std::vector<quantjit::Problem> problems{projection.problem(QJ_MATMUL, options.layout, types)};
  const std::vector<Matrix> matrices = projection.matrices();
  if (options.layout == QJ_PACKED)
    for (const Matrix& matrix : matrices) problems.push_back(matrix.pack());
  const bool quantizes = types.input == QJ_MXFP8 && options.input_scales.empty();
  if (quantizes) problems.push_back(projection.problem(QJ_QUANTIZE));
  const std::vector<quantjit::Kernel> kernels = device.prepare(problems);
  const quantjit::Kernel& matmul = kernels.front();
  std::array<Uploaded, kMostMatrices> uploaded;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    Uploaded& one = uploaded.at(i);
    one = {upload_rows(device, operands[i].blocks, matrices[i].extent()), device.upload(operands[i].multipliers),
           device.upload(operands[i].biases)};
    if (options.layout == QJ_PACKED) one.packed = pack_weights(device, kernels[i + 1], matrices[i], one.unpacked);
  }
  const Uploaded& first_matrix = uploaded[0];
  const Uploaded none;
  const Uploaded& up = projection.gated() ? uploaded[1] : none;

  const std::int64_t tokens = product_of(inputs.token_shape());
  std::int64_t width = shape.k;
  for (const Projection& own : projection.each_alone()) width += own.shape.n;
  const qj_scale_layout coarser =
      projection.scale_layout == QJ_SCALES_LINEAR ? projection.input_scales() : projection.scale_layout;
  const std::int64_t batch = batch_tokens(tokens, projection.slots(1) * width, projection.max_tokens(), coarser);
  const quantjit::Buffer workspace = device.alloc(matmul.workspace_bytes(batch));
  std::deque<ActivationWriter> outputs = open_outputs();
  std::int64_t strays = 0;
  for (std::int64_t first = 0; first < tokens; first += batch) {
    const std::int64_t count = std::min(batch, tokens - first);
    const Extent input = projection.input(problems.front(), count);
    quantjit::Buffer x =
        device.upload(inputs.x.read(projection.input_rows(first), input.rows, quantizes ? QJ_F32 : types.input));
    if (quantizes) x = quantize_rows(device, kernels.back(), x, input);
    const MatmulExtents extents(projection, problems.front(), count);
    std::vector<quantjit::Buffer> ys;
    for (const Extent& output : extents.outputs()) ys.push_back(allocate_rows(device, output));
    std::vector<qj_sibling_args> siblings;
    for (std::size_t i = 1; i < ys.size(); ++i) {
      siblings.push_back(extents.sibling(i, uploaded.at(i).weights(), ys[i].data()));
      siblings.back().bias = floats_in(uploaded.at(i).biases);
      siblings.back().multiplier = floats_in(uploaded.at(i).multipliers);
    }
    const Routes routes = inputs.routes(first, count);
    strays += std::ranges::count_if(routes.ids, [&](std::int32_t id) { return id < 0 || id >= experts; });
    const DeviceRoutes on_device(device, projection, routes);
    const quantjit::MatmulArgs args{.bias = floats_in(first_matrix.biases),
                                    .workspace = workspace.data(),
                                    .workspace_bytes = workspace.size(),
                                    .multiplier = floats_in(first_matrix.multipliers),
                                    .up_bias = floats_in(up.biases),
                                    .up_multiplier = floats_in(up.multipliers),
                                    .clamp = options.clamp ? &*options.clamp : nullptr,
                                    .siblings = siblings.data()};
    matmul.matmul(
        extents.add_to(on_device.add_to(args), {first_matrix.weights(), up.weights(), x.data(), ys[0].data()}));
    for (std::size_t i = 0; i < ys.size(); ++i) outputs[i].write(ys[i].download(), projection.output_rows(count));
  }
  std::string written;
  for (ActivationWriter& output : outputs) written += (written.empty() ? "" : "; ") + output.publish();
  if (strays > 0)
    fmt::print(stderr, "{} had an id outside 0 to {}, and so a result of zero\n", count_text(strays, "slot"),
               experts - 1);
  fmt::print(stderr, "Wrote {}, from {} of {} {}{} on {}\n", written, projection.form_text(), projection.format_text(),
             projection.shape_text(), multipliers_text(operands), device.info().name);
}

}  // namespace qj::tools
