// The epilogue: from a segment's accumulators to the output, [rows, kValueDim] of S::kOutDtype.
//
// Beyond what schedule.hpp needs, the shape S gives kValueDim, kWaves (those that are still
// running), and where the accumulators lie:
//
//   kComputesPv       whether this wave has any
//   sweep_row(n)       which row of the sweep the lane's n-th is
//   wave_in_row()     the wave's number among those that share a row, kWaveChannels each
//
// Four lanes of the wave share a row, in *quads* of four neighbouring channels. A class of
// accumulators says by `channel(quad)` where among the wave's channels a lane's quad starts.
#pragma once

#include "../dtypes.hpp"
#include "row_stats.hpp"
#include "schedule.hpp"

namespace ws::attention {

struct Outputs {
  u16* out;
  float* lse;  // Null unless it is wanted.
};

// A lane's channels of one row. Times `factor`, they are what the segment alone would output.
template <class S>
struct RowResult {
  static constexpr int kQuads = S::kWaveChannels / 16;

  f32x4 quads[kQuads];
  RowStats stats;
  float factor;
  float divisor;  // No quad is over this times the largest value.
};

// `row` gives the lane's `quad(n)` of PV, and the `divisor()`: the row sum, at the scale of the
// probabilities that were multiplied.
template <class S, class Row>
WS_DEVICE RowResult<S> normalise(const Row& row, RowStats stats, float poison, float value_scale) {
  RowResult<S> result;
  result.stats = {stats.max, stats.sum + poison};
  result.divisor = row.divisor();
  result.factor = result.stats.guard(value_scale * fast_reciprocal(result.divisor));
#pragma unroll
  for (int quad = 0; quad < result.kQuads; ++quad) result.quads[quad] = row.quad(quad);
  return result;
}

// Adds a sink, which is a score in base e whose value is zero, to one segment of the row's sweep.
template <class S>
WS_DEVICE void add_sink(RowResult<S>& result, float sink) {
  const float product = rounded_product(sink, kLog2E);
  const float score = product > kLargestFloat ? kLargestFloat : product;
  const float max = larger(result.stats.max, score);
  const float own = result.stats.sum * fast_exp2(result.stats.max - max);
  result.stats = {max, own + fast_exp2(score - max + kSumExponent)};
  result.factor *= result.stats.guard(own * fast_reciprocal(result.stats.sum));
}

template <class S>
WS_DEVICE u32x2 pack_output(f32x4 quad) {
  return dtypes::Floats<S::kOutDtype>::pack(quad);
}

// Accumulators that can `pair` two quads into eight neighbouring channels get wider stores.
template <class Accumulators, class S>
WS_DEVICE void write_row(const Outputs& outputs, const Segment<S>& segment, int own_row,
                         const RowResult<S>& result) {
  if (!S::kComputesPv) return;
  constexpr u32 kRowBytes = S::kValueDim * sizeof(u16);
  const int row = S::sweep_row(own_row);
  // Spare rows lie out of bounds. Writing through L2 leaves nothing to flush as the launch ends.
  const Buffer out(outputs.out + u64(segment.first_out_row()) * S::kValueDim,
                   segment.rows() * kRowBytes);
  const u32 first = row * kRowBytes + S::wave_in_row() * S::kWaveChannels * sizeof(u16);
  const auto write = [&](u32 channel, auto values) {
    out.store<Cache::kCoherent>(first + channel * sizeof(u16), values);
  };
  const auto packed = [&](int quad) { return pack_output<S>(result.quads[quad] * result.factor); };
  int quad = 0;
  if constexpr (requires { Accumulators::pair; }) {
#pragma unroll
    for (; quad + 1 < result.kQuads; quad += 2) {
      write(Accumulators::pair_channel(quad), Accumulators::pair(packed(quad), packed(quad + 1)));
    }
  }
#pragma unroll
  for (; quad < result.kQuads; ++quad) write(Accumulators::channel(quad), packed(quad));
  if (outputs.lse && row < segment.rows() && S::wave_in_row() == 0 && lane_quarter() == 0) {
    outputs.lse[segment.first_out_row() + row] = result.stats.lse();
  }
}

template <class S>
WS_DEVICE void clear_tokens(const Outputs& outputs, int begin, int end, u32 workgroup,
                            u32 workgroups) {
  constexpr int kStride = 8 * S::kWaves * kWaveLanes;
  for (int row = begin * S::kHeads + workgroup; row < end * S::kHeads; row += workgroups) {
    for (u32 channel = 8 * thread_index(); channel < S::kValueDim; channel += kStride) {
      store(outputs.out + u64(row) * S::kValueDim + channel, u32x4{});
    }
    if (outputs.lse && thread_index() == 0) outputs.lse[row] = -kInfinity;
  }
}

// Gives the tokens that belong to no request the result of an empty sequence.
template <class S>
WS_DEVICE void clear_padding(const Outputs& outputs, const Batch& batch, u32 workgroup,
                             u32 workgroups) {
  const auto boundary = [&](int index) {
    return smaller(larger(batch.first_query<S>(index), 0), batch.query_tokens);
  };
  const int first = boundary(0), end = boundary(batch.requests);
  if (first > 0 || end < batch.query_tokens) [[unlikely]] {
    clear_tokens<S>(outputs, 0, first, workgroup, workgroups);
    clear_tokens<S>(outputs, end, batch.query_tokens, workgroup, workgroups);
  }
}

}  // namespace ws::attention
