#include "runtime/offload/gpu_part.hpp"

#include <cstring>

#include "codegen/cuda/offload.hpp"
#include "runtime/cuda/elementwise.hpp"

namespace qj::offload {
namespace {

/// Small arrays that go to the GPU in one copy.
class Notes {
 public:
  /// `bytes` bounds their sizes' sum.
  Notes(Station& station, std::size_t bytes)
      : written_(station.notes.about(bytes + kMostArrays * QJ_ALIGNMENT)),
        sent_(station.sent_notes.about(bytes + kMostArrays * QJ_ALIGNMENT)) {}

  /// Returns where the GPU will find them.
  template <class T>
  const T* add(std::span<const T> values) {
    const T* const place = begin<T>();
    append(values);
    return place;
  }

  /// The same for these experts' entries of an array, which may be null.
  const float* add(const float* all, std::size_t each, std::span<const int> experts) {
    if (all == nullptr) return nullptr;
    const auto* const place = begin<float>();
    for (const int expert : experts) append(std::span(all + expert * each, each));
    return place;
  }

  void send(CUstream stream) const { queue_copy(sent_, written_, size_, stream); }

 private:
  static constexpr std::size_t kMostArrays = 8;

  template <class T>
  const T* begin() {
    size_ = round_up(size_, QJ_ALIGNMENT);
    return reinterpret_cast<const T*>(sent_ + size_);
  }

  template <class T>
  void append(std::span<const T> values) {
    std::memcpy(written_ + size_, values.data(), values.size_bytes());
    size_ += values.size_bytes();
  }

  std::byte* written_;
  std::byte* sent_;
  std::size_t size_ = 0;
};

}  // namespace

std::size_t sum_bytes(const Problem& problem, std::int64_t tokens) {
  return problem.combine ? tokens * problem.top_k * cuda::sum_stride_for(problem.n) * sizeof(float) : 0;
}

GpuPart::GpuPart(Station& station, const GpuCode& code, const Problem& problem, const qj_matmul_args& whole,
                 Routes routes, std::span<const int> experts, const CpuPart* cpu)
    : station_(station),
      code_(code),
      problem_(problem),
      whole_(whole),
      cpu_(cpu),
      slots_(static_cast<int>(routes.ids.size())),
      args_(whole),
      batch_ids_(reinterpret_cast<int*>(station.batch_ids.about(routes.ids.size_bytes()))) {
  args_.flags &= QJ_INPUT_PER_SLOT;  // the staged weights are not constant
  args_.ids = batch_ids_;
  if (problem.combine) {
    args_.y = whole.workspace;
    args_.y_stride = cuda::sum_stride_for(problem.n);
    args_.beta = 0;
    args_.workspace = static_cast<std::byte*>(whole.workspace) + sum_bytes(problem, whole.tokens);
    args_.workspace_bytes -= sum_bytes(problem, whole.tokens);
  }
  send_notes(routes, experts);
}

void GpuPart::send_notes(Routes routes, std::span<const int> experts) {
  std::vector<int> places(problem_.experts, -1);
  for (int place = 0; const int expert : experts) places[expert] = place++;
  const std::size_t rows = problem_.matrix_rows();
  const std::size_t floats = 2 + (whole_.bias != nullptr ? rows : 0) + (whole_.up_bias != nullptr ? rows : 0);
  Notes notes(station_, places.size() * (sizeof(int) + floats * sizeof(float)) +
                            (cpu_ != nullptr ? slots_ * (2 * sizeof(gpu::RowMove) + sizeof(float)) : 0));
  placement_ = {whole_.ids, notes.add<int>(places), problem_.experts};
  args_.bias = notes.add(whole_.bias, rows, experts);
  args_.up_bias = notes.add(whole_.up_bias, rows, experts);
  args_.multiplier = notes.add(whole_.multiplier, 1, experts);
  args_.up_multiplier = notes.add(whole_.up_multiplier, 1, experts);
  if (cpu_ != nullptr) {
    inputs_ = notes.add(cpu_->inputs());
    results_ = notes.add(cpu_->results());
    if (problem_.combine) args_.slot_weights = notes.add<float>(routes.weights);
  }
  notes.send(station_.kernels.get());
}

void GpuPart::launch(int step, std::int64_t jobs, const void* arguments) const {
  cuda::launch(code_.steps[step], cuda::blocks_for(station_.gpu, jobs, whole_), arguments, station_.kernels.get(),
               false);
}

void GpuPart::gather() const {
  const int element_bytes = bytes_of(problem_.input);
  const gpu::GatherArguments arguments{.moves = inputs_,
                                       .count = static_cast<int>(cpu_->inputs().size()),
                                       .row_bytes = static_cast<int>(problem_.k) * element_bytes,
                                       .from = static_cast<const gpu::u8*>(whole_.x),
                                       .to = static_cast<gpu::u8*>(const_cast<void*>(cpu_->args().x)),
                                       .from_pitch = whole_.x_stride * element_bytes,
                                       .to_pitch = cpu_->args().x_stride * element_bytes};
  launch(cuda::kGather, arguments.count, &arguments);
  station_.gathered.record(station_.kernels.get());
}

void GpuPart::blank() {
  if (args_.beta != 0) return;
  const int element_bytes = bytes_of(problem_.combine ? FloatType::f32 : problem_.output);
  const gpu::BlankArguments arguments{.placement = placement_,
                                      .slots = slots_,
                                      .y = static_cast<gpu::u8*>(args_.y),
                                      .pitch = args_.y_stride * element_bytes,
                                      .columns = static_cast<int>(problem_.n),
                                      .element_bytes = element_bytes};
  launch(cuda::kBlank, slots_, &arguments);
  args_.beta = 1;
}

void GpuPart::multiply(const Batch& batch) const {
  const gpu::SelectArguments selection{placement_, slots_, batch.first, batch.count, batch_ids_};
  launch(cuda::kSelect, ceil_div(slots_, code_.steps[cuda::kSelect].threads), &selection);
  qj_matmul_args args = args_;
  args.weights = batch.weights[0];
  args.up_weights = batch.weights[1];
  for (const float** bias : {&args.bias, &args.up_bias})
    if (*bias != nullptr) *bias += batch.first * problem_.matrix_rows();
  for (const float** multiplier : {&args.multiplier, &args.up_multiplier})
    if (*multiplier != nullptr) *multiplier += batch.first;
  code_.batch->matmul(args, station_.kernels.get());
}

void GpuPart::merge() const {
  qj_matmul_args into = args_;
  into.beta = whole_.beta != 0 && !problem_.combine ? 1 : 0;
  const gpu::MergeArguments arguments{cuda::lines_of(problem_, code_.steps[cuda::kMerge], cpu_->args().y,
                                                     cpu_->args().y_stride, into, std::ssize(cpu_->results())),
                                      results_};
  launch(cuda::kMerge, arguments.lines.jobs, &arguments);
}

void GpuPart::combine() const {
  const gpu::CombineArguments arguments{
      cuda::lines_of(problem_, code_.steps[cuda::kCombine], args_.y, args_.y_stride, whole_, whole_.tokens), whole_.ids,
      args_.slot_weights, problem_.experts};
  launch(cuda::kCombine, arguments.lines.jobs, &arguments);
}

}  // namespace qj::offload
