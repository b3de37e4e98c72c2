// How a persistent block writes out its sums of one segment.
#pragma once

#include "scaled_store.cuh"
#include "scaling.cuh"
#include "segments.cuh"

namespace qj::gpu {

/// A thread's share of 16 rows x kTokens. Sum 4 * i + j belongs to token 8 * i + 2 * t + j % 2, and to the thread's
/// even row if j < 2.
template <int kTokens>
using Sums = float[kTokens / 2];

template <int kCount>
QJ_DEVICE void scale_rows(float (&sums)[kCount], Float2 factor) {
  QJ_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= i % 4 < 2 ? factor.x : factor.y;
}

/// Writes to the result if the segment had all of k, and else to the block's slot. Each warp has kHeight tiles of rows.
/// Plan: Out, and what Walk takes.
template <class Plan, int kHeight = 1>
class Epilogue {
  static constexpr int kTokens = Plan::kTokens;
  static constexpr bool kScaled = kIsScaled<typename Plan::Out>;
  static constexpr int kBatch = kTokens % 32 == 0 && !kScaled ? 8
                                : kTokens % 16 == 0           ? 4
                                                              : 2;  // of the thread's tokens
  static constexpr int kLaneTokens = divide_up(kTokens, kWarpSize);
  static constexpr bool kTrades = Plan::kGated && kHeight == 1;

 public:
  /// Where warps hand sums to their neighbours.
  struct alignas(16) Storage {
    Float2 sent[kScaled || kTrades ? Plan::kBlockTiles * (kScaled ? kBatch : kBatch / 2) * kWarpSize : 1];
  };

  /// Loads what it needs of each token, a lane to a token. Made before the main loop, it has them in good time.
  QJ_DEVICE Epilogue(const MatmulArguments& arguments, Storage& storage, Segment segment, int lane)
      : arguments_(arguments),
        storage_(storage),
        segment_(segment),
        job_(Walk<Plan>(arguments).job(segment)),
        lane_(lane) {
    QJ_UNROLL
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = job_.first_token + i * kWarpSize + lane;
      const int end = job_.first_token + job_.tokens;
      if constexpr (Plan::kExperts)
        tokens_[i] = reinterpret_cast<const u32*>(arguments.token_factors)[lesser(token, end - 1)];
      else
        tokens_[i] = bits_of(token_factor(arguments.token_factors, token, end));
    }
  }

  [[nodiscard]] QJ_DEVICE const Job& job() const { return job_; }

  QJ_DEVICE void write(const Sums<kTokens>* sums, int warp) const {
    const int own = warp * kHeight;
    if (!Plan::kExperts && segment_.k_end - segment_.k < arguments_.schedule.k_tiles()) {
      QJ_UNROLL
      for (int i = 0; i < kHeight; ++i) leave_partial_sums(sums[i], own + i);
      return;
    }
    u32 lane = lane_;
    pin(lane);  // or all that follows from it is worked out before the main loop, and held in registers
    if constexpr (kScaled) {
      write_scaled(sums, warp, static_cast<int>(lane));
    } else if constexpr (Plan::kGated) {
      write_gated(sums, own, static_cast<int>(lane));
    } else {
      QJ_UNROLL
      for (int i = 0; i < kHeight; ++i) write_plain(sums[i], own + i, static_cast<int>(lane));
    }
  }

 private:
  /// Of a batch's i-th pair of rows, from the thread's first token in it.
  QJ_DEVICE static int token_of(int i) { return i / 2 * 8 + i % 2; }

