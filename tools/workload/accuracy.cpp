#include "tools/workload/accuracy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "tools/floats.hpp"
#include "tools/workload/operands.hpp"

namespace qj::tools {
namespace {

/// Bytes of all ones are a NaN in each float type, so an output that was not written, or that read poison, shows.
constexpr std::byte kPoison{0xff};
constexpr std::size_t kGuardBytes = 4096;
/// The NMSE of fewer outputs than this is too noisy to judge, so a tiny case runs again on other tokens.
constexpr std::int64_t kEnoughOutputs = 256;
/// Trained rows share directions, so one token's outputs rise and fall together, however many there are.
constexpr std::int64_t kEnoughTrainedTokens = 16;

/// Device memory full of poison, and a guard after it that nothing may write.
class Poisoned {
 public:
  Poisoned(const quantjit::Device& device, std::size_t bytes)
      : buffer_(upload_repeated(device, std::vector(kGuardBytes, kPoison), bytes + kGuardBytes)) {}

  [[nodiscard]] std::byte* data() const { return buffer_.data(); }
  [[nodiscard]] std::size_t size() const { return buffer_.size() - kGuardBytes; }

  [[nodiscard]] std::vector<std::byte> download() const {
    std::vector<std::byte> bytes(size());
    buffer_.read(bytes.data(), bytes.size());
    return bytes;
  }

  [[nodiscard]] bool overrun() const {
    std::array<std::byte, kGuardBytes> guard{};
    buffer_.read(guard.data(), guard.size(), size());
    return std::ranges::count(guard, kPoison) != std::ssize(guard);
  }

 private:
  quantjit::Buffer buffer_;
};

constexpr const char* kOverrun = "wrote past the end of a buffer";

/// The host's form of an output. Sets `fault` if anything around it was written.
std::vector<std::byte> download(const Poisoned& y, const Extent& extent, std::string& fault) {
  std::vector<std::byte> bytes = y.download();
  if (y.overrun()) fault = kOverrun;
  if (!extent.scales) return bytes;
  std::vector<std::byte> scales(extent.scales_in(bytes.data()), bytes.data() + bytes.size());
  bytes.resize(extent.value_bytes());
  for (std::int64_t row = 0; row < extent.rows; ++row)
    for (std::int64_t column = 0; column < extent.width / kCodesPerScale; ++column)
      bytes.push_back(std::exchange(scales[scale_offset(*extent.scales, extent.width, row, column)], kPoison));
  if (std::ranges::count(scales, kPoison) != std::ssize(scales)) fault = "wrote the padding of its scales";
  return bytes;
}

/// Copies of a matmul's x and y with an element of poison after each row. Any scales stay where they were.
class OddStrides {
 public:
  OddStrides(const quantjit::Device& device, const quantjit::Buffer& x, const Extent& input, const Extent& output)
      : input_(input),
        output_(output),
        x_(device.upload(spread(x.download(), input))),
        y_(device, output.rows * stride_bytes(output)) {}

  void apply_to(quantjit::MatmulArgs& args) const {
    args.x = x_.data(), args.x_stride = input_.width + 1;
    args.y = y_.data(), args.y_stride = output_.width + 1;
  }

  /// Copies the rows of y to the start of `dense`. Sets `fault` if anything else was written.
  void gather(std::vector<std::byte>& dense, std::string& fault) const {
    const std::vector<std::byte> found = y_.download();
    for (std::int64_t row = 0; row < output_.rows; ++row)
      std::copy_n(&found[row * stride_bytes(output_)], output_.row_bytes, &dense[row * output_.row_bytes]);
    if (found != spread(dense, output_)) fault = "wrote between the rows of its output";
    if (y_.overrun()) fault = kOverrun;
  }

 private:
  static std::size_t stride_bytes(const Extent& extent) { return extent.row_bytes + extent.row_bytes / extent.width; }

  static std::vector<std::byte> spread(const std::vector<std::byte>& dense, const Extent& extent) {
    std::vector bytes(extent.rows * stride_bytes(extent), kPoison);
    for (std::int64_t row = 0; row < extent.rows; ++row)
      std::copy_n(&dense[row * extent.row_bytes], extent.row_bytes, &bytes[row * stride_bytes(extent)]);
    return bytes;
  }

