// PV for a bf16 cache, and the epilogue. A warpgroup has half of the channels of all rows.
#pragma once

#include "../decode.hpp"
#include "producer.hpp"
#include "softmax.hpp"

namespace ws::mla::wide {

// A consumer lane has two rows of the sweep.
WS_DEVICE int sweep_row(int own) {
  return wave_index() % kWarpgroupWaves * kGroupRows + lane_row() + 8 * own;
}

template <class S>
class Accumulators {
  using T = HalvedTile<S>;

 public:
  WS_DEVICE void rescale(f32x2 factors) {
#pragma unroll
    for (f32x4& result : results_) result *= f32x4{factors.x, factors.x, factors.y, factors.y};
    hold_registers(results_);
  }

  // Each wgmma takes sixteen tokens of two slabs.
  WS_DEVICE void pv(u32x4 (&probabilities)[kPvSteps], TileDescriptor tile, int half) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPvSteps; ++step) {
#pragma unroll
      for (int slab = 0; slab < T::kHalfSlabs; slab += 2) {
        const u32 first = (T::first_slab(half) + slab) * kSlabTiles + step * kWgmmaK / 8;
        wgmma_bf16_n128_trans<kSlabTiles>(probabilities[step], tile.at(first),
                                          results_ + slab * kSlabChunks);
      }
    }
    wgmma_commit_group();
    wgmma_wait_group<0>();
    hold_registers(results_), hold_registers(probabilities);
  }

  // To the output if the segment is a whole sweep, or else to a partial. The loop stays rolled: it
  // often runs only once, and then fetching its code takes longer than running it.
  WS_DEVICE void store_rows(const Share<S>& share, const RowStats* stats) {
#pragma unroll 1
    for (int own = 0; own < 2; ++own) {
      store_row(share, sweep_row(own), stats[sweep_row(own)]);
#pragma unroll
      for (f32x4& result : results_) result.x = result.z, result.y = result.w;
    }
  }

 private:
  // The row that lies in x and y.
  WS_DEVICE void store_row(const Share<S>& share, int row, RowStats stats) const {
    const Segment<S>& segment = share.segment();
    const bool exists = row < segment.rows();
    const u32 half = wave_index() / kWarpgroupWaves;
    const auto store_chunks = [&](void* start, float factor, auto pack) {
      u32x4 packed[kHalfChunks / 4];
#pragma unroll
      for (int n = 0; n < kHalfChunks / 4; ++n) {
        const f32x4* four = results_ + 4 * n;
        packed[n] = pack(f32x4{four[0].x, four[0].y, four[1].x, four[1].y} * factor,
                         f32x4{four[2].x, four[2].y, four[3].x, four[3].y} * factor);
      }
      u32x4* chunks = static_cast<u32x4*>(start) + half * kHalfChunks + lane_quarter();
#pragma unroll
      for (int n = 0; n < kHalfChunks / 4; ++n) {
        if (exists) store(chunks + 4 * n, packed[n]);
      }
    };

    stats.sum += segment.request.poison;
    const float factor = stats.guard(fast_reciprocal(stats.sum * kBoost));
    if (segment.is_whole_sweep()) {
      const u32 out_row = segment.first_out_row() + row;
      if (share.outputs.lse && exists && half == 0) share.outputs.lse[out_row] = stats.lse();
      store_chunks(share.outputs.out + u64(out_row) * S::kValueDim, factor, [](f32x4 a, f32x4 b) {
        return transpose_neighbours(join(pack_bf16(a), pack_bf16(b)));
      });
      return;
    }
    f32x2 largest = 0x1p-100f;  // So that its reciprocal is finite.
#pragma unroll
    for (const f32x4& result : results_) {
      largest = {larger(largest.x, magnitude(result.x)), larger(largest.y, magnitude(result.y))};
    }
    const float unit = reduce_quarters(larger(largest.x, largest.y), Max{}) * 0x1p-15f;
    HalfPartial<S>& partial = share.partial();
    if (exists && half == 0) partial.stats[row].row = stats;
    if (exists) partial.stats[row].scales[half] = factor * unit;
    store_chunks(partial.chunks + row, fast_reciprocal(unit),
                 [](f32x4 a, f32x4 b) { return join(pack_half(a), pack_half(b)); });
  }

  f32x4 results_[S::kWaveChannels / 8] = {};
};

}  // namespace ws::mla::wide
