#include "runtime/offload/gpu_part.hpp"

#include <cstring>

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
  static constexpr std::size_t kMostArrays = 12;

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

GpuPart::GpuPart(Station& station, Steps steps, Routes routes, std::span<const int> experts, const CpuPart* cpu)
    : station_(station),
      steps_(steps),
      cpu_(cpu),
      slots_(static_cast<int>(routes.ids.size())),
      experts_(static_cast<int>(experts.size())),
      batch_ids_(reinterpret_cast<int*>(station.batch_ids.about(routes.ids.size_bytes()))) {
  for (const auto& [code, whole] : steps) {
    qj_matmul_args& args = args_.emplace_back(code.problem.combine ? cuda::args_for_sums(code.problem, whole) : whole);
    args.flags &= QJ_INPUT_PER_SLOT;  // the staged weights are not constant
    args.ids = batch_ids_;
  }
  send_notes(routes, experts);
}

void GpuPart::send_notes(Routes routes, std::span<const int> experts) {
  const int all = steps_.front().code.problem.experts;
  std::vector<int> places(all, -1);
  for (int place = 0; const int expert : experts) places[expert] = place++;
  std::size_t floats = 0;  // of an expert
  for (const auto& [code, args] : steps_)
    for (const float* bias : {args.bias, args.up_bias})
      floats += 1 + (bias != nullptr ? code.problem.matrix_rows() : 0);
  Notes notes(station_, all * (sizeof(int) + floats * sizeof(float)) +
                            (cpu_ != nullptr ? slots_ * (2 * sizeof(gpu::RowMove) + sizeof(float)) : 0));

  placement_ = {steps_.front().args.ids, notes.add<int>(places), all};
  for (std::size_t step = 0; step < steps_.size(); ++step) {
    qj_matmul_args& args = args_[step];
    for (const float** bias : {&args.bias, &args.up_bias})
      *bias = notes.add(*bias, steps_[step].code.problem.matrix_rows(), experts);
    for (const float** multiplier : {&args.multiplier, &args.up_multiplier})
      *multiplier = notes.add(*multiplier, 1, experts);
  }
  if (cpu_ != nullptr) {
    inputs_ = notes.add(cpu_->inputs());
    results_ = notes.add(cpu_->results());
    if (!routes.weights.empty()) args_.back().slot_weights = notes.add<float>(routes.weights);
  }
  notes.send(station_.kernels.get());
}

void GpuPart::launch(const Step& step, cuda::OffloadHelper helper, std::int64_t jobs, const void* arguments) const {
  cuda::launch(step.code.helpers[helper], cuda::blocks_for(station_.gpu, jobs, step.args), arguments,
               station_.kernels.get(), false);
}

void GpuPart::gather() const {
  const auto& [code, args] = steps_.front();
  const int element_bytes = bytes_of(code.problem.input);
  const gpu::GatherArguments arguments{.moves = inputs_,
                                       .count = static_cast<int>(cpu_->inputs().size()),
                                       .row_bytes = static_cast<int>(code.problem.k) * element_bytes,
                                       .from = static_cast<const gpu::u8*>(args.x),
                                       .to = static_cast<gpu::u8*>(const_cast<void*>(cpu_->first().x)),
                                       .from_pitch = args.x_stride * element_bytes,
                                       .to_pitch = cpu_->first().x_stride * element_bytes};
  launch(steps_.front(), cuda::kGather, arguments.count, &arguments);
  station_.gathered.record(station_.kernels.get());
}

void GpuPart::blank(std::size_t step) const {
  const Problem& problem = steps_[step].code.problem;
  if (args_[step].beta != 0) return;
  const int element_bytes = bytes_of(problem.combine ? FloatType::f32 : problem.output);
  const gpu::BlankArguments arguments{.placement = placement_,
                                      .slots = slots_,
                                      .y = static_cast<gpu::u8*>(args_[step].y),
                                      .pitch = args_[step].y_stride * element_bytes,
                                      .columns = static_cast<int>(problem.n),
                                      .element_bytes = element_bytes};
  launch(steps_[step], cuda::kBlank, slots_, &arguments);
}

void GpuPart::multiply(const Batch& batch) const {
  const Step& step = steps_[batch.step];
  qj_matmul_args args = args_[batch.step];
  if (batch.count < experts_) {
    if (batch.first == 0) blank(batch.step);
    args.beta = 1;
  }
  const gpu::SelectArguments selection{placement_, slots_, batch.first, batch.count, batch_ids_};
  launch(step, cuda::kSelect, ceil_div(slots_, step.code.helpers[cuda::kSelect].threads), &selection);
  args.weights = batch.weights[0];
  args.up_weights = batch.weights[1];
  for (const float** bias : {&args.bias, &args.up_bias})
    if (*bias != nullptr) *bias += batch.first * step.code.problem.matrix_rows();
  for (const float** multiplier : {&args.multiplier, &args.up_multiplier})
    if (*multiplier != nullptr) *multiplier += batch.first;
  step.code.batch->matmul(args, station_.kernels.get());
}

void GpuPart::merge() const {
  const Code& code = steps_.back().code;
  const gpu::MergeArguments arguments{cuda::lines_of(code.problem, code.helpers[cuda::kMerge], cpu_->last().y,
                                                     cpu_->last().y_stride, args_.back(), std::ssize(cpu_->results())),
                                      results_};
  launch(steps_.back(), cuda::kMerge, arguments.lines.jobs, &arguments);
}

void GpuPart::combine() const {
  const auto& [code, whole] = steps_.back();
  const qj_matmul_args& slots = args_.back();
  const gpu::CombineArguments arguments{
      cuda::lines_of(code.problem, code.helpers[cuda::kCombine], slots.y, slots.y_stride, whole, whole.tokens),
      whole.ids, slots.slot_weights, code.problem.experts};
  launch(steps_.back(), cuda::kCombine, arguments.lines.jobs, &arguments);
}

}  // namespace qj::offload