  Extent input_;
  Extent output_;
  quantjit::Buffer x_;
  Poisoned y_;
};

/// The token count decides, so a case that failed does the same when it is asked for alone. Of check's usual counts,
/// 5 and 267 have biases and multipliers, and 1 and 67 have none.
Extras extras_of(const Case& one) {
  return {.affine = one.tokens % 3 != 1, .times = one.twice && one.problem.output != QJ_MXFP8 ? 2 : 1};
}

Verdict compare_bytes(const Poisoned& result, const std::vector<std::byte>& expected, std::string_view how) {
  const std::vector<std::byte> found = result.download();
  if (const auto differs = std::ranges::mismatch(found, expected).in1; differs != found.end())
    return {.fault = fmt::format("byte {} differs {}", differs - found.begin(), how)};
  return {.fault = result.overrun() ? kOverrun : ""};
}

/// The first that failed, or else the least accurate.
Verdict judge_outputs(const std::vector<Reference::Errors>& outputs, double plain_limit) {
  Verdict worst;
  for (std::size_t i = 0; i < outputs.size() && worst.fault.empty(); ++i) {
    Verdict own{outputs[i].nmse(), plain_limit * outputs[i].gain(), outputs[i].fault};
    if (own.fault.empty() && own.nmse > own.limit) own.fault = "the error is over the limit";
    if (!own.fault.empty() && outputs.size() > 1) own.fault = fmt::format("in output {}, {}", i, own.fault);
    if (!own.fault.empty() || own.nmse >= worst.nmse) worst = own;
  }
  return worst;
}

}  // namespace

Verifier::Verifier(quantjit::Device device, const Group& group, const std::vector<std::span<const std::byte>>& rows)
    : device_(std::move(device)), group_(group) {
  if (group.projection.siblings.empty())
    references_.emplace_back(group.projection, rows);
  else
    for (const Projection& own : group.projection.each_alone())
      references_.emplace_back(own, std::vector{rows.at(references_.size())},
                               static_cast<std::uint32_t>(references_.size()));
  const std::vector<Matrix> matrices = group.projection.matrices();
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    unpacked_.push_back(upload_rows(device_, rows.at(i), matrices[i].extent()));
    if (!group.packs.empty()) packed_.push_back(pack_weights(device_, group.packs[i], matrices[i], unpacked_[i]));
  }
}

const std::vector<quantjit::Buffer>& Verifier::weights(const Case& one) const {
  return one.problem.layout == QJ_PACKED ? packed_ : unpacked_;
}

const std::vector<std::byte>& Verifier::tokens(qj_type type) {
  std::vector<std::byte>& held = tokens_[type];
  if (held.empty()) held = sample_tokens(group_.projection.shape.k, type);
  return held;
}

Verdict Verifier::verify(const Case& one) {
  if (one.problem.operation == QJ_MATMUL) return verify_matmul(one);
  if (one.problem.operation == QJ_QUANTIZE) return verify_quantize(one);
  if (one.problem.operation != QJ_DEQUANTIZE) return verify_round_trip(one);

  const std::vector<std::int32_t>& decoded = references_.front().first_matrix().rows();
  std::vector<std::int32_t> rows(decoded.rbegin(), decoded.rend());
  rows.insert(rows.end(), {-1, static_cast<std::int32_t>(one.problem.n), 0});
  const Verdict chosen = verify_dequantize(one, rows);
  // A model only looks rows up, and all of its embeddings at once would take gigabytes.
  return chosen.fault.empty() && group_.projection.uses.empty() ? verify_dequantize(one, {}) : chosen;
}

Verdict Verifier::verify_matmul(const Case& one) {
  std::vector<Reference::Errors> errors(references_.size());
  const std::int64_t enough_tokens = group_.projection.uses.empty() ? 1 : kEnoughTrainedTokens;
  for (std::int64_t first = 0; first < kTokenPeriod; first += one.tokens) {
    if (first >= enough_tokens && std::ranges::min(errors, {}, &Reference::Errors::compared).compared >= kEnoughOutputs)
      break;
    launch_matmul(one, first, errors);
  }
  Verdict verdict = judge_outputs(errors, nmse_limit(one.problem, one.plan_text()));
  if (!verdict.fault.empty() && extras_of(one).affine) verdict.fault += " (with biases and multipliers)";
  return verdict;
}