  QJ_DEVICE void leave_partial_sums(const Sums<kTokens>& sums, int own) const {
    const Walk<Plan> walk(arguments_);
    Vector<float, 4>* const mine = arguments_.partial.slot(walk.place(), segment_.k == 0) +
                                   (walk.rank() * Plan::kBlockTiles + own) * kWarpSize + lane_;
    QJ_UNROLL
    for (int i = 0; i < kTokens / 8; ++i) {
      if (i * 8 >= job_.tokens) break;
      mine[i * Plan::kBlockTiles * kWarpSize << walk.pairing()] = {
          {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]}};
    }
  }

  QJ_DEVICE void write_plain(const Sums<kTokens>& sums, int own, int lane) const {
    const int row = row_of(own, lane);
    const Affine terms = affine(false, row);
    const PairStore<typename Plan::Out> store(arguments_.y, row, arguments_.weights.rows);
    QJ_UNROLL
    for (int token = 0; token < kTokens; token += 4 * kBatch) {
      Float2 pairs[kBatch];
      take(pairs, sums, terms, token, lane);
      put(store, pairs, token, lane % 4 * 2, [](int i) { return token_of(i); });
    }
  }

  /// A warp that has only gate, or only up, keeps every other token, and trades the rest with its neighbour.
  QJ_DEVICE void write_gated(const Sums<kTokens>* sums, int own, int lane) const {
    const int row = row_of(own, lane);
    const bool is_up = own % 2 == 1;
    const Affine terms[] = {affine(is_up, row), affine(true, row)};
    const PairStore<typename Plan::Out> store(arguments_.y, row, arguments_.weights.rows);
    const GateFormula& formula = arguments_.gating.formula;
    QJ_UNROLL
    for (int token = 0; token < kTokens; token += 4 * kBatch) {
      if (token > 0 && token >= job_.tokens) break;
      Float2 pairs[kHeight][kBatch];
      QJ_UNROLL
      for (int i = 0; i < kHeight; ++i) take(pairs[i], sums[i], terms[i], token, lane);
      if constexpr (kTrades) {
        const auto mailbox = [&](int warp, int i) -> Float2& {
          return storage_.sent[(warp * kBatch / 2 + i) * kWarpSize + lane];
        };
        Float2 kept[kBatch / 2];
        QJ_UNROLL
        for (int i = 0; i < kBatch / 2; ++i) mailbox(own, i) = is_up ? pairs[0][2 * i] : pairs[0][2 * i + 1];
        sync_team<2>(own / 2);
        QJ_UNROLL
        for (int i = 0; i < kBatch / 2; ++i) {
          const Float2 other = mailbox(own ^ 1, i);
          kept[i] = activate(formula, is_up ? other : pairs[0][2 * i], is_up ? pairs[0][2 * i + 1] : other);
        }
        sync_team<2>(own / 2);
        put(store, kept, token, lane % 4 * 2 + own % 2, [](int i) { return 8 * i; });
      } else {
        QJ_UNROLL
        for (int i = 0; i < kBatch; ++i) pairs[0][i] = activate(formula, pairs[0][i], pairs[kHeight - 1][i]);
        put(store, pairs[0], token, lane % 4 * 2, [](int i) { return token_of(i); });
      }
    }
  }

  /// A team of warps holds a block of MXFP8, with its gate and up. A batch of tokens at a time passes through shared
  /// memory, which leaves each thread with a run of one token's rows.
  QJ_DEVICE void write_scaled(const Sums<kTokens>* sums, int warp, int lane) const {
    constexpr int kTeamTiles = kScaledCodes / kTileRows << Plan::kGated;
    constexpr int kTeamWarps = kTeamTiles / kHeight;
    constexpr int kRun = 4 * kBatch / kTeamWarps;
    using Run = Vector<float, kRun>;
    const int team = warp / kTeamWarps;
    const int first = (warp % kTeamWarps * kWarpSize + lane) * kRun;
    const int line = first / kScaledCodes;  // 4 i + t, for thread t's i-th token
    const int own_token = token_of(line / 4) + line % 4 * 2;
    const int tile = team * kTeamTiles + (first % kScaledCodes / kTileRows << Plan::kGated);
    const int row = row_of(tile, 0) + first % kTileRows;
    const auto sent = [&](int of_tile, int of_line) { return storage_.sent + (of_tile * 4 * kBatch + of_line) * 8; };
    const auto received = [&](int of_tile) {
      return reinterpret_cast<const Run*>(sent(of_tile, line))[first % kTileRows / kRun];
    };
    const Affine terms[] = {affine(Plan::kGated && kHeight == 1 && warp % 2 == 1, row_of(warp * kHeight, lane)),
                            affine(Plan::kGated, row_of(warp * kHeight + kHeight - 1, lane))};
    QJ_UNROLL
    for (int token = 0; token < kTokens; token += 4 * kBatch) {
      if (token > 0 && token >= job_.tokens) break;
      QJ_UNROLL
      for (int i = 0; i < kHeight; ++i) {
        Float2 pairs[kBatch];
        take(pairs, sums[i], terms[i], token, lane);
        QJ_UNROLL
        for (int j = 0; j < kBatch; ++j) sent(warp * kHeight + i, 4 * j + lane % 4)[lane / 4] = pairs[j];
      }
      sync_team<kTeamWarps>(team);
      Run values = received(tile);
      const Run up = received(tile + Plan::kGated);
      sync_team<kTeamWarps>(team);
      if constexpr (Plan::kGated) {
        QJ_UNROLL
        for (int i = 0; i < kRun; ++i) values.at[i] = activate(arguments_.gating.formula, values.at[i], up.at[i]);
      }
      store_scaled(arguments_.y, line_of(token, own_token), row, values,
                   token + own_token < job_.tokens && row < arguments_.weights.rows);
    }
  }

  /// The line of y for the tile's token `token + own`, of which the first is a constant. The whole warp calls this.
  [[nodiscard]] QJ_DEVICE int line_of(int token, int own) const {
    if constexpr (!Plan::kExperts) return job_.first_token + token + own;
    return SlotTag{shuffle(tokens_[token / kWarpSize], token % kWarpSize + own)}.slot();
  }

  [[nodiscard]] QJ_DEVICE int row_of(int own, int lane) const {
    return ((job_.first_row_tile + own) >> Plan::kGated) * kTileRows + lane / 4 * 2;
  }
  [[nodiscard]] QJ_DEVICE Affine affine(bool up, int row) const {
    return affine_of<Plan>(arguments_.y, arguments_.gating, up, job_.expert, row, arguments_.weights.rows);
  }

  /// The true values of the batch that starts at `token`.
  QJ_DEVICE void take(Float2 (&pairs)[kBatch], const Sums<kTokens>& sums, const Affine& terms, int token,
                      int lane) const {
    QJ_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int first = token / 2 + i / 2 * 4 + i % 2;
      const u32 bits = shuffle(tokens_[token / kWarpSize], token % kWarpSize + token_of(i) + lane % 4 * 2);
      const float factor = Plan::kExperts ? SlotTag{bits}.factor() : float_of(bits);
      pairs[i] = terms(Float2{sums[first], sums[first + 2]} * factor);
    }
  }

  /// pairs[i] is that of the tile's token `token + own + offset(i)`.
  template <int kCount, class Offset>
  QJ_DEVICE void put(const PairStore<typename Plan::Out>& store, Float2 (&pairs)[kCount], int token, int own,
                     Offset offset) const {
    const int left = job_.tokens - token - own;
    if constexpr (Plan::kExperts) {
      int lines[kCount];
      QJ_UNROLL
      for (int i = 0; i < kCount; ++i) lines[i] = line_of(token, own + offset(i));
      store.write(pairs, 0, [&](int i) { return lines[i]; }, offset, left);
    } else {
      store.write(pairs, line_of(token, own), offset, offset, left);
    }
  }

  const MatmulArguments& arguments_;
  Storage& storage_;
  Segment segment_;
  Job job_;
  int lane_;
  u32 tokens_[kLaneTokens];  // the bits of factors, or SlotTags
};

}  // namespace qj::gpu
