// QK and PV for an FP8 cache. Both are transposed, so that the cache is wgmma's A, which may come
// from registers: a wave reads its part of a tile with ldmatrix, and widens it to half there.
#pragma once

#include "../../formats.hpp"
#include "../decode.hpp"
#include "../tile.hpp"
#include "softmax.hpp"

namespace ws::mla::wide {

// Issues a wgmma group. Two sets of `operands` take turns: one is widened while the other is in
// use.
template <int kSteps, class Widen, class Multiply>
WS_DEVICE void issue_group(u32x4 (&operands)[kSteps], Widen widen, Multiply multiply) {
  wgmma_wait_group<1>();
  hold_registers(operands);
  widen();
  hold_registers(operands);
  wgmma_fence();
  multiply();
  wgmma_commit_group();
}

// A wave has sixteen of the tile's columns, and a wgmma group a slab of channels. One read gives
// two steps. `near_end` is called before the last group.
template <class S, class NearEnd>
WS_DEVICE void qk(KvTile<S>& tile, TileDescriptor queries, typename Softmax<S>::Scores& scores,
                  NearEnd near_end) {
  constexpr int kSlabs = S::kKeyDim / kSlabChannels;
  const u32 matrix = lane_index() / 8, token = wave_index() % kWarpgroupWaves * 2 + matrix % 2;
  const auto read = [&](int n) {
    return ldmatrix_x4(tile.at(lane_index() % 8, token, n % 4 * 2 + matrix / 2) +
                       n / 4 * kLineBytes);
  };
  u32x4 codes[2] = {read(0), read(1)}, keys[2][kSlabSteps] = {};
  hold_registers(scores);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (slab == kSlabs - 1) near_end();
    auto& own = keys[slab % 2];
    const auto widen = [&] {
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        u32x4& words = codes[step / 2];
        const u32x2 a = fp8_to_half(words[step % 2 * 2]), b = fp8_to_half(words[step % 2 * 2 + 1]);
        own[step] = {a.x, b.x, a.y, b.y};
        if (step % 2 == 1 && slab + 1 < kSlabs) words = read(2 * (slab + 1) + step / 2);
      }
    };
    issue_group(own, widen, [&] {
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        wgmma_half<S::kSweepRows / 8, false>(own[step], queries.at(slab * kSlabTiles, step),
                                             scores);
      }
    });
  }
  wgmma_wait_group<0>();
  hold_registers(scores), hold_registers(keys[0]), hold_registers(keys[1]);
}

// A wave has four chunks of channels, for all rows, and a lane two neighbouring channels of each.
template <class S>
class Accumulators {
  static constexpr int kChunks = 4, kQuads = S::kSweepRows / 8;

 public:
  WS_DEVICE void rescale(const RowValues<S>& factors) {
#pragma unroll
    for (int n = 0; n < kQuads; ++n) {
      const f32x4 factor = factors.spread(n);
#pragma unroll
      for (auto& chunk : results_) chunk[n] *= factor;
    }
  }

  // One read gives a wave two steps of sixteen tokens. Its registers allow only one step in a
  // group.
  WS_DEVICE void pv(KvTile<S>& tile, TileDescriptor probabilities) {
    using F = Format<Dtype::fp8_e4m3>;
    // The four chunks lie in one line, where the swizzle is an XOR too.
    const u8* start = tile.bundles[0];
    const u32 first = tile.at(lane_index() % 8, lane_index() / 8, wave_index() * kChunks) - start;
    const auto read = [&](int n) {
      return ldmatrix_x4_trans(start + (first ^ n / 2 * kChunkBytes) + n % 2 * 4 * S::kTokenBytes);
    };
    constexpr int kSteps = kChunks * kPvSteps;
    u32x4 codes[2] = {read(0), read(1)}, values[2][1] = {};
    hold();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto widen = [&] {
        u32x4& words = codes[step / 2 % 2];
        values[step % 2][0] =
            join(F::values(words[step % 2 * 2], 0), F::values(words[step % 2 * 2 + 1], 0));
        if (step % 2 == 1 && step + 3 < kSteps) words = read(step / 2 + 2);
      };
      issue_group(values[step % 2], widen, [&] {
        wgmma_half<kQuads, true>(values[step % 2][0],
                                 probabilities.at(step % kPvSteps * kWgmmaK / 8),
                                 results_[step / kPvSteps]);
      });
    }
    wgmma_wait_group<0>();
    hold(), hold_registers(values[0]), hold_registers(values[1]);
  }

  // Once they are normalised: to the output if the segment is a whole sweep, or else to a partial.
  WS_DEVICE void store_rows(const Share<S>& share) const {
    const Segment<S>& segment = share.segment();
    const auto for_rows = [&](auto store_row) {
#pragma unroll
      for (int n = 0; n < 2 * kQuads; ++n) {
        const int later_rows = n / 2 * 8 + n % 2;
        const auto channels = [&](int chunk) {
          const f32x4 a = results_[chunk][n / 2], b = results_[chunk + 1][n / 2];
          return f32x4{a[n % 2], a[n % 2 + 2], b[n % 2], b[n % 2 + 2]};
        };
        if (later_rows < segment.rows() - int(2 * lane_quarter()))
          store_row(later_rows, channels(0), channels(2));
      }
    };
    if (segment.is_whole_sweep()) {
      const u64 first_row = segment.first_out_row() + 2 * lane_quarter();
      bf16* out = share.outputs.out + first_row * S::kValueDim + wave_index() * kChunks * 16 +
                  2 * lane_row();
      for_rows([&](int row, f32x4 a, f32x4 b) {
        const u32x4 pairs = join(pack_bf16(a), pack_bf16(b));
#pragma unroll
        for (int n = 0; n < kChunks; ++n) store(out + row * S::kValueDim + 16 * n, pairs[n]);
      });
    } else {
      u32x4* chunks = share.partial().chunks[2 * lane_quarter()] + 8 * wave_index() + lane_row();
      for_rows([&](int row, f32x4 a, f32x4 b) {
        store(chunks + row * 2 * kHalfChunks, join(pack_half(a), pack_half(b)));
      });
    }
  }

 private:
  WS_DEVICE void hold() {
#pragma unroll
    for (auto& chunk : results_) hold_registers(chunk);
  }

  f32x4 results_[kChunks][kQuads] = {};
};

}  // namespace ws::mla::wide