void Verifier::launch_matmul(const Case& one, std::int64_t first, std::vector<Reference::Errors>& errors) {
  const quantjit::Problem& problem = one.problem;
  const Projection& projection = group_.projection;
  const MatmulExtents extents(projection, problem, one.tokens);
  const Extras extras = extras_of(one);
  std::vector<quantjit::Buffer> affines;
  const auto add_affine = [&](const DecodedRows& matrix, const float*& bias, const float*& multiplier) {
    if (!extras.affine) return;
    bias = reinterpret_cast<const float*>(affines.emplace_back(device_.upload(matrix.biases())).data());
    multiplier = reinterpret_cast<const float*>(affines.emplace_back(device_.upload(matrix.multipliers())).data());
  };

  const Extent input = projection.input(problem, one.tokens);
  const quantjit::Buffer x = upload_rows(device_, tokens(problem.input), input, first);
  std::vector<Poisoned> ys;
  for (const Extent& output : extents.outputs()) ys.emplace_back(device_, output.bytes());
  std::vector<qj_sibling_args> siblings;
  for (std::size_t i = 1; i < ys.size(); ++i) {
    qj_sibling_args& own = siblings.emplace_back(extents.sibling(i, weights(one)[i].data(), ys[i].data()));
    add_affine(references_[i].first_matrix(), own.bias, own.multiplier);
  }
  const Poisoned workspace(device_, one.kernel.workspace_bytes(one.tokens));
  const Routes routes = skewed_routes(projection, one.tokens, first);
  const DeviceRoutes on_device(device_, projection, routes);
  quantjit::MatmulArgs args{
      .flags = QJ_CONSTANT_WEIGHTS,  // filling the buffers above waited for the packing
      .workspace = workspace.data(),
      .workspace_bytes = workspace.size(),
      .clamp = problem.activation == QJ_SWIGLU_CLAMPED ? &kCheckedClamp : nullptr,
      .siblings = siblings.data(),
  };
  const std::byte* const up = weights(one).size() > ys.size() ? weights(one).back().data() : nullptr;
  args = extents.add_to(on_device.add_to(args), {weights(one).front().data(), up, x.data(), ys[0].data()});
  add_affine(references_[0].first_matrix(), args.bias, args.multiplier);
  if (up != nullptr) add_affine(references_[0].last_matrix(), args.up_bias, args.up_multiplier);
  std::optional<OddStrides> odd;
  if (one.odd_strides) odd.emplace(device_, x, input, extents.outputs()[0]).apply_to(args);

  one.kernel.matmul(args);
  // A rounded result plus the same result rounds to twice the former, so the limits hold as they are.
  args.beta = static_cast<float>(extras.times - 1);
  if (one.twice) one.kernel.matmul(args);

  const double plain_limit = nmse_limit(problem, one.plan_text());
  for (std::size_t i = 0; i < ys.size(); ++i) {
    std::vector<std::byte> y = download(ys[i], extents.outputs()[i], errors[i].fault);
    if (odd) odd->gather(y, errors[i].fault);
    references_[i].compare(problem, y, first, routes, plain_limit, errors[i], extras);
  }
  if (workspace.overrun()) errors[0].fault = kOverrun;
}

Verdict Verifier::verify_dequantize(const Case& one, const std::vector<std::int32_t>& chosen_rows) {
  const quantjit::Problem& problem = one.problem;
  const std::int64_t count = chosen_rows.empty() ? problem.n : std::ssize(chosen_rows);
  const std::size_t row_bytes = problem.k * bytes_of(problem.output);
  const quantjit::Buffer rows = device_.upload(chosen_rows);
  const Poisoned y(device_, count * row_bytes);
  const std::byte* const from = weights(one).front().data();
  const Extent extent = problem.layout == QJ_PACKED ? Extent{} : group_.projection.matrices().front().extent();
  one.kernel.dequantize({.weights = from,
                         .y = y.data(),
                         .rows = reinterpret_cast<const std::int32_t*>(rows.data()),
                         .row_count = std::ssize(chosen_rows),
                         .weight_scales = extent.scales_in(from)});
  const std::vector<std::byte> found = y.download();

  const std::vector<float> zeros(problem.k);
  std::map<const float*, std::vector<float>> rounded;  // repeating rows are rounded once
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t row = chosen_rows.empty() ? i : chosen_rows[i];
    const std::span<const float> exact =
        row < 0 || row >= problem.n ? zeros : references_.front().first_matrix().weights(row);
    std::vector<float>& expected = rounded[exact.data()];
    if (expected.empty()) expected = load_floats(problem.output, store_floats(problem.output, exact));
    if (load_floats(problem.output, std::span(found).subspan(i * row_bytes, row_bytes)) != expected)
      return {.fault = fmt::format("row {} differs from the reference", row)};
  }
  return {.fault = y.overrun() ? kOverrun : ""};
}

Verdict Verifier::verify_quantize(const Case& one) {
  const Extent input = group_.projection.input(one.problem, one.tokens);
  const Extent output = group_.projection.output(one.problem, one.tokens);
  const std::vector<std::byte>& held = tokens(one.problem.input);
  const quantjit::Buffer x = upload_rows(device_, held, input);
  const Poisoned y(device_, output.bytes());
  one.kernel.quantize({.x = x.data(), .y = y.data(), .y_scales = output.scales_in(y.data()), .tokens = input.rows});
  // Its padding is as the poison is.
  const std::vector<std::byte> expected =
      upload_rows(device_, quantize_finite(load_floats(one.problem.input, held)), output).download();
  return compare_bytes(y, expected, "from the reference");
}

Verdict Verifier::verify_round_trip(const Case& one) {
  const Poisoned restored(device_, unpacked_.front().size());
  one.kernel.unpack_with_scales(packed_.front().data(), restored.data(),
                                group_.projection.matrices().front().extent().scales_in(restored.data()));
  return compare_bytes(restored, unpacked_.front().download(), "after packing and unpacking");
}

}  // namespace qj::tools
