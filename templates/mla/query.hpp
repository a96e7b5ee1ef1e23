// Fetches a sweep's queries, sixteen lanes to a row.
#pragma once

#include "problem.hpp"

namespace ws::mla {

constexpr int kRowLanes = 16;
constexpr int kRunChannels = 8;

// A lane's part of one row, as S::kRunDtype: run n holds 8 channels from 8 (16 n + lane % 16) on.
template <class S>
struct QueryRuns {
  using Floats = dtypes::Floats<S::kRunDtype>;
  static constexpr bool kHalf = S::kRunDtype == dtypes::Dtype::fp16;
  static constexpr int kRuns = ceil_div(S::kKeyDim, kRowLanes* kRunChannels);
  static constexpr int kBytes = bits_of(S::kQDtype) / 8;

  u32x4 runs[kRuns];

  static WS_DEVICE u32 channel(int run) {
    return (run * kRowLanes + thread_index() % kRowLanes) * kRunChannels;
  }
  static WS_DEVICE bool holds(int run) { return channel(run) < S::kKeyDim; }

  static WS_DEVICE const u8* find(const Queries& queries, const Segment<S>& segment,
                                  int sweep_row) {
    const u32 row = segment.request_row(sweep_row);
    const i64 token = segment.request.first_query + row / S::kHeads;
    return queries.data + token * queries.token_pitch + row % S::kHeads * queries.head_pitch;
  }

  // With kAsCodes, FP8 queries stay as they are, in the first half of each run.
  template <bool kAsCodes = false>
  WS_DEVICE void fetch(const Queries& queries, const Segment<S>& segment, int sweep_row) {
    const u8* data = find(queries, segment, sweep_row) + (holds(0) ? channel(0) * kBytes : 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      // Past the row's end a lane repeats its first run, which leaves the row's maximum as it is.
      const u8* own = data + (holds(run) ? run * kRowLanes * kRunChannels * kBytes : 0);
      if constexpr (S::kSplitQ) own = find_split(queries, segment, sweep_row, holds(run) ? run : 0);
      if constexpr (kBytes == 2) {
        runs[run] = load<u32x4>(own);
      } else if constexpr (kAsCodes) {
        runs[run] = join(load<u32x2>(own), u32x2{});
      } else {
        const u32x2 codes = load<u32x2>(own);
        runs[run] = join(Floats::pack(unpack_fp8(codes.x)), Floats::pack(unpack_fp8(codes.y)));
      }
    }
  }

  // A run of a query that comes in two tensors. A lane with no run at all gets the row's first.
  static WS_DEVICE const u8* find_split(const Queries& queries, const Segment<S>& segment,
                                        int sweep_row, int run) {
    const u32 row = segment.request_row(sweep_row), first = holds(run) ? channel(run) : 0;
    const i64 token = segment.request.first_query + row / S::kHeads, head = row % S::kHeads;
    const u8* latent = queries.data + token * queries.token_pitch + head * queries.head_pitch;
    const u8* rope =
        queries.rope + token * queries.rope_token_pitch + head * queries.rope_head_pitch;
    return first < S::kValueDim ? latent + first * kBytes : rope + (first - S::kValueDim) * kBytes;
  }

  // The E8M0 scale that leaves the row's largest magnitude between 128 and 256, clear of FP8's
  // overflow at 448. FP8 queries need none.
  WS_DEVICE u32 scale() const {
    if constexpr (S::kQDtype == Dtype::fp8_e4m3) return kUnitScale;
    u32 pair = 0;
#pragma unroll
    for (int word = 0; word < 4 * kRuns; ++word) {
      pair = larger_u16x2(pair, runs[word / 4][word % 4] & 0x7FFF7FFF);
    }
    const u32 largest = reduce_neighbours<kRowLanes>(larger(pair & 0xFFFF, pair >> 16), Max{});
    const u32 exponent = kHalf ? bit_cast<u32>(float(unpack_half(largest).x)) >> 23 : largest >> 7;
    return larger(exponent, 8u) - 7;
  }

  // Four of the lane's channels, divided by the E8M0 `scale`.
  WS_DEVICE f32x4 scaled(int run, int half, u32 scale) const {
    const u32x2 quad = half ? high_half(runs[run]) : low_half(runs[run]);
    return Floats::unpack(quad) * e8m0_to_float(2 * kUnitScale - scale);
  }
};

}  // namespace ws::mla
