// From the slices' scores to probabilities. The sixteen lanes that loaded a row's query share it.
#pragma once

#include "../../_device/attention/sm_90/softmax.hpp"
#include "../slots.hpp"
#include "scores.hpp"

namespace ws::mla {

// What the softmax hands to PV, in LDS.
template <class S>
struct alignas(16) Handoff {
  u16 probabilities[S::kSweepRows][kPaddedColumns];
  float factors[S::kSweepRows];   // That rescale the accumulators.
  RowStats stats[S::kSweepRows];  // After the last tile.
};

using Softmax = OnlineSoftmax<kRowLanes, kTileTokens, kBundleTokens>;

// One of a lane's kRows rows, of which it has four columns.
template <class S>
class SoftmaxRow {
 public:
  static constexpr int kRows = S::kSweepRows * kRowLanes / kConsumerThreads<S>;

  static WS_DEVICE u32 row(int n) { return (n * kConsumerThreads<S> + thread_index()) / kRowLanes; }

  SoftmaxRow() = default;
  WS_DEVICE SoftmaxRow(const Segment<S>& segment, int n, float scale)
      : row_(row(n)),
        softmax_(scale,
                 segment.visible_tokens(row_) - segment.first_token(0) - column_token(column())) {}

  // The page indices of the lane's four tokens, or 0 past the sequence's end.
  static WS_DEVICE u32x4 fetch_pages(const KvCache& cache, const Segment<S>& segment, int tile) {
    u32x4 pages;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32 token = segment.first_token(tile) + column_token(column()) + n * kBundleTokens;
      pages[n] = fetch_page<kPaged>(cache, segment.request, token);
    }
    return pages;
  }

  WS_DEVICE void update(const KvTile<S>& tile, u32x4 pages, const SliceScores<S>& scores,
                        Handoff<S>& handoff) {
    const auto slice = [&](int n) { return load<f32x4>(&scores[n][row_][column()]); };
    const f32x4 qk = (slice(0) + slice(1)) + (slice(2) + slice(3));
    const f32x4 scales = tile.token_scales(column());
    const auto is_hole = [&](int n) { return pages[n] == kHole; };
    softmax_.update(qk * scales, is_hole, [&](f32x4 p, float factor) {
      store(&handoff.probabilities[row_][column()], Format<S::kKvDtype>::pack(p * scales));
      handoff.factors[row_] = factor;  // All of the row's lanes write the same.
    });
  }

  WS_DEVICE void finish(Handoff<S>& handoff) const { handoff.stats[row_] = softmax_.finish(); }

 private:
  static WS_DEVICE u32 column() { return thread_index() % kRowLanes * 4; }

  u32 row_;
  Softmax softmax_;
};

}  // namespace ws::mla
