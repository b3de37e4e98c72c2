#include "runtime/offload/feed.hpp"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstring>
#include <utility>

namespace qj::offload {

namespace {

/// Past the caches: a GPU reads what a core's cache holds at a third of the speed at which it reads memory.
void copy_to_ring(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __x86_64__
  for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i))
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

Feed::Feed(Station& station, Steps steps, bool pinned, std::span<const int> experts,
           std::function<void(const Batch&)> multiply)
    : station_(station), multiply_(std::move(multiply)) {
  if (experts.empty()) return;
  if (!pinned) ring_ = station.ring.at_least(kRingSlotBytes * kRingSlots);
  std::size_t half_bytes = 0;
  for (const Step& step : steps) half_bytes = std::max(half_bytes, step.code.batch_bytes());
  std::byte* const staging = station.staging.at_least(2 * half_bytes);

  for (std::size_t step = 0; step < steps.size(); ++step) {
    const auto& [code, args] = steps[step];
    const std::vector<Source> sources = sources_of(code.problem, args);
    for (int first = 0; first < std::ssize(experts); first += code.batch_experts) {
      std::byte* to = staging + batches_.size() % 2 * half_bytes;
      Batch batch{step, first, std::min(code.batch_experts, static_cast<int>(experts.size()) - first), {}};
      for (std::size_t side = 0; side < sources.size(); ++side) {
        batch.weights.at(side) = to;
        add_pieces(sources[side], experts.subspan(first, batch.count), to);
        to += batch.count * sources[side].expert_bytes;
      }
      batches_.push_back(batch);
    }
  }
}

void Feed::add_pieces(const Source& source, std::span<const int> experts, std::byte* to) {
  for (std::size_t first = 0, end = 1; first < experts.size(); first = end++) {
    while (end < experts.size() && experts[end] == experts[end - 1] + 1) ++end;
    const std::byte* const from = source.first + experts[first] * source.expert_bytes;
    const std::size_t bytes = (end - first) * source.expert_bytes;
    const std::size_t step = ring_ == nullptr ? bytes : round_up(ceil_div(bytes, ceil_div(bytes, kRingSlotBytes)), 256);
    for (std::size_t at = 0; at < bytes; at += step)
      pieces_.push_back(
          {from + at, to + first * source.expert_bytes + at, std::min(step, bytes - at), batches_.size()});
  }
}

void Feed::send(std::size_t index, const std::byte* from) {
  const Piece& piece = pieces_[index];
  const Event& consumed = station_.consumed.at(piece.batch % 2);
  if (piece.batch >= 2 && pieces_[index - 1].batch != piece.batch) consumed.hold(station_.copies.get());
  queue_copy(piece.to, from, piece.bytes, station_.copies.get());
  if (index + 1 < pieces_.size() && pieces_[index + 1].batch == piece.batch) return;
  station_.landed.record(station_.copies.get());
  station_.landed.hold(station_.kernels.get());
  multiply_(batches_[piece.batch]);
  consumed.record(station_.kernels.get());
}

void Feed::prime() {
  constexpr std::size_t kPieces = 4;
  if (ring_ != nullptr) return;
  for (; sent_ < std::min(kPieces, pieces_.size()); ++sent_) send(claimed_++, pieces_[sent_].from);
}

void Feed::work(Crew& crew, int feeder) {
  for (std::size_t round = 0, index = claimed_++; index < pieces_.size(); ++round, index = claimed_++) {
    const std::byte* from = pieces_[index].from;
    const std::size_t place = round % kSlotsPerFeeder * kMostFeeders + feeder;
    const Event& slot_sent = (crew.sleeps() ? station_.sent_to_sleeper : station_.sent).at(place);
    if (ring_ != nullptr) {
      std::byte* const slot = ring_ + kRingSlotBytes * place;
      if (round >= kSlotsPerFeeder) slot_sent.await();
      copy_to_ring(slot, from, pieces_[index].bytes);
      from = slot;
    }
    crew.await([&] { return sent_ == index; });
    send(index, from);
    if (ring_ != nullptr) slot_sent.record(station_.copies.get());
    ++sent_;
    crew.announce();
  }
}

}  // namespace qj::offload
