// What a workgroup stores of a sweep that it has only part of.
//
// A partial is fp32, or with kHalfPartials scaled float16, which halves the traffic and rounds
// eight times more finely than a bf16 output. The accumulators must then be able to `pair`.
//
// Beyond what output.hpp needs, the shape S gives kPartialBytes and kCounterStride, by which the
// host has sized the workspace.
#pragma once

#include "output.hpp"

namespace ws::attention {

struct Workspace {
  void* partials;  // Two for each workgroup.
  u32* counters;   // kCounterStride words for each workgroup; zero between launches.
  u32 seat;        // This workgroup's.
};

// Byte offsets in the workspace. A partial is its rows' results, chunk by chunk, then their stats.
// Of a half partial, each wave's part of a row has stats of its own.
template <class S>
struct Partials {
  static constexpr bool kHalf = S::kHalfPartials;
  using Stats = Vector<float, kHalf ? 4 : 2>;  // RowStats, and then the scale.
  static constexpr u32 kChunkChannels = kHalf ? 8 : 4;
  static constexpr u32 kChunkStride = S::kSweepRows * sizeof(u32x4);
  static constexpr u32 kResultBytes = S::kValueDim / kChunkChannels * kChunkStride;
  static constexpr u32 kStatsChannels = kHalf ? S::kWaveChannels : S::kValueDim;
  static constexpr u32 kOutOfBounds = 1u << 31;  // Past every slot.
  static_assert(kResultBytes + S::kValueDim / kStatsChannels * S::kSweepRows * sizeof(Stats) ==
                S::kPartialBytes);

  // A workgroup's even slot is for a sweep that it continues, its odd one for one that it starts.
  static WS_DEVICE u32 slot(u32 seat, bool starts) {
    return (2 * seat + starts) * S::kPartialBytes;
  }
  static WS_DEVICE u32 chunk(u32 row, u32 channel) {
    return channel / kChunkChannels * kChunkStride + row * sizeof(u32x4);
  }
  static WS_DEVICE u32 stats(u32 row, u32 channel) {
    return kResultBytes +
           ((kHalf ? channel / kStatsChannels * S::kSweepRows : 0) + row) * sizeof(Stats);
  }
};

// The E8M0 scale that leaves the largest of a wave's part of the row just under 2^15.
template <class S>
WS_DEVICE u32 half_scale(const RowResult<S>& result) {
  float largest = 0x1p-112f;
#pragma unroll
  for (int n = 0; n < 4 * result.kQuads; ++n) {
    const float value = result.quads[n / 4][n % 4];
    largest = larger(largest, larger(value, -value));
  }
  return (reduce_quarters(bit_cast<u32>(largest), Max{}) >> 23) - 14;
}

template <class Accumulators, class S>
WS_DEVICE void store_partial(const Workspace& workspace, const Segment<S>& segment, int own_row,
                             const RowResult<S>& result) {
  using P = Partials<S>;
  if (!S::kComputesPv) return;
  const int row = S::sweep_row(own_row);
  const Buffer partials(workspace.partials, P::kOutOfBounds);
  const u32 slot =
      row < segment.rows() ? P::slot(workspace.seat, segment.first_tile == 0) : P::kOutOfBounds;
  const u32 first = S::wave_in_row() * S::kWaveChannels;
  const auto write = [&](u32 channel, auto chunk) {
    partials.store<Cache::kCoherent>(slot + P::chunk(row, first) + P::chunk(0, channel), chunk);
  };
  typename P::Stats stats = 0;
  stats.x = result.stats.max, stats.y = result.stats.sum;
  if constexpr (P::kHalf) {
    const u32 scale = half_scale(result);
    const float inverse = e8m0_to_float(2 * kUnitScale - scale);
    const auto packed = [&](int quad) { return pack_half(result.quads[quad] * inverse); };
#pragma unroll
    for (int quad = 0; quad < result.kQuads; quad += 2) {
      write(Accumulators::pair_channel(quad), Accumulators::pair(packed(quad), packed(quad + 1)));
    }
    stats.z = result.factor * e8m0_to_float(scale);
  } else {
#pragma unroll
    for (int quad = 0; quad < result.kQuads; ++quad) {
      write(Accumulators::channel(quad), result.quads[quad] * result.factor);
    }
  }
  if (first % P::kStatsChannels == 0 && lane_quarter() == 0) {
    partials.store<Cache::kCoherent>(slot + P::stats(row, first), stats);
  }
}

}  // namespace ws::attention
